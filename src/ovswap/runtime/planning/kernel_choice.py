"""Choose between the native kernels and the CPU plugin's. docs/kernels.md has the reasons."""

from ovswap.config.spec import WorkerSpec
from ovswap.protocol.engines import EngineCapabilities
from ovswap.runtime.planning.placement import Placement
from ovswap.store.inspection import ModelFacts

_ROUNDED_TOGETHER = 32
"""The activations that share a scale in the native kernels."""
_NARROWEST_ENCODER = 512


def suits_native_kernels(
    spec: WorkerSpec, facts: ModelFacts, placement: Placement, engine: EngineCapabilities
) -> bool:
    if not (spec.mapped_weights and placement.name == "CPU" and engine.maps_weights):
        return False
    # An encoder reads whole texts, which the plugin does faster with AMX, or if it is narrow.
    has_amx = placement.main.precision == "bf16" and "Intel" in placement.main.description
    if facts.task != "text" and (has_amx or facts.width < _NARROWEST_ENCODER):
        return False
    return 2 * facts.graph.quantized_bytes > facts.weight_bytes and not _sets_arithmetic(spec)


def _sets_arithmetic(spec: WorkerSpec) -> bool:
    """Whether its properties ask for more precision than the kernels have, or for 16-bit floats."""
    properties = {name: str(value).lower() for name, value in spec.properties.items()}
    group = properties.get("DYNAMIC_QUANTIZATION_GROUP_SIZE", "")
    return (
        (group.isdecimal() and int(group) < _ROUNDED_TOGETHER)
        or properties.get("EXECUTION_MODE_HINT") == "accuracy"
        or properties.get("INFERENCE_PRECISION_HINT", "f32") != "f32"
        or "bf16" in properties.values()
    )
