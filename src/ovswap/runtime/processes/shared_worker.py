"""Small tensor models, which share a worker instead of paying for a process each."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator

import msgspec

from ovswap.config.spec import Policy
from ovswap.errors import WorkerFailed
from ovswap.protocol.base import Job, Outcome
from ovswap.protocol.loading import Load, Loaded, LoadShared, SharedLoaded, UnloadShared
from ovswap.protocol.parking import Spilled
from ovswap.protocol.tensors import Infer
from ovswap.runtime.processes.backend import Backend, Observer
from ovswap.runtime.processes.jobs import Inbox, Jobs
from ovswap.runtime.processes.worker import Worker

_NAME = "the shared worker"


class SharedWorker:
    """The process that holds the small models. When it ends, so do they."""

    def __init__(self, worker: Worker, policy: Policy) -> None:
        self.worker = worker
        self.models: set[SharedWorkerModel] = set()
        self.numbers = itertools.count()
        empty = Load(path="", task="tensors", engine="tensors", device="CPU", kv_tokens=0)
        worker.assign(-1, _NAME, empty, policy, self)

    def exited(self, slot: int, cause: str) -> None:
        for model in list(self.models):
            model.has_crashed = True  # Whatever ended the worker, most models had no part in it.
            model.end(cause)

    def loaded(self, slot: int, report: Loaded) -> None: ...
    def grew(self, slot: int, size: int) -> None: ...
    def spilled(self, slot: int, report: Spilled) -> None: ...
    def woke(self, slot: int, seconds: float) -> None: ...
    def cannot_park(self, slot: int, cause: str) -> None: ...


class SharedWorkerModel(Backend):
    """A model in the shared worker. To the scheduler it looks like a process of its own."""

    def __init__(
        self, slot: int, name: str, load: Load, shared: SharedWorker, observer: Observer
    ) -> None:
        super().__init__(name)
        self.crashed_while_loading = False
        self._slot, self._load, self._shared, self._observer = slot, load, shared, observer
        self._number = next(shared.numbers)
        self._inboxes: set[Inbox] = set()
        self._is_loading = True
        self._leaving = asyncio.Event()
        shared.models.add(self)

    @contextlib.contextmanager
    def jobs(self) -> Iterator[Jobs]:
        with Jobs(self) as jobs:
            self._inboxes.add(jobs.inbox)
            try:
                yield jobs
            finally:
                self._inboxes.discard(jobs.inbox)

    def submit(self, job: Job, inbox: Inbox) -> int:
        assert isinstance(job, Infer)
        if self._cause:
            raise self._failure()
        return self._shared.worker.submit(
            msgspec.structs.replace(job, model_id=self._number), inbox
        )

    def cancel(self, job: int) -> None:
        self._shared.worker.cancel(job)

    def stop(self, cause: str) -> None:
        self._cause = self._cause or cause
        for inbox in self._inboxes:
            inbox.put_nowait(self._failure())
        self._leaving.set()

    def end(self, cause: str) -> None:
        """Its model is no longer in the worker, or there is no worker."""
        if self in self._shared.models:
            self.crashed_while_loading = self._is_loading
            self.stop(cause)
            self._shared.models.remove(self)
            self._observer.exited(self._slot, cause)

    def watch(self) -> None:
        """The supervisor watches the worker itself, once for all its models."""

    def freeze(self, *, frozen: bool) -> None:
        """Its load is short, and the other models have work to do."""

    async def _live(self) -> None:
        worker = self._shared.worker
        try:
            with worker.jobs() as jobs:
                jobs.submit(LoadShared(model_id=self._number, load=self._load))
                admitted = await jobs.next(SharedLoaded)
                self._is_loading, self.pid = False, worker.pid
                if not self._cause:
                    self._observer.loaded(self._slot, admitted.loaded)
                await self._leaving.wait()
                jobs.submit(UnloadShared(model_id=self._number))
                await jobs.next(Outcome)
            self.end(self._cause or "it was unloaded")
        except WorkerFailed as failure:
            if worker.is_alive:  # Otherwise the worker's exit ends every model.
                self._is_loading = False
                self.end(str(failure))
