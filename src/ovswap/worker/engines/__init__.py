"""One engine for each way of running a model. Only the one in use is imported."""

import importlib
from typing import Any

import openvino_genai  # noqa: F401  A spare worker has done the slow import already.

from ovswap.protocol import Load
from ovswap.worker.engines.base import Engine

_ENGINES = {
    "batched": "batched.BatchedEngine",
    "sequential": "sequential.SequentialEngine",
    "stateful": "stateful.StatefulEngine",
    "embeddings": "encoders.EmbeddingEngine",
    "rerank": "encoders.RerankEngine",
    "transcription": "transcription.TranscriptionEngine",
    "speech": "speech.SpeechEngine",
    "images": "images.ImageEngine",
    "tensors": "tensors.TensorEngine",
}


def build_engine(order: Load) -> Engine[Any]:
    module, name = _ENGINES[order.engine if order.task == "text" else order.task].split(".")
    engine: Engine[Any] = getattr(importlib.import_module(f"{__name__}.{module}"), name)(order)
    return engine
