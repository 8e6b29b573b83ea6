"""Build the engine that a load asks for. Only that one is imported."""

import importlib
import json
from pathlib import Path
from typing import Any

import openvino_genai  # noqa: F401  A spare worker has done the slow import already.

from ovswap.protocol.loading import Load
from ovswap.worker.engines.base import Engine

_BY_ARCHITECTURE = {"idefics3": "text.idefics.engine.IdeficsEngine"}
"""Our own engines for the architectures that GenAI has no pipeline for."""


def build_engine(order: Load) -> Engine[Any]:
    implementation = order.capabilities.implementation
    if order.task == "text":
        config = json.loads(Path(order.path, "config.json").read_bytes())
        implementation = _BY_ARCHITECTURE.get(config.get("model_type"), implementation)
    module, name = implementation.rsplit(".", 1)
    engine: Engine[Any] = getattr(importlib.import_module(f"ovswap.worker.{module}"), name)(order)
    return engine
