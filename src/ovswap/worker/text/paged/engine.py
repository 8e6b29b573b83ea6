"""The default text engine: the decode loop over a `PagedCache`, with speculation and adapters."""

import time

import msgspec

from ovswap.protocol.loading import Load, TextEngineOptions
from ovswap.worker.text.attention.check import PagedCheck
from ovswap.worker.text.decoding.draft import DraftModel
from ovswap.worker.text.decoding.engine import DecodingEngine
from ovswap.worker.text.decoding.long_rope import read_long_rope
from ovswap.worker.text.decoding.loop import DecodeLoop
from ovswap.worker.text.decoding.sampler import Samplers
from ovswap.worker.text.decoding.self_test import CacheSelfTest
from ovswap.worker.text.decoding.speculation import Speculator
from ovswap.worker.text.paged.cache import PagedCache
from ovswap.worker.text.paged.migration import Migration
from ovswap.worker.text.paged.model import PagedModel
from ovswap.worker.text.paged.self_test import measure_errors
from ovswap.worker.text.stored.block_files import BlockFiles
from ovswap.worker.text.stored.segments import OlderConversations

_MIN_BLOCKS_FOR_SELF_TEST = 6


class PagedEngine(DecodingEngine):
    def __init__(self, order: Load) -> None:
        self._read_self_test(order, PagedCheck(order))
        self._on_cpu = order.device == "CPU"
        rope = read_long_rope(order)
        model = self._paged = PagedModel(order)
        self._read_self_test(order, model.check)  # Only now is it sure which graph runs.
        migration = Migration(model, OlderConversations(order, model.check.run().loses_window))
        cache = PagedCache(model, BlockFiles(order.storage, model.layout), migration)
        self._caches = {model: cache}
        speculator = draft = None
        if order.tuning.speculation and order.tuning.draft_path:
            small = _draft_model(order, order.tuning.draft_path)
            self._caches[small] = PagedCache(small, BlockFiles(None, small.layout))
            draft = DraftModel(self._caches[small], time.perf_counter)
        if order.tuning.speculation:
            speculator = Speculator(order.vocabulary_size, draft)
        samplers, use_adapter = Samplers(order.path), model.adapters.use
        loop = DecodeLoop(cache, order.tuning, samplers, rope, speculator, use_adapter=use_adapter)
        super().__init__(model.cached, cache, loop)

    @property
    def can_skip_warm_up(self) -> bool:
        return super().can_skip_warm_up and (self._on_cpu or self._self_test.result is not None)

    @property
    def saving_delays_parking(self) -> bool:
        return not self._on_cpu

    def warm_up(self, *, thorough: bool) -> None:
        # A CPU's blocks are plain memory, so there the self-test is not worth a wait.
        is_due = self._self_test.result is None and (thorough or not self._on_cpu)
        if is_due and self._paged.block_count >= _MIN_BLOCKS_FOR_SELF_TEST:
            self._self_test.record(measure_errors(self._paged))
            self._raise_if_failed()
        super().warm_up(thorough=thorough)

    def probe(self) -> None:
        for model in self._caches:
            model.probe()

    def release_kv_cache(self) -> None:
        for model, cache in self._caches.items():
            cache.reset()
            model.release()

    def allocate_kv_cache(self) -> None:
        for model in self._caches:
            model.allocate()

    def _read_self_test(self, order: Load, check: PagedCheck) -> None:
        self._self_test = CacheSelfTest(order.storage, check.marked("paged"))
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if problem := self._self_test.problem:
            raise RuntimeError(f"on this device, {problem}")


def _draft_model(order: Load, path: str) -> PagedModel:
    device = order.tuning.draft_device or order.device
    properties = order.properties if device == order.device else {}
    own = msgspec.structs.replace(
        order,
        path=path,
        device=device,
        properties=properties,
        storage=None,
        tuning=TextEngineOptions(),
    )
    maps_weights = order.maps_weights and device == "CPU"
    own = msgspec.structs.replace(own, maps_weights=maps_weights, short_rope_length=None)
    model = PagedModel(own, is_draft=True)
    model.probe()  # A first inference is slow.
    return model
