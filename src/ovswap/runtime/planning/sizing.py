"""Estimate a model's memory, and choose a KV cache that fits the budget."""

from dataclasses import dataclass
from typing import NamedTuple

from ovswap.config.quantities import format_size
from ovswap.config.spec import WorkerSpec
from ovswap.errors import ModelUnavailable
from ovswap.protocol.loading import ADAPTER_CACHE_BYTES, Load
from ovswap.runtime.planning.machine import Device
from ovswap.store.inspection import ModelFacts

PARKED_BYTES = 120 << 20
"""What a parked worker keeps, until it has been measured."""

SHARED_WORKER_BYTES = 128 << 20
"""The worker that small tensor models share, without them."""

_MAX_SHARED_WEIGHT_BYTES = 16 << 20
_SHARED_MODEL_BYTES = 2 << 20
_PROCESS_BYTES = 130 << 20
_WORKING_BYTES = 32 << 20
_REMEASURING_BYTES = 32 << 20
"""Loads of one model differ in size. With no margin for that, a neighbour could never park."""
_SPILL_SLICE_BYTES = 64 << 20
_MIN_KV_TOKENS = 256
_COMFORTABLE_KV_TOKENS = 1024
_DEFAULT_KV_TOKENS = 8192
# A quantised cache also holds scales and zero points.
_KV_ELEMENT_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "u8": 1.25, "i8": 1.25, "u4": 0.75, "i4": 0.75}


class Capacity(NamedTuple):
    """The most memory that one model can be given."""

    size: int
    device: str | None = None
    """The device whose own limit this is, if `memoryBudget` cannot raise it."""


@dataclass(frozen=True)
class Footprint:
    """The memory of a worker: a fixed part, and a part for each token of its KV cache."""

    loaded_bytes: int
    """Private memory straight after the warm-up."""
    token_bytes: int = 0

    @property
    def fixed_bytes(self) -> int:
        # A spill holds two copies of the slice that it is writing.
        spill_bytes = min(self.loaded_bytes // 10, _SPILL_SLICE_BYTES)
        return self.loaded_bytes + spill_bytes + _WORKING_BYTES

    def resident_bytes(self, kv_tokens: int) -> int:
        return self.fixed_bytes + kv_tokens * self.token_bytes


def estimate(
    facts: ModelFacts, load: Load, device: Device, measured: int | None, draft: ModelFacts | None
) -> Footprint:
    models = [facts, draft] if draft else [facts]
    token_bytes = sum(_token_bytes(each, load, device) for each in models)
    weight_bytes = sum(each.weight_bytes for each in models)
    if not measured and device.precision_with(load.properties) == "f32":
        weight_bytes += facts.half_float_bytes
    loaded_bytes = measured or weight_bytes * 11 // 10 + _PROCESS_BYTES
    adapter_bytes = ADAPTER_CACHE_BYTES if load.tuning.takes_adapters else 0
    return Footprint(loaded_bytes + adapter_bytes, token_bytes)


def _token_bytes(facts: ModelFacts, load: Load, device: Device) -> int:
    usual = "f16"
    if device.kind == "CPU":
        usual = load.capabilities.cpu_kv_precision or facts.graph.kv_precision or "u8"
    both = load.properties.get("KV_CACHE_PRECISION", usual)
    precisions = (load.properties.get(f"{half}_CACHE_PRECISION", both) for half in ("KEY", "VALUE"))
    pair_bytes = sum(_KV_ELEMENT_BYTES.get(str(each).lower(), 2) for each in precisions)
    return int(facts.layers * facts.kv_heads * facts.head_size * pair_bytes)


def can_share(spec: WorkerSpec, facts: ModelFacts, device: str) -> bool:
    """A GPU's memory is returned only by ending its process, so only CPU models share one."""
    is_small = facts.weight_bytes <= _MAX_SHARED_WEIGHT_BYTES
    return facts.task == "tensors" and device == "CPU" and is_small and not spec.handler


def shared_model_bytes(facts: ModelFacts, measured: int | None) -> int:
    """A measurement can be too low, since the model reuses memory that others have freed."""
    return max(_SHARED_MODEL_BYTES + 2 * facts.weight_bytes, measured or 0)


def choose_kv_tokens(
    footprint: Footprint,
    facts: ModelFacts,
    spec: WorkerSpec,
    capacity: Capacity,
    parked_neighbours: int,
) -> int:
    """The size of the KV cache. It is shrunk to fit before the model is refused."""
    token_bytes = max(1, footprint.token_bytes)
    max_tokens = (capacity.size - footprint.fixed_bytes) // token_bytes
    min_tokens = min(_MIN_KV_TOKENS, facts.context_length)
    if max_tokens < min_tokens:
        raise never_fits(footprint.resident_bytes(min_tokens), capacity)
    if spec.kv_cache:
        wanted = spec.kv_cache // token_bytes
    else:
        stated, usual = spec.context_lengths, capacity.size // 3 // token_bytes
        longest = min(facts.context_length, max(each or usual for each in stated))
        wanted = max(longest, _DEFAULT_KV_TOKENS)
    set_aside = parked_neighbours * PARKED_BYTES + _REMEASURING_BYTES if parked_neighbours else 0
    beside_parked = max_tokens - set_aside // token_bytes
    return max(min_tokens, min(wanted, max_tokens, max(beside_parked, _COMFORTABLE_KV_TOKENS)))


def check_fits(footprint: Footprint, capacity: Capacity) -> None:
    if footprint.fixed_bytes > capacity.size:
        raise never_fits(footprint.fixed_bytes, capacity)


def never_fits(needed: int, capacity: Capacity) -> ModelUnavailable:
    limit = f"the memory of {capacity.device}" if capacity.device else "the memory budget"
    remedy = "choose another device" if capacity.device else "raise memoryBudget"
    return ModelUnavailable(
        f"it needs {format_size(needed)}, but {limit} leaves it "
        f"{format_size(max(0, capacity.size))}; {remedy} or use a smaller weight format"
    )
