"""A user's Python file, with functions to run before and after a model."""

import contextlib
import functools
import sys
import threading
import traceback
import types
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ovswap.model_files.tokenizer_files import tokenizer_file, tokenizer_folder
from ovswap.protocol.base import JobFailed
from ovswap.protocol.loading import HandlerFile
from ovswap.system import host
from ovswap.worker.handler_imports import HandlerImports

_MODULE = "ovswap_handler"


class HandlerFailed(Exception):
    def __init__(self, cause: str, *, caller_at_fault: bool = False) -> None:
        super().__init__(cause.encode(errors="backslashreplace").decode())
        self.caller_at_fault = caller_at_fault

    def report(self, job: int) -> JobFailed:
        return JobFailed(
            job=job, cause=str(self), caller_at_fault=self.caller_at_fault, may_quote_request=True
        )


class HandledModel:
    """What a handler's functions get as `model`. They may keep their own attributes on it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        from ovswap.model_files.tokenizer_definition import read_tokenizer_definition

        if not tokenizer_file(tokenizer_folder(self.path)).exists():
            return None
        return Tokenizer.from_str(read_tokenizer_definition(self.path))


class Script:
    """One reading of the file. A request uses the same one for both of its functions."""

    def __init__(self, file: Path, model_folder: Path) -> None:
        self._file = file
        self._model = HandledModel(model_folder)
        module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
        module.__file__ = str(file)
        self._names = vars(module)
        with self._guarded(""):
            # An import could take stale bytecode for a file that was saved twice in a second.
            exec(compile(file.read_bytes(), file, "exec"), self._names)
        if not (self.has("preprocess") or self.has("postprocess")):
            raise HandlerFailed(f"{file} defines neither preprocess nor postprocess")
        if self.has("load"):
            with self._guarded("load"):
                self._names["load"](self._model)

    def has(self, function: str) -> bool:
        return function in self._names

    def preprocess(self, body: Any) -> dict[str, Any]:
        with self._guarded("preprocess"):
            if isinstance(inputs := self._names["preprocess"](body, self._model), Mapping):
                return dict(inputs)
        kind = type(inputs).__name__
        raise HandlerFailed(f"preprocess gave a {kind}, not a dict of the model's inputs")

    def postprocess(self, outputs: dict[str, Any], body: Any) -> bytes:
        with self._guarded("postprocess"):
            reply = self._names["postprocess"](outputs, body, self._model)
        try:
            return msgspec.json.encode(reply, enc_hook=to_builtin)
        except Exception as error:
            raise HandlerFailed(f"postprocess gave something that is not JSON: {error}") from None

    @contextlib.contextmanager
    def _guarded(self, function: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            _print_without_messages(error)
            place = f"{function} in {self._file.name}" if function else self._file.name
            cause = f"{place} raised {type(error).__name__}: {error}"
            raise HandlerFailed(cause, caller_at_fault=function == "preprocess") from None


class Handler:
    """A model's handler file, which is read again when it or what it imports has changed.

    All of the user's code runs on `thread`, and one request has that thread from its `preprocess`
    to its `postprocess`. KServe does the same, so ported wrappers keep a request's values on
    `model`, in globals or in objects of their own, where nothing else could keep them apart.
    """

    def __init__(self, order: HandlerFile) -> None:
        self.thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="handler")
        self._file, self._model_folder = Path(order.file), Path(order.model_folder)
        self._read: tuple[object, Script] | None = None
        self._neighbours = HandlerImports(self._file.parent)
        threading.excepthook = lambda failure: _print_without_messages(failure.exc_value)
        host.end_descendants_at_exit()
        self.thread.submit(self.script).result()

    def script(self) -> Script:
        """Call only on `thread`."""
        try:
            status = self._file.stat()
        except OSError as error:
            raise HandlerFailed(f"cannot read {self._file}: {error.strerror}") from None
        stamp = status.st_size, status.st_mtime_ns
        if self._neighbours.forget_if_changed() or self._read is None or self._read[0] != stamp:
            self._read = None  # If this reading fails, the old one must not answer the next time.
            self._read = stamp, Script(self._file, self._model_folder)
        return self._read[1]


def decode_body(content: bytes) -> Any:
    """The front has only skimmed it, and so lets through a number that is out of range."""
    try:
        return msgspec.json.decode(content)
    except (ValueError, RecursionError) as error:
        raise HandlerFailed(f"the body is not valid JSON: {error}", caller_at_fault=True) from None


def to_builtin(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _print_without_messages(error: BaseException | None) -> None:
    """Log a traceback and its causes'. Messages can quote a request, so only types show."""
    chain: list[BaseException] = []
    while error is not None and not any(error is each for each in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    for each in reversed(chain):
        frames = "".join(traceback.format_tb(each.__traceback__))
        print(f"Traceback (most recent call last):\n{frames}{type(each).__name__}", file=sys.stderr)
