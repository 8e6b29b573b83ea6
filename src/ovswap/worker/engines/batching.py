"""A base for models that take one forward pass for each input: a step runs one batch, drawn from
all the waiting jobs."""

import math
import sys
from abc import abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

from ovswap.protocol.base import Job, JobFailed, Progress
from ovswap.protocol.frames import Report
from ovswap.protocol.loading import Load
from ovswap.protocol.retrieval import Encoded
from ovswap.worker.engines.base import BadJob, Engine, J

BatchedJob = TypeVar("BatchedJob", bound=Job)
Batch = list[tuple[BatchedJob, int]]
"""Jobs, each with the position of one of its inputs."""
Result = list[float] | BadJob

_MAX_ROWS = 128
_MAX_PADDING = 1.1
_PRECISION = "INFERENCE_PRECISION_HINT"


@dataclass
class _JobState(Generic[BatchedJob]):
    job: BatchedJob
    lengths: list[int]
    pending: deque[int]
    """Positions in the job, shortest input first, so that a batch needs little padding."""
    results: dict[int, list[float]]


class BatchingEngine(Engine[J], Generic[J, BatchedJob]):
    """Answers each job that it is given to `enqueue` with one `Encoded`."""

    def __init__(self, order: Load) -> None:
        self.order, self.properties = order, dict(order.properties)
        # This is set for an NPU, which takes one input at a time, padded to the longest.
        self.is_static = self.properties.pop("MAX_PROMPT_LEN", None) is not None
        self.max_rows = 1 if self.is_static else _MAX_ROWS
        self._waiting: dict[int, _JobState[BatchedJob]] = {}
        # A CPU is fastest while a batch's activations stay in its cache; a GPU, when it is full.
        self._batch_tokens = 1024 if order.device == "CPU" else 8192
        self.compile()

    @abstractmethod
    def compile(self) -> None:
        """Build the model with `properties`. It is called again if they change."""

    @abstractmethod
    def run(self, batch: Batch[BatchedJob]) -> list[Result]:
        """A `BadJob` among the results fails that input's job alone."""

    def enqueue(self, job: BatchedJob, lengths: list[int]) -> None:
        """`lengths` has each input's size in tokens."""
        positions = deque(sorted(range(len(lengths)), key=lengths.__getitem__))
        self._waiting[job.job] = _JobState(job, lengths, positions, {})

    @property
    def has_waiting_inputs(self) -> bool:
        return bool(self._waiting)

    @property
    def busy(self) -> bool:
        return self.has_waiting_inputs

    def cancel(self, job: int) -> None:
        self._waiting.pop(job, None)

    def step(self) -> list[Report]:
        batch, reports = self._next_batch(), list[Report]()
        # Going to the back lets a small job overtake a huge one.
        first = next(iter(self._waiting))
        self._waiting[first] = self._waiting.pop(first)
        for (job, position), result in zip(batch, self._run_without_overflow(batch), strict=True):
            if not (state := self._waiting.get(job.job)):
                continue
            if isinstance(result, BadJob):
                reports.append(JobFailed(job=job.job, cause=str(result), caller_at_fault=True))
                del self._waiting[job.job]
                continue
            state.results[position] = result
            if len(state.results) == len(state.lengths):
                reports.append(_outcome(self._waiting.pop(job.job)))
        return reports or [Progress()]

    def _run_without_overflow(self, batch: Batch[BatchedJob]) -> list[Result]:
        """Run, and compile again in f32 if a GPU's f16, which ends at 65,504, overflowed."""
        results = self.run(batch)
        can_widen = "GPU" in self.order.device and _PRECISION not in self.properties
        if not can_widen or all(isinstance(each, BadJob) or _is_finite(each) for each in results):
            return results
        print("The model overflowed f16, so it is compiled again in f32", file=sys.stderr)
        self.properties[_PRECISION] = "f32"
        self.properties.pop("CACHE_DIR", None)  # That folder was valid only during the load.
        with self.reloading():
            self.compile()
        return self.run(batch)

    def _next_batch(self) -> Batch[BatchedJob]:
        batch: Batch[BatchedJob] = []
        longest = total = 0
        for state in self._waiting.values():
            while state.pending and len(batch) < self.max_rows:
                length = state.lengths[state.pending[0]]
                padded = max(longest, length) * (len(batch) + 1)
                max_tokens = min(self._batch_tokens, (total + length) * _MAX_PADDING + 64)
                if batch and padded > max_tokens:
                    break
                longest, total = max(longest, length), total + length
                batch.append((state.job, state.pending.popleft()))
        return batch


def _is_finite(result: list[float]) -> bool:
    return math.isfinite(sum(result))


def _outcome(state: _JobState[BatchedJob]) -> Report:
    rows = [result for _, result in sorted(state.results.items())]
    if all(map(_is_finite, rows)):
        return Encoded(job=state.job.job, rows=rows)
    cause = f"the model's output is not finite; if it overflowed, set {_PRECISION} to f32"
    return JobFailed(job=state.job.job, cause=cause)
