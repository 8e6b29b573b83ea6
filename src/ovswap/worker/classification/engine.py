"""Score texts, tokens or images in batches, and answer raw tensors from the same compiled model."""

from typing import Any, Protocol

import msgspec
import numpy as np

from ovswap.protocol.classification import Activation, Classify
from ovswap.protocol.frames import Report
from ovswap.protocol.loading import Load
from ovswap.protocol.tensors import EVERY_INPUT, Infer, Signature, TensorOptions
from ovswap.worker.classification.graphs import fixed_size
from ovswap.worker.classification.images import ImageClassifier, ImageProcessor
from ovswap.worker.classification.texts import TextClassifier
from ovswap.worker.engines.base import BadJob
from ovswap.worker.engines.batching import Batch, BatchingEngine, Result
from ovswap.worker.tensors.datatypes import Array
from ovswap.worker.tensors.engine import TensorEngine
from ovswap.worker.tensors.reading import read_graph

_IMAGE_TOKENS = 256
"""What an image counts as in a batch. A vision transformer cuts it into about this many patches."""


class _Classifier(Protocol):
    def warm_up(self) -> None: ...
    def prepare(self, given: Any, /) -> Any: ...
    def logits(self, prepared: list[Any], /) -> list[Array]: ...


class ClassifierEngine(BatchingEngine[Classify | Infer, Classify]):
    """Batches `Classify` jobs itself, and hands `Infer` jobs to a tensor engine's threads."""

    def __init__(self, order: Load) -> None:
        assert order.classifier is not None
        self._options = order.classifier
        folder = self._options.image_processor_folder
        self._processor = ImageProcessor(folder) if folder else None
        super().__init__(order)

    def compile(self) -> None:
        options = self.order.tensors or TensorOptions()
        if self.is_static and read_graph(self.order).model.is_dynamic():
            shape = self._processor.blank.shape if self._processor else [self.order.max_length]
            options = msgspec.structs.replace(options, shapes={EVERY_INPUT: str([1, *shape])})
        order = msgspec.structs.replace(self.order, properties=self.properties, tensors=options)
        self._raw = TensorEngine(order)
        self._raw.send = lambda reports: self.send(reports)  # The loop sets ours after the load.
        model = self._raw.own_model
        self.max_rows = fixed_size(model, axis=0) or self.max_rows
        self._classifier: _Classifier = (
            ImageClassifier(model, self._processor)
            if self._processor
            else TextClassifier(model, self._options, self.order.max_length or 0)
        )

    @property
    def signature(self) -> Signature | None:
        return self._raw.signature

    @property
    def needs_steps(self) -> bool:
        return self.has_waiting_inputs

    @property
    def busy(self) -> bool:
        return self.has_waiting_inputs or self._raw.busy

    @property
    def can_probe(self) -> bool:
        return self._raw.can_probe

    def warm_up_job(self, *, thorough: bool) -> None:
        return None

    def warm_up(self, *, thorough: bool) -> None:
        self._classifier.warm_up()

    def submit(self, job: Classify | Infer) -> list[Report]:
        if isinstance(job, Infer):
            return self._raw.submit(job)
        lengths = [_IMAGE_TOKENS if isinstance(each, bytes) else len(each) for each in job.inputs]
        self.enqueue(job, lengths)
        return []

    def cancel(self, job: int) -> None:
        super().cancel(job)
        self._raw.cancel(job)

    def step(self) -> list[Report]:
        return super().step() if self.has_waiting_inputs else self._raw.step()

    def run(self, batch: Batch[Classify]) -> list[Result]:
        try:
            inputs = [self._classifier.prepare(job.inputs[at]) for job, at in batch]
            outputs = zip(batch, self._classifier.logits(inputs), strict=True)
            return [self._scores(logits, job.activation) for (job, _), logits in outputs]
        except BadJob as error:
            if len(batch) == 1:
                return [BadJob(f"input {batch[0][1]}: {error}")]
        return self._run_singly(batch)

    def _run_singly(self, batch: Batch[Classify]) -> list[Result]:
        """So that a bad input fails only its own job."""
        results: list[Result] = []
        failures: dict[int, Result] = {}
        for job, at in batch:
            results += [failures[job.job]] if job.job in failures else self.run([(job, at)])
            if isinstance(results[-1], BadJob):
                failures[job.job] = results[-1]
        return results

    def _scores(self, logits: Array, activation: Activation) -> Result:
        per_token, labels = self.order.task == "entities", self._options.label_count
        if logits.ndim != 1 + per_token or logits.shape[-1] != labels:
            return BadJob(
                f"the model gives logits of shape {list(logits.shape)}, which are not the "
                f"{self.order.task} of the {labels} labels in its config.json"
            )
        if not np.isfinite(logits).all():
            return [np.nan]
        scores = _activated(logits, activation)
        if per_token:
            scores = np.stack([scores.argmax(-1), scores.max(-1)], axis=1)
        return [*scores.ravel().tolist()]


def _activated(logits: Array, activation: Activation) -> Any:
    if activation == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    if activation == "softmax":
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)
    return logits
