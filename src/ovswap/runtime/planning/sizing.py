"""Estimate a model's memory, and choose a KV cache that fits the budget."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ovswap.config.quantities import format_size
from ovswap.config.spec import WorkerSpec
from ovswap.errors import ModelUnavailable
from ovswap.protocol.base import ENCODER_TASKS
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
_EMPTY_WORKER_BYTES = 48 << 20
_WORKING_BYTES = 32 << 20
_UTTERANCE_BYTES = 400 << 20
"""What an ONNX voice takes for the longest piece that it is given."""
_REMEASURING_BYTES = 32 << 20
"""Loads of one model differ in size. With no margin for that, a neighbour could never park."""
_SPILL_SLICE_BYTES = 64 << 20
_MIN_KV_TOKENS = 256
_COMFORTABLE_KV_TOKENS = 1024
_DEFAULT_KV_TOKENS = 8192
_MIN_SLIDING_TOKENS, _SLIDING_WINDOWS = 8192, 8
"""Sliding layers keep at least this many tokens, and this many windows."""
_MIN_STATE_ROWS, _USUAL_STATE_ROWS, _MAX_STATE_ROWS = 6, 12, 128
_MIN_STATE_BYTES = 64 << 20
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
    sliding_token_bytes: int = 0
    """The share of `token_bytes` that only the first `sliding_tokens` take."""
    sliding_tokens: int = 0
    row_bytes: int = 0
    """One sequence's recurrent state."""
    state_rows: int = 0

    @property
    def fixed_bytes(self) -> int:
        # A spill holds two copies of the slice that it is writing.
        spill_bytes = min(self.loaded_bytes // 10, _SPILL_SLICE_BYTES)
        return self.loaded_bytes + spill_bytes + _WORKING_BYTES

    def resident_bytes(self, kv_tokens: int) -> int:
        unkept_bytes = max(0, kv_tokens - self.sliding_tokens) * self.sliding_token_bytes
        kv_bytes = kv_tokens * self.token_bytes - unkept_bytes
        return self.fixed_bytes + self.state_rows * self.row_bytes + kv_bytes

    def unshrunk_tokens(self, kv_tokens: int) -> int | None:
        """How many the same memory would hold if the sliding layers kept them all."""
        kv_bytes = self.resident_bytes(kv_tokens) - self.resident_bytes(0)
        return kv_bytes // self.token_bytes if self.sliding_tokens else None

    def tokens_within(self, kv_bytes: int) -> int:
        tokens = kv_bytes // max(1, self.token_bytes)
        if tokens <= self.sliding_tokens or not self.sliding_token_bytes:
            return tokens
        rest = kv_bytes - self.sliding_tokens * self.sliding_token_bytes
        return rest // (self.token_bytes - self.sliding_token_bytes)


def estimate(
    facts: ModelFacts, load: Load, device: Device, measured: int | None, draft: ModelFacts | None
) -> Footprint:
    models = [facts, draft] if draft else [facts]
    token_bytes = sum(_token_bytes(each, load, device) for each in models)
    weight_bytes = sum(each.weight_bytes for each in models)
    is_hybrid_on_cpu = facts.is_recurrent and device.kind == "CPU"
    in_f32 = is_hybrid_on_cpu or device.precision_with(load.properties) == "f32"
    widened_bytes = facts.half_float_bytes if in_f32 else 0
    loaded_bytes = (weight_bytes + widened_bytes) * 11 // 10 + _PROCESS_BYTES
    if measured and load.capabilities.encodes_pictures:  # A load leaves the encoder for later.
        loaded_bytes = measured + facts.encoder_bytes + min(facts.encoder_bytes, widened_bytes)
    elif measured and _repacks_weights(facts, load) and in_f32:
        loaded_bytes = measured + max(0, measured - _EMPTY_WORKER_BYTES)
    elif measured:
        loaded_bytes = measured
    adapter_bytes = ADAPTER_CACHE_BYTES if load.tuning.takes_adapters else 0
    loaded_bytes += _UTTERANCE_BYTES if facts.voice else 0
    value_bytes = 4 if in_f32 or device.kind == "CPU" else 2
    row_bytes = value_bytes * sum(each.graph.recurrent_values for each in models)
    footprint = Footprint(loaded_bytes + adapter_bytes, token_bytes, row_bytes=row_bytes)
    values = facts.graph.kv_values
    sliding = sum(values.get(layer, 0) for layer in facts.sliding_layers)
    # For such a picture, a GPU has to read all that comes before it in one step.
    needs_all = facts.graph.has_token_types and device.kind != "CPU"
    shrinks = load.capabilities.shrinks_sliding_layers and not needs_all
    if not (shrinks and 0 < sliding < sum(values.values())):
        return footprint
    longest = facts.sliding_window + load.tuning.max_batched_tokens
    return replace(
        footprint,
        sliding_token_bytes=int(sliding * _value_bytes(facts, load, device)),
        sliding_tokens=max(_MIN_SLIDING_TOKENS, _SLIDING_WINDOWS * longest),
    )


def _repacks_weights(facts: ModelFacts, load: Load) -> bool:
    """At its first long text, the CPU plugin makes a second copy of most of an encoder's f32
    weights, in another layout. A load is measured before that."""
    return facts.task in ENCODER_TASKS and facts.has_tokenizer and not load.maps_weights


def _token_bytes(facts: ModelFacts, load: Load, device: Device) -> int:
    by_config = 2 * facts.layers * facts.kv_heads * facts.head_size
    values = sum(facts.graph.kv_values.values()) or by_config
    return int(values * _value_bytes(facts, load, device))


def _value_bytes(facts: ModelFacts, load: Load, device: Device) -> float:
    usual = "f16"
    if device.kind == "CPU":
        usual = load.capabilities.cpu_kv_precision or facts.graph.kv_precision or "u8"
    both = load.properties.get("KV_CACHE_PRECISION", usual)
    precisions = (load.properties.get(f"{half}_CACHE_PRECISION", both) for half in ("KEY", "VALUE"))
    return sum(_KV_ELEMENT_BYTES.get(str(each).lower(), 2) for each in precisions) / 2


def choose_state_rows(
    footprint: Footprint, facts: ModelFacts, load: Load, capacity: Capacity
) -> int:
    """How many recurrent states to keep: a quarter of the weights' worth, if there is room."""
    if not (footprint.row_bytes and load.capabilities.batches):
        return 1 if footprint.row_bytes else 0
    wanted = max(_MIN_STATE_BYTES, facts.weight_bytes // 4) // footprint.row_bytes
    affordable = (capacity.size - footprint.fixed_bytes) // 2 // footprint.row_bytes
    return max(_MIN_STATE_ROWS, min(max(wanted, _USUAL_STATE_ROWS), affordable, _MAX_STATE_ROWS))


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
    free_bytes = capacity.size - footprint.resident_bytes(0)
    max_tokens = footprint.tokens_within(free_bytes)
    min_tokens = min(_MIN_KV_TOKENS, facts.context_length)
    if max_tokens < min_tokens:
        raise never_fits(footprint.resident_bytes(min_tokens), capacity)
    if spec.kv_cache:
        wanted = footprint.tokens_within(spec.kv_cache)
    else:
        stated, usual = spec.context_lengths, footprint.tokens_within(capacity.size // 3)
        longest = min(facts.context_length, max(each or usual for each in stated))
        wanted = max(longest, _DEFAULT_KV_TOKENS)
    set_aside = parked_neighbours * PARKED_BYTES + _REMEASURING_BYTES if parked_neighbours else 0
    beside_parked = footprint.tokens_within(free_bytes - set_aside)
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
