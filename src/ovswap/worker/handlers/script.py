"""A user's Python file, with functions to run before and after a model."""

import contextlib
import functools
import importlib
import os
import sys
import threading
import time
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
    """One version of the file, executed. A request uses the same one for both functions."""

    def __init__(self, file: Path, model_folder: Path) -> None:
        self._file = file
        self._model = HandledModel(model_folder)
        module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
        module.__file__ = str(file)
        self._globals = vars(module)
        with self._catching_errors(""):
            # An import could take stale bytecode for a file that was saved twice in a second.
            exec(compile(file.read_bytes(), file, "exec"), self._globals)
        if not (self.has("preprocess") or self.has("postprocess")):
            raise HandlerFailed(f"{file} defines neither preprocess nor postprocess")
        if self.has("load"):
            with self._catching_errors("load"):
                self._globals["load"](self._model)

    def has(self, function: str) -> bool:
        return function in self._globals

    def preprocess(self, body: Any) -> dict[str, Any]:
        with self._catching_errors("preprocess"):
            if isinstance(inputs := self._globals["preprocess"](body, self._model), Mapping):
                return dict(inputs)
        kind = type(inputs).__name__
        raise HandlerFailed(f"preprocess gave a {kind}, not a dict of the model's inputs")

    def postprocess(self, outputs: dict[str, Any], body: Any) -> bytes:
        with self._catching_errors("postprocess"):
            reply = self._globals["postprocess"](outputs, body, self._model)
        try:
            return msgspec.json.encode(reply, enc_hook=to_builtin)
        except Exception as error:
            raise HandlerFailed(f"postprocess gave something that is not JSON: {error}") from None

    @contextlib.contextmanager
    def _catching_errors(self, function: str) -> Iterator[None]:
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
        self._loaded: tuple[object, Script] | None = None
        self._imports = _LocalImports(self._file.parent)
        threading.excepthook = lambda failure: _print_without_messages(failure.exc_value)
        host.end_descendants_at_exit()
        self.thread.submit(self.script).result()

    def script(self) -> Script:
        """The file's current version. Call only on `thread`."""
        try:
            status = self._file.stat()
        except OSError as error:
            raise HandlerFailed(f"cannot read {self._file}: {error.strerror}") from None
        stamp = status.st_size, status.st_mtime_ns
        if self._imports.forget_if_changed() or self._loaded is None or self._loaded[0] != stamp:
            self._loaded = None  # If this fails, the old version must not answer the next time.
            self._loaded = stamp, Script(self._file, self._model_folder)
        return self._loaded[1]


class _LocalImports:
    """Lets a handler import the modules in its own folder, and notices when one is saved."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen = set(sys.modules)
        self._stamps: dict[str, tuple[str, object]] = {}
        """By the module's name: its file, and that file's size and time."""
        self._checked_at = time.time_ns()
        sys.path.append(str(folder))
        # Bytecode is dated to the second, so it could outlive a file that is saved twice in one.
        sys.dont_write_bytecode = True

    def forget_if_changed(self) -> bool:
        """If any has changed, unload all, since they may hold each other's names."""
        last_check, self._checked_at = self._checked_at, time.time_ns()
        if len(sys.modules) != len(self._seen):
            self._note_new_modules(last_check)
        if all(_stamp_of(file) == stamp for file, stamp in self._stamps.values()):
            return False
        for name in self._stamps:
            sys.modules.pop(name, None)
        self._seen, self._stamps = set(sys.modules), {}
        importlib.invalidate_caches()
        return True

    def _note_new_modules(self, last_check: int) -> None:
        modules = sys.modules.copy()
        for name in modules.keys() - self._seen:
            # Not by getattr, which makes a lazy module load.
            file = getattr(modules[name], "__dict__", {}).get("__file__")
            if isinstance(file, str) and self._is_local(name, Path(file)):
                stamp = _stamp_of(file)
                # One that was saved since the last check may have been imported before that.
                is_certain = stamp and not last_check < stamp[1] <= self._checked_at
                self._stamps[name] = file, stamp if is_certain else object()
        self._seen = set(modules)

    def _is_local(self, name: str, file: Path) -> bool:
        """A virtual environment may lie in the folder too, and its packages do not count."""
        top = self._folder / name.partition(".")[0]
        return file.suffix == ".py" and (file == top.with_suffix(".py") or top in file.parents)


def _stamp_of(file: str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def decode_body(content: bytes) -> Any:
    """Parse a request. The front checks only its syntax, so a number may be out of range."""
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
