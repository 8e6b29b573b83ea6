"""Estimate a model's memory, and choose a KV cache that fits the budget."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from ovswap.config.quantities import show_size
from ovswap.config.spec import ModelSpec
from ovswap.errors import ModelUnavailable
from ovswap.protocol import Load
from ovswap.store.inspection import ModelFacts

PARKED_BYTES = 120 << 20
"""What a parked worker keeps, until it has been measured."""

SHARED_WORKER_BYTES = 128 << 20
"""The worker that small tensor models share, without them."""

_LARGEST_TENANT_BYTES = 16 << 20
_TENANT_BYTES = 2 << 20
_PROCESS_BYTES = 130 << 20
_WORKING_BYTES = 32 << 20
_SPILL_SLICE_BYTES = 64 << 20
_FEWEST_KV_TOKENS = 256
_COMFORTABLE_KV_TOKENS = 1024
_USUAL_KV_TOKENS = 8192


@dataclass(frozen=True)
class Footprint:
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


def estimate(facts: ModelFacts, spec: ModelSpec, load: Load, measured: int | None) -> Footprint:
    usual = "u8" if load.device == "CPU" and load.engine != "stateful" else "f16"
    precision = str(spec.properties.get("KV_CACHE_PRECISION", usual))
    element_bytes = {"f32": 4, "f16": 2, "bf16": 2}.get(precision.lower(), 1.25)  # With scales.
    token_bytes = int(2 * facts.layers * facts.kv_heads * facts.head_size * element_bytes)
    draft = spec.tuning.draft_path
    draft_bytes = files_named_in([os.path.join(draft, "openvino_model.bin")]) if draft else 0
    repacked_bytes = (facts.weight_bytes + draft_bytes) * 11 // 10
    return Footprint(measured or repacked_bytes + _PROCESS_BYTES, token_bytes)


def can_share(facts: ModelFacts, device: str) -> bool:
    """A GPU's memory is returned only by ending its process, so only CPU models share one."""
    is_small = facts.weight_bytes <= _LARGEST_TENANT_BYTES
    return facts.task == "tensors" and device == "CPU" and is_small


def tenant_bytes(facts: ModelFacts, measured: int | None) -> int:
    """A measurement can be too low, since a tenant reuses memory that others have freed."""
    return max(_TENANT_BYTES + 2 * facts.weight_bytes, measured or 0)


def choose_kv_tokens(
    footprint: Footprint, facts: ModelFacts, spec: ModelSpec, room: int, parked_neighbours: int
) -> int:
    """Shrinks the cache before giving up. `room` is the budget less what is pinned."""
    token_bytes = max(1, footprint.token_bytes)
    most = (room - footprint.fixed_bytes) // token_bytes
    fewest = min(_FEWEST_KV_TOKENS, facts.context_length)
    if most < fewest:
        raise never_fits(footprint.resident_bytes(fewest), room)
    if spec.kv_cache:
        wanted = spec.kv_cache // token_bytes
    else:
        full = max(facts.context_length, _USUAL_KV_TOKENS)
        wanted = min(full, max(_USUAL_KV_TOKENS, room // 3 // token_bytes))
    beside_parked = most - parked_neighbours * PARKED_BYTES // token_bytes
    return max(fewest, min(wanted, most, max(beside_parked, _COMFORTABLE_KV_TOKENS)))


def check_fits(footprint: Footprint, room: int) -> None:
    if footprint.fixed_bytes > room:
        raise never_fits(footprint.fixed_bytes, room)


def never_fits(needed: int, room: int) -> ModelUnavailable:
    return ModelUnavailable(
        f"it needs {show_size(needed)}, but the memory budget leaves it "
        f"{show_size(max(0, room))}; raise memoryBudget or use a smaller weight format"
    )


def files_named_in(arguments: Iterable[str]) -> int:
    """A first guess at a command's memory: the size of the files that it is given."""
    paths = (argument.rpartition("=")[2] for argument in arguments)
    return sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
