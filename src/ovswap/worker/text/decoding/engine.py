"""The decode loop as an engine."""

from typing import Any

import msgspec

from ovswap.protocol.base import JobFailed
from ovswap.protocol.frames import Report
from ovswap.protocol.loading import Load
from ovswap.protocol.text import Generate
from ovswap.worker.engines.base import BadJob, Engine
from ovswap.worker.text.attention.check import AttentionCheck
from ovswap.worker.text.decoding.cache import Cache
from ovswap.worker.text.decoding.compiling import CachedModel
from ovswap.worker.text.decoding.long_rope import LongRope
from ovswap.worker.text.decoding.loop import DecodeLoop
from ovswap.worker.text.genai.settings import trial_generation
from ovswap.worker.text.stored.segments import OlderConversations


class DecodingEngine(Engine[Generate]):
    """The paged and the stateful engine differ only in the cache that they build."""

    def __init__(self, model: CachedModel, cache: Cache[Any], loop: DecodeLoop) -> None:
        self._model = model
        self._cache = cache
        self._loop = loop

    @property
    def busy(self) -> bool:
        return self._loop.busy

    @property
    def has_unsaved_state(self) -> bool:
        return self._cache.is_unsaved or self._model.is_unsaved

    @property
    def can_skip_warm_up(self) -> bool:
        return self._model.was_imported

    def save_some(self) -> None:
        (self._cache if self._cache.is_unsaved else self._model).save()

    def trial_job(self, *, thorough: bool) -> Generate:
        job = trial_generation(thorough=thorough, vision=False)
        return msgspec.structs.replace(job, owner="the warm-up")

    def submit(self, job: Generate) -> list[Report]:
        try:
            self._loop.submit(job)
        except BadJob as error:
            return [JobFailed(job=job.job, cause=str(error), caller_at_fault=True)]
        return []

    def cancel(self, job: int) -> None:
        self._loop.cancel(job)

    def step(self) -> list[Report]:
        return self._loop.step()


def older_conversations(order: Load, rope: LongRope, check: AttentionCheck) -> OlderConversations:
    """They were computed with the graph's own masks, so they are wrong where those are."""
    if check.judge().loses_window:
        order = msgspec.structs.replace(order, storage=None)
    return OlderConversations(order, rope)
