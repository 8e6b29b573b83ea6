"""Models without a graph: tensors in, tensors out."""

from pathlib import Path

from ovswap.config.ovms.graph_models import read_plugin_config
from ovswap.config.spec import ModelSpec
from ovswap.config.values import Section, Value

_TENSOR_KEYS = ("shape", "batch_size", "layout", "nireq", "model_version_policy")
_NO_EFFECT = (
    *("mean", "scale", "color_format", "precision", "stateful", "idle_sequence_cleanup"),
    *("low_latency_transformation", "max_sequence_number"),
)
CLASSIC_KEYS = ("target_device", "plugin_config", *_TENSOR_KEYS, *_NO_EFFECT)


def classic_model(name: str, base: Path, entry: Section) -> ModelSpec:
    entry.ignore(*_TENSOR_KEYS, *_NO_EFFECT)
    return ModelSpec(
        name=name,
        path=base,
        device=entry.optional("target_device", Value.text),
        properties=read_plugin_config(entry),
    )
