"""Run a text model between its handler's two functions, which are in its worker."""

from collections.abc import Callable, Sequence
from typing import Any

from ovswap.inference.continuation import Instance, start_continuing
from ovswap.inference.request_context import RequestContext
from ovswap.inference.retrying import retry_after_crash
from ovswap.protocol.handlers import Postprocess, Postprocessed, Preprocess, Preprocessed


async def continue_with_handler(
    call: RequestContext,
    body: bytes,
    parameters: dict[str, Any],
    usual_instances: Callable[[], Sequence[Instance]],
) -> bytes | list[str]:
    """The handler's JSON, or the texts if there is no `postprocess`."""
    if call.model.spec.worker.handler is None:
        generation = await start_continuing(call, usual_instances(), parameters)
        return [piece.text for piece in await generation.whole()]

    # What `preprocess` keeps is in one worker, so all three steps run there, or all run again.
    async def attempt() -> bytes | list[str]:
        async with (
            call.runtime.keeping_worker(call.model, call.state),
            call.runtime.jobs(call.model, call.state) as jobs,
        ):
            request = jobs.submit(Preprocess(body=body))
            preprocessed = await jobs.next(Preprocessed)
            call.state.discard_output()
            prompts = preprocessed.prompts
            instances = usual_instances() if prompts is None else [(each, {}) for each in prompts]
            pieces = await (await start_continuing(call, instances, parameters)).whole()
            texts, ids = [piece.text for piece in pieces], [piece.ids for piece in pieces]
            if not preprocessed.awaits_postprocess:
                return texts
            jobs.submit(Postprocess(request=request, texts=texts, ids=ids))
            return (await jobs.next(Postprocessed)).reply

    return await retry_after_crash(call, attempt)
