"""Embeddings and reranking: each step runs one batch, drawn from all the waiting jobs."""

import math
import sys
from collections import deque
from dataclasses import dataclass
from typing import ClassVar

from ovswap.protocol.base import JobFailed, Progress
from ovswap.protocol.frames import Report
from ovswap.protocol.loading import Load
from ovswap.protocol.retrieval import Encode, Encoded, TokenRow
from ovswap.worker.engines.base import Engine
from ovswap.worker.retrieval.models import CrossEncoder, Embedder

_MAX_ROWS = 128
_MAX_PADDING = 1.1
_PRECISION = "INFERENCE_PRECISION_HINT"


@dataclass
class _JobState:
    job: Encode
    pending: deque[int]
    """Positions in the job, shortest row first, so that a batch needs little padding."""
    results: dict[int, list[float]]


class _EncoderEngine(Engine[Encode]):
    """Batches the rows of all waiting jobs, for a model that takes one forward pass for each."""

    model_class: ClassVar[type[Embedder | CrossEncoder]]

    def __init__(self, order: Load) -> None:
        self._waiting: dict[int, _JobState] = {}
        # A CPU is fastest while a batch's activations stay in its cache; a GPU, when it is full.
        self._batch_tokens = 1024 if order.device == "CPU" else 8192
        self._order, self._properties = order, dict(order.properties)
        # This is set for an NPU, which takes one row at a time, padded to the longest.
        self._is_static = self._properties.pop("MAX_PROMPT_LEN", None) is not None
        self._max_rows = 1 if self._is_static else _MAX_ROWS
        self._model = self._compile()

    def _compile(self) -> Embedder | CrossEncoder:
        return self.model_class(self._order, self._properties, is_static=self._is_static)

    def warm_up_job(self, *, thorough: bool) -> Encode:
        return self._model.warm_up_job(TokenRow.of([1, 2, 3]))

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, job: Encode) -> list[Report]:
        positions = sorted(range(len(job.rows)), key=lambda position: len(job.rows[position]))
        self._waiting[job.job] = _JobState(job, deque(positions), {})
        return []

    def cancel(self, job: int) -> None:
        self._waiting.pop(job, None)

    def step(self) -> list[Report]:
        batch = self._next_batch()
        results = self._encode([(state.job, state.job.rows[at]) for state, at in batch])
        for (state, position), result in zip(batch, results, strict=True):
            state.results[position] = result
        # Going to the back lets a small job overtake a huge one.
        first = next(iter(self._waiting))
        self._waiting[first] = self._waiting.pop(first)
        done = [job for job, state in self._waiting.items() if not state.pending]
        return [_outcome(self._waiting.pop(job)) for job in done] or [Progress()]

    def _encode(self, batch: list[tuple[Encode, TokenRow]]) -> list[list[float]]:
        """Encode, and compile again in f32 if a GPU's f16, which ends at 65,504, overflowed."""
        results = self._model.encode(batch)
        can_widen = "GPU" in self._order.device and _PRECISION not in self._properties
        if not can_widen or all(map(_is_finite, results)):
            return results
        print("The model overflowed f16, so it is compiled again in f32", file=sys.stderr)
        self._properties[_PRECISION] = "f32"
        self._properties.pop("CACHE_DIR", None)  # That folder was valid only during the load.
        with self.reloading():
            self._model = self._compile()
        return self._model.encode(batch)

    def _next_batch(self) -> list[tuple[_JobState, int]]:
        batch: list[tuple[_JobState, int]] = []
        longest = total = 0
        for state in self._waiting.values():
            while state.pending and len(batch) < self._max_rows:
                length = len(state.job.rows[state.pending[0]])
                padded = max(longest, length) * (len(batch) + 1)
                max_tokens = min(self._batch_tokens, (total + length) * _MAX_PADDING + 64)
                if batch and padded > max_tokens:
                    break
                longest, total = max(longest, length), total + length
                batch.append((state, state.pending.popleft()))
        return batch


class EmbeddingEngine(_EncoderEngine):
    model_class = Embedder


class RerankEngine(_EncoderEngine):
    model_class = CrossEncoder


def _is_finite(result: list[float]) -> bool:
    return math.isfinite(sum(result))


def _outcome(state: _JobState) -> Report:
    rows = [result for _, result in sorted(state.results.items())]
    if all(map(_is_finite, rows)):
        return Encoded(job=state.job.job, rows=rows)
    cause = f"the model's output is not finite; if it overflowed, set {_PRECISION} to f32"
    return JobFailed(job=state.job.job, cause=cause)
