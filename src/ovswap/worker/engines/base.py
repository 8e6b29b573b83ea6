"""What the worker's loop needs from an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeVar

from ovswap.protocol.base import Job, JobFailed
from ovswap.protocol.frames import Report
from ovswap.protocol.tensors import Signature
from ovswap.protocol.zero_copy import ZeroCopyStatus

J = TypeVar("J", bound=Job)


class BadJob(Exception):
    """The caller's mistake, which harms neither the engine nor its other jobs."""


class Engine(ABC, Generic[J]):
    """Runs one model's jobs, a short step at a time, for the worker's loop.

    An exception from any method ends the worker: a device that failed once is not trusted.
    """

    send: Callable[[list[Report]], None]
    reloading: Callable[[], AbstractContextManager[None]] = nullcontext
    """Must wrap any later reading of the model's files, since they may have been replaced."""

    @property
    @abstractmethod
    def busy(self) -> bool:
        """Whether `step` has work. While false, no thread of the engine may touch memory."""

    @property
    def needs_steps(self) -> bool:
        """False while its only work is in threads that report through `send`."""
        return True

    @abstractmethod
    def submit(self, job: J) -> list[Report]:
        """Accept a job, or report why not."""

    @abstractmethod
    def cancel(self, job: int) -> None:
        """Stop a job without a report. It may have finished already."""

    @abstractmethod
    def step(self) -> list[Report]:
        """Do a short piece of work. An empty result means that nothing moved."""

    @abstractmethod
    def warm_up_job(self, *, thorough: bool) -> J | None:
        """A small job to warm up with."""

    @property
    def has_unsaved_state(self) -> bool:
        """Whether there is something to store, in idle time or before the worker ends."""
        return False

    @property
    def saving_delays_parking(self) -> bool:
        """False if saving is as cheap after parking, when nobody is waiting for the memory."""
        return True

    def save_some(self) -> None:
        raise NotImplementedError

    def restore_latest(self) -> None:
        """Bring the latest stored conversation into memory, if this engine can."""

    @property
    def can_probe(self) -> bool:
        """False if it has nothing to infer, or while that would cost it a cached conversation."""
        return True

    def probe(self) -> None:
        """The smallest inference that reads all the weights. It may run between any two jobs."""
        self.warm_up(thorough=False)

    def release_kv_cache(self) -> None:
        """Give a device its memory back, if this engine can. Only probes follow, until
        `allocate_kv_cache`. Whatever has not been saved is lost."""

    def allocate_kv_cache(self) -> None:
        """Undo `release_kv_cache`."""

    @property
    def signature(self) -> Signature | None:
        return None

    @property
    def compile_seconds(self) -> float | None:
        """OpenVINO's part in building it, where that can be told from the rest."""
        return None

    @property
    def zero_copy(self) -> ZeroCopyStatus:
        return ZeroCopyStatus()

    @property
    def can_skip_warm_up(self) -> bool:
        """Whether the same compiled model has passed a warm-up before."""
        return False

    def warm_up(self, *, thorough: bool) -> None:
        """The first inference builds kernels, and the CPU plugin repacks its weights."""
        job = self.warm_up_job(thorough=thorough)
        reports = self.submit(job) if job else []
        while self.busy:
            reports += self.step()
        for report in reports:
            if isinstance(report, JobFailed):
                raise RuntimeError(report.cause)
