"""What the runtime needs from the process behind a model."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from typing import Protocol

import psutil

from ovswap.errors import WorkerFailed
from ovswap.protocol.loading import Loaded
from ovswap.protocol.parking import Spilled


class Observer(Protocol):
    """Whoever is told what happens to a slot's process."""

    def loaded(self, slot: int, report: Loaded) -> None: ...
    def grew(self, slot: int, size: int) -> None: ...
    def spilled(self, slot: int, report: Spilled) -> None: ...
    def woke(self, slot: int, seconds: float) -> None: ...
    def cannot_park(self, slot: int, cause: str) -> None: ...
    def exited(self, slot: int, cause: str) -> None: ...


class Backend(ABC):
    """What runs one slot's model: a worker, a part of the shared worker, or another server."""

    pid: int | None = None
    has_crashed = False
    """It died or hung, or its device failed, rather than being stopped or failing by itself."""

    def __init__(self, name: str) -> None:
        self.began = time.monotonic()
        self._name = name
        self._cause: str | None = None
        """Why it is ending, once it is."""
        self._life = asyncio.create_task(self._live())

    @abstractmethod
    async def _live(self) -> None:
        """Run the process from its start to its end, and then tell the observer."""

    @abstractmethod
    def stop(self, cause: str) -> None:
        """End the process. Requests that it still has fail with this cause."""

    @property
    def awaits_first_answer(self) -> bool:
        """Whether a request is waiting for the first output since the load."""
        return False

    def retire(self, cause: str) -> None:
        """Like `stop`, but with time to store what is worth keeping."""
        self.stop(cause)

    async def ended(self) -> None:
        await asyncio.shield(self._life)

    @abstractmethod
    def watch(self) -> None:
        """Called every second, to notice a process that is stuck."""

    def freeze(self, *, frozen: bool) -> None:
        with contextlib.suppress(psutil.Error):
            if self.pid:
                process = psutil.Process(self.pid)
                # On Windows, a virtual environment's python.exe runs the real one as its child.
                for each in process, *process.children():
                    each.suspend() if frozen else each.resume()

    def _failure(self) -> WorkerFailed:
        failure = WorkerFailed(f"{self._name} failed: {self._cause}")
        failure.is_crash = self.has_crashed
        return failure
