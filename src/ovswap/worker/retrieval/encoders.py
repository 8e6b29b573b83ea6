"""The engines for embeddings and reranking."""

import math
from typing import ClassVar

from ovswap.protocol.frames import Report
from ovswap.protocol.retrieval import Encode, TokenRow
from ovswap.worker.engines.batching import Batch, BatchingEngine, Result
from ovswap.worker.retrieval.models import CrossEncoder, Embedder


class _EncoderEngine(BatchingEngine[Encode, Encode]):
    model_class: ClassVar[type[Embedder | CrossEncoder]]

    def compile(self) -> None:
        self._model = self.model_class(self.order, self.properties, is_static=self.is_static)

    def warm_up_job(self, *, thorough: bool) -> Encode:
        return self._model.warm_up_job(TokenRow.of([1, 2, 3]))

    def submit(self, job: Encode) -> list[Report]:
        self.enqueue(job, list(map(len, job.rows)))
        return []

    def run(self, batch: Batch[Encode]) -> list[Result]:
        inputs = [(job, job.rows[at]) for job, at in batch]
        results, longest = self._model.encode(inputs), max(len(row) for _, row in inputs)
        for at, (job, row) in enumerate(inputs):
            # Some exports give NaN for a row whose padding is longer than their sliding window.
            if len(row) < longest and math.isnan(results[at][0]):
                (results[at],) = self._model.encode([(job, row)])
        return [*results]


class EmbeddingEngine(_EncoderEngine):
    model_class = Embedder


class RerankEngine(_EncoderEngine):
    model_class = CrossEncoder
