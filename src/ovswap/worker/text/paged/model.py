"""A language model with paged attention, whose KV blocks we own."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovswap.protocol.loading import Load
from ovswap.worker.devices import core
from ovswap.worker.mapped.rewriting import keep_head_sizes
from ovswap.worker.text.attention.check import PagedCheck, paging_refusal
from ovswap.worker.text.decoding.cache import Logits
from ovswap.worker.text.decoding.compiling import SCORED, CachedModel, own_properties, score_only
from ovswap.worker.text.paged.adapters import Adapters, add_adapter_inputs
from ovswap.worker.text.paged.interface import Span
from ovswap.worker.text.paged.tensors import DeviceBlocks, HostBlocks

_CPU_BLOCK_TOKENS, _GPU_BLOCK_TOKENS = 32, 16
_KEY_GROUP = 32
_CACHE_PREFIXES = ("key_cache.", "value_cache.")


class PagedModel:
    """Compiles a model for paged attention, and holds its KV tensors. It is the `BlockModel`."""

    def __init__(self, order: Load, *, is_draft: bool = False) -> None:
        """Every draft token is verified, so a draft model may run with the wrong attention."""
        self.check = PagedCheck(order)
        self._is_draft = is_draft
        self._raise_if_check_failed()
        on_cpu = order.device == "CPU"
        self.properties = own_properties(order)
        self._takes_adapters = order.tuning.takes_adapters
        self._tunes_for_cpu = on_cpu
        self._keeps_head_sizes = order.maps_weights and order.storage is not None
        blob = "adapted-paged-model.blob" if self._takes_adapters else "paged-model.blob"
        self.cached = CachedModel(order, self.properties, self.check, self.prepare, blob)
        self._request = self.cached.new_request()
        self.adapters = Adapters(self._request, self.cached.compiled.inputs, on_cpu=on_cpu)
        self.block_tokens = _CPU_BLOCK_TOKENS if on_cpu else _GPU_BLOCK_TOKENS
        self.block_count = -(-order.kv_tokens // self.block_tokens) + 1
        self.caches: dict[str, HostBlocks | DeviceBlocks] = {}
        self._device = order.device
        self._layouts: dict[str, tuple[ov.Type, list[int]]] = {}
        for port in sorted(self.cached.compiled.inputs, key=lambda each: each.any_name):
            if port.any_name.startswith(_CACHE_PREFIXES):
                shape = [d.get_length() for d in list(port.partial_shape)[1:]]
                self._layouts[port.any_name] = port.element_type, shape
        self.allocate()
        kinds = {kind.get_type_name() for kind, _ in self._layouts.values()}
        layouts = [f"{n} {k.get_type_name()} {shape}" for n, (k, shape) in self._layouts.items()]
        self.layout = self.check.marked(", ".join(layouts))
        self.part_sizes = [blocks.block_bytes for blocks in self.caches.values()]
        # Keys that are quantized by channel have more rows, and are rounded anew at each write.
        key_rows = self.caches["key_cache.0"].tensor.get_shape()[2]
        self._scores_alone = on_cpu and key_rows == self.block_tokens
        self._is_quantized = kinds <= {"u8", "u4"}

    def allocate(self) -> None:
        self._bind_caches(self.block_count)

    def release(self) -> None:
        """Keep only the scratch block."""
        self._bind_caches(0)
        self.probe()  # The plugin holds an inference's inputs until the next.

    def probe(self) -> None:
        self.adapters.use(None)  # So that probes can be compared.
        self.clear(self.scratch_block)
        self.run([Span([self.scratch_block], 0, [0], 1)])

    def _bind_caches(self, block_count: int) -> None:
        self.scratch_block = block_count
        """One more, which is not the cache's to use."""
        for name, (kind, shape) in self._layouts.items():
            whole, device = [block_count + 1, *shape], self._device
            blocks = (
                HostBlocks(kind, whole) if device == "CPU" else DeviceBlocks(device, kind, whole)
            )
            self._request.set_tensor(name, blocks.tensor)
            self.caches[name] = blocks

    def prepare(self, model: ov.Model) -> None:
        """The transformation is private to OpenVINO, so nothing about its result is assumed."""
        self.check.apply(model)
        self._raise_if_check_failed()
        score_only(model, [-1], lambda states, positions: ops.gather(states, positions, 0))
        names = {each.any_name for each in model.inputs}
        caches = {name for name in names if name.startswith(_CACHE_PREFIXES)}
        if unusual := (names - caches) ^ inputs_for([Span([0], 0, [0], 1)], 1).keys():
            raise RuntimeError(f"its inputs are unusual: {', '.join(sorted(unusual)[:3])}")
        if self._takes_adapters:
            add_adapter_inputs(model)
        if self._tunes_for_cpu:
            _tune_for_cpu(self.properties, model)
        for attention in attention_nodes(model) if self._keeps_head_sizes else ():
            keep_head_sizes(attention)

    def _raise_if_check_failed(self) -> None:
        if self.check.result and (problem := self.check.result.problem) and not self._is_draft:
            raise paging_refusal(problem)

    def run(self, spans: list[Span]) -> Logits:
        count = sum(span.num_logits for span in spans)
        if self._scores_alone:
            # The CPU plugin uses a third attention kernel when every span has one token. An empty
            # span avoids it, so that results do not depend on the batch.
            spans = [*itertools.chain.from_iterable(map(self._split, spans)), Span([], 0, [], 0)]
        if self._device != "CPU":
            filled = [block for span in spans for block in span.filled_blocks(self.block_tokens)]
            for blocks in self.caches.values():
                blocks.flush(filled)
        outputs = self._request.infer(inputs_for(spans, self.block_tokens), share_outputs=True)
        logits: Logits = outputs[0].reshape(max(1, count), -1)[:count]
        return logits

    def _split(self, span: Span) -> Iterator[Span]:
        """The CPU plugin has one kernel for a lone token and another for several. With each
        scored token alone, attention gives the same result in any batch, drafted or not."""
        unscored = len(span.tokens) - span.num_logits
        # The kernel for several pads their last block with zeros, and unless it has to
        # dequantize the block first, it does so in place, over the tokens that follow.
        if unscored > 1 and not self._is_quantized:
            yield span
            return
        if unscored:
            yield span._replace(tokens=span.tokens[:unscored], num_logits=0)
        for at in range(unscored, len(span.tokens)):
            yield Span(span.blocks, span.start + at, [span.tokens[at]], 1, span.first_position)

    def clear(self, block: int) -> None:
        for blocks in self.caches.values():
            blocks.clear(block)

    def copy(self, source: int, target: int) -> None:
        for blocks in self.caches.values() if source != target else ():
            blocks.write(target, *blocks.read([source]))

    def read(self, blocks: list[int]) -> Iterator[list[memoryview]]:
        for each in self.caches.values():
            yield each.read(blocks)

    def write(self, block: int, parts: list[bytes]) -> None:
        for blocks, part in zip(self.caches.values(), parts, strict=True):
            blocks.write(block, part)

    def erase(self, block: int) -> None:
        for blocks in self.caches.values():
            blocks.write(block, bytes(blocks.block_bytes))
            blocks.flush()


def inputs_for(spans: list[Span], block_tokens: int) -> dict[str, Any]:
    tokens, positions, scored, blocks = list[int](), list[int](), list[int](), list[int]()
    token_starts, block_starts = [0], [0]
    for span in spans:
        end = span.start + len(span.tokens)
        tokens += span.tokens
        positions += range(span.first_position + span.start, span.first_position + end)
        scored += range(len(tokens) - span.num_logits, len(tokens))
        blocks += span.blocks[: -(-end // block_tokens)]
        token_starts.append(len(tokens))
        block_starts.append(len(blocks))
    return {
        "input_ids": np.array(tokens, np.int64),
        "position_ids": np.array(positions, np.int64),
        "past_lens": np.array([span.start for span in spans], np.int32),
        "subsequence_begins": np.array(token_starts, np.int32),
        "block_indices": np.array(blocks, np.int32),
        "block_indices_begins": np.array(block_starts, np.int32),
        "max_context_len": np.array(max(s.start + len(s.tokens) for s in spans), np.int32),
        SCORED: np.array(scored or [0], np.int64),
    }


def attention_nodes(model: ov.Model) -> list[ov.Node]:
    return [each for each in model.get_ordered_ops() if "PagedAttention" in each.get_type_name()]


def _tune_for_cpu(properties: dict[str, Any], model: ov.Model) -> None:
    """docs/engines.md says what each of these defaults gains and costs."""
    properties.setdefault("DYNAMIC_QUANTIZATION_GROUP_SIZE", 128)
    usual_precision = core().get_property("CPU", "INFERENCE_PRECISION_HINT")
    # The plugin refuses a bf16 KV cache beside f32 arithmetic.
    asks_for_bf16 = any(str(each).lower() == "bf16" for each in properties.values())
    if usual_precision == ov.Type.bf16 and not asks_for_bf16 and _has_integer_weights(model):
        properties.setdefault("INFERENCE_PRECISION_HINT", "f32")
    head_sizes = {int(node.get_rt_info()["k_head_size"].value) for node in attention_nodes(model)}
    is_u8 = str(properties.get("KV_CACHE_PRECISION", "u8")).lower() == "u8"
    is_configured = any(name.startswith(("KEY_CACHE_", "KV_CACHE_GROUP")) for name in properties)
    if is_u8 and not is_configured and all(size % _KEY_GROUP == 0 for size in head_sizes):
        properties |= {"KEY_CACHE_QUANT_MODE": "BY_TOKEN", "KEY_CACHE_GROUP_SIZE": _KEY_GROUP}


def _has_integer_weights(model: ov.Model) -> bool:
    constants = [each for each in model.get_ops() if isinstance(each, ov.op.Constant)]
    sizes = [(each.get_byte_size(), each.get_element_type().is_integral()) for each in constants]
    return sum(size if is_integer else -size for size, is_integer in sizes) > 0
