"""Embeddings and reranking: each step runs one batch, drawn from all the waiting jobs."""

import math
import sys
from abc import abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import openvino_genai as genai

from ovswap.protocol.base import JobFailed, Progress, Property
from ovswap.protocol.frames import Report
from ovswap.protocol.loading import Load
from ovswap.protocol.text import Embed, Numbers, Rerank
from ovswap.worker.engines.base import Engine
from ovswap.worker.retrieval.cross_encoder import CrossEncoder
from ovswap.worker.retrieval.embedder import Embedder

E = TypeVar("E", Embed, Rerank)

_MAX_TEXTS = 128
_MAX_PADDING = 1.1
_PRECISION = "INFERENCE_PRECISION_HINT"


@dataclass
class _Work(Generic[E]):
    job: E
    undone: deque[int]
    """Positions in the job, shortest text first, so that a batch needs little padding."""
    rows: dict[int, list[float]]


class _EncoderEngine(Engine[E]):
    def __init__(self, order: Load) -> None:
        self._waiting: dict[int, _Work[E]] = {}
        # A CPU is fastest while a batch's activations stay in its cache; a GPU, when it is full.
        self._batch_tokens = 1024 if order.device == "CPU" else 8192
        self._order, self._properties = order, dict(order.properties)
        # This is set for an NPU, which takes one text at a time, padded to the longest.
        self._is_static = self._properties.pop("MAX_PROMPT_LEN", None) is not None
        self._max_texts = 1 if self._is_static else _MAX_TEXTS
        self.compile(self._properties)

    @abstractmethod
    def compile(self, properties: dict[str, Property]) -> None: ...

    @abstractmethod
    def encode(self, job: E, texts: list[str]) -> list[list[float]]: ...

    def can_batch(self, job: E, count: int, tokens: int) -> bool:
        return True

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, job: E) -> list[Report]:
        positions = sorted(range(len(job.texts)), key=job.lengths.__getitem__)
        self._waiting[job.job] = _Work(job, deque(positions), {})
        return []

    def cancel(self, job: int) -> None:
        self._waiting.pop(job, None)

    def step(self) -> list[Report]:
        first = next(iter(self._waiting.values()))
        batch = self._next_batch(getattr(first.job, "query", None))
        rows = self._encode_in_range(
            first.job, [work.job.texts[position] for work, position in batch]
        )
        for (work, position), row in zip(batch, rows, strict=True):
            work.rows[position] = row
        # Going to the back lets a small job overtake a huge one.
        self._waiting[first.job.job] = self._waiting.pop(first.job.job)
        done = [
            self._waiting.pop(job) for job, work in list(self._waiting.items()) if not work.undone
        ]
        return [_outcome(work) for work in done] or [Progress()]

    def _encode_in_range(self, job: E, texts: list[str]) -> list[list[float]]:
        """A GPU computes in f16, which ends at 65,504. A model that overflows moves to f32."""
        rows = self.encode(job, texts)
        can_widen = "GPU" in self._order.device and _PRECISION not in self._properties
        if not can_widen or all(map(_is_finite, rows)):
            return rows
        print(
            "The model overflowed f16, so it is compiled again in f32", file=sys.stderr, flush=True
        )
        self._properties[_PRECISION] = "f32"
        self._properties.pop("CACHE_DIR", None)  # That folder was lent only for the load.
        with self.reloading():
            self.compile(self._properties)
        return self.encode(job, texts)

    def _next_batch(self, query: str | None) -> list[tuple[_Work[E], int]]:
        batch: list[tuple[_Work[E], int]] = []
        longest = total = 0
        for work in self._waiting.values():
            while (
                work.undone
                and len(batch) < self._max_texts
                and getattr(work.job, "query", None) == query
            ):
                length = work.job.lengths[work.undone[0]]
                padded = max(longest, length) * (len(batch) + 1)
                most = min(self._batch_tokens, (total + length) * _MAX_PADDING + 64)
                if batch and (
                    padded > most or not self.can_batch(work.job, len(batch) + 1, total + length)
                ):
                    break
                longest, total = max(longest, length), total + length
                batch.append((work, work.undone.popleft()))
        return batch


def _is_finite(row: list[float]) -> bool:
    return math.isfinite(sum(row))


def _outcome(work: _Work[E]) -> Report:
    rows = [row for _, row in sorted(work.rows.items())]
    if all(map(_is_finite, rows)):
        return Numbers(job=work.job.job, rows=rows)
    cause = f"the model's output is not finite; if it overflowed, set {_PRECISION} to f32"
    return JobFailed(job=work.job.job, cause=cause)


class EmbeddingEngine(_EncoderEngine[Embed]):
    def compile(self, properties: dict[str, Property]) -> None:
        order = self._order
        if order.maps_weights:
            self._pipeline: Any = Embedder(order, properties)
            return
        kinds = genai.TextEmbeddingPipeline.PoolingType
        config = genai.TextEmbeddingPipeline.Config()
        config.pooling_type = {"cls": kinds.CLS, "mean": kinds.MEAN, "last": kinds.LAST_TOKEN}[
            order.pooling
        ]
        config.normalize = False  # The front does that, after cutting to the dimensions asked for.
        config.max_length = order.max_length
        # Padding on the left would move an encoder's positions and its first token, and GenAI
        # looks for a last token as if the padding were on the right, whatever the tokenizer does.
        config.padding_side = "right"
        if self._is_static and order.pooling != "last":  # GenAI fixes a decoder's shapes itself.
            config.batch_size, config.pad_to_max_length = 1, True
        self._pipeline = genai.TextEmbeddingPipeline(order.path, order.device, config, **properties)

    def trial_job(self, *, thorough: bool) -> Embed:
        return Embed(texts=["Warming up."], lengths=[1])

    def encode(self, job: Embed, texts: list[str]) -> list[list[float]]:
        rows: list[list[float]] = self._pipeline.embed_documents(texts)
        if len(rows) < len(texts):  # A batch of texts that have no tokens gives a single row.
            rows = [self._pipeline.embed_documents([text])[0] for text in texts]
        return rows


class RerankEngine(_EncoderEngine[Rerank]):
    def compile(self, properties: dict[str, Property]) -> None:
        self._model = CrossEncoder(self._order, properties, is_static=self._is_static)

    def trial_job(self, *, thorough: bool) -> Rerank:
        return Rerank(query="Ready?", texts=["Warming up."], lengths=[1])

    def can_batch(self, job: Rerank, count: int, tokens: int) -> bool:
        """OpenVINO's tokenizer makes room for the query and the documents twice over, and overruns
        the heap if a query for each document needs more. The query's bytes bound its tokens."""
        return (count - 2) * len(job.query.encode()) <= tokens - count * job.shared_length

    def encode(self, job: Rerank, texts: list[str]) -> list[list[float]]:
        return [[score] for score in self._model.score(job.query, texts)]
