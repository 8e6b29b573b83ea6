"""A base for pipelines whose calls block: they run beside the loop, one job at a time."""

import queue
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import SupportsInt

import openvino_genai as genai

from ovswap.protocol.base import JobFailed, Progress
from ovswap.protocol.frames import Report
from ovswap.worker.engines.base import BadJob, Engine, J

_POLL_SECONDS = 0.01


class ThreadedEngine(Engine[J]):
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._events: queue.SimpleQueue[Report | Future[Report | None]] = queue.SimpleQueue()
        self._active: set[int] = set()
        self._unfinished = 0

    @abstractmethod
    def perform(self, job: J) -> Report:
        """Runs in the thread. Raises BadJob for the caller's mistakes."""

    def report_progress(self, job: J, report: Report | None = None) -> bool:
        """Show progress, and learn whether the job is still wanted."""
        self._events.put(report or Progress())
        return job.job in self._active

    @property
    def busy(self) -> bool:
        return self._unfinished > 0

    def submit(self, job: J) -> list[Report]:
        self._active.add(job.job)
        self._unfinished += 1
        self._thread.submit(self._attempt, job).add_done_callback(self._events.put)
        return []

    def cancel(self, job: int) -> None:
        self._active.discard(job)

    def step(self) -> list[Report]:
        try:
            event = self._events.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return []
        if not isinstance(event, Future):
            return [event]
        self._unfinished -= 1
        return [event.result() or Progress()]

    def _attempt(self, job: J) -> Report | None:
        try:
            return self.perform(job) if job.job in self._active else None
        except BadJob as error:
            return JobFailed(job=job.job, cause=str(error), caller_at_fault=True)
        finally:
            self._active.discard(job.job)


class TokenWatcher(genai.StreamerBase):  # type: ignore[misc]
    """Hands a pipeline's tokens to a function, which says whether to go on."""

    def __init__(self, watch: Callable[[list[int]], bool]) -> None:
        super().__init__()
        self._watch = watch

    def write(self, token: SupportsInt | Sequence[SupportsInt]) -> genai.StreamingStatus:
        ids = [int(each) for each in token] if isinstance(token, Sequence) else [int(token)]
        return genai.StreamingStatus.RUNNING if self._watch(ids) else genai.StreamingStatus.CANCEL

    def end(self) -> None:
        pass
