"""Run a text model's handler beside the decode loop, so that its waits delay no stream."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import msgspec

from ovswap.protocol.frames import Report
from ovswap.protocol.handlers import Handling, Postprocess, Postprocessed, Preprocess, Preprocessed
from ovswap.protocol.loading import HandlerFile
from ovswap.worker.handlers.script import Handler, HandlerFailed, Script, decode_body, to_builtin

_Generated = Future[Postprocess | None]
"""The model's output for a request's prompts, or None if the request was cancelled."""


class TextHandler:
    """Takes jobs from the worker's loop, and answers them from the handler's thread."""

    def __init__(self, order: HandlerFile, send: Callable[[list[Report]], None]) -> None:
        self._handler = Handler(order)
        self._send = send
        self._requests: dict[int, _Generated] = {}
        """By the number of their `Preprocess` job."""

    def submit(self, job: Preprocess | Postprocess) -> None:
        if isinstance(job, Preprocess):
            self._requests[job.job] = Future()
            self._handler.thread.submit(self._preprocess, job)
        elif generated := self._requests.get(job.request):
            generated.set_result(job)

    def cancel(self, job: int) -> None:
        if (generated := self._requests.pop(job, None)) and not generated.done():
            generated.set_result(None)

    def _preprocess(self, job: Preprocess) -> None:
        if (generated := self._requests.get(job.job)) is None:
            return
        awaits_postprocess = False
        with self._handling(job.job):
            script, body = self._handler.script(), decode_body(job.body)
            prompts = _prompts(script.preprocess(body)) if script.has("preprocess") else None
            has_postprocess = script.has("postprocess")
            report = Preprocessed(job=job.job, prompts=prompts, awaits_postprocess=has_postprocess)
            self._send([report])
            awaits_postprocess = has_postprocess
        if not awaits_postprocess:
            self._requests.pop(job.job, None)
            return
        finish = functools.partial(self._postprocess, script, body, generated)
        if script.has("preprocess"):
            finish()  # Keeps the thread while the model generates, so no request comes between.
        else:
            generated.add_done_callback(lambda _: self._handler.thread.submit(finish))

    def _postprocess(self, script: Script, body: Any, generated: _Generated) -> None:
        if (job := generated.result()) and job.request in self._requests:
            with self._handling(job.job):
                reply = script.postprocess({"text_output": job.texts, "output_ids": job.ids}, body)
                self._send([Postprocessed(job=job.job, reply=reply)])

    @contextlib.contextmanager
    def _handling(self, job: int) -> Iterator[None]:
        self._send([Handling(job=job)])
        try:
            yield
        except HandlerFailed as failure:
            self._send([failure.report(job)])
        except Exception as error:  # Such as a prompt that is not valid Unicode.
            cause = f"the handler gave what the model cannot take: {error}"
            self._send([HandlerFailed(cause).report(job)])


def _prompts(inputs: dict[str, Any]) -> list[str | list[int]]:
    try:
        ((name, given),) = msgspec.to_builtins(inputs, enc_hook=to_builtin).items()
        kind = {"text_input": list[str], "input_ids": list[list[int]]}[name]
        return list(msgspec.convert([given] if isinstance(given, str) else given, kind))
    except (ValueError, KeyError, TypeError, msgspec.ValidationError):
        raise HandlerFailed(
            "for a text model, preprocess gives either text_input, a list of strings, or "
            "input_ids, a list of tokens for each prompt"
        ) from None
