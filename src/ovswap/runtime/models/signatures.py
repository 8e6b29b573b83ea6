"""Learn a tensor model's inputs and outputs without loading it."""

import asyncio

import cachetools
import msgspec

from ovswap.errors import ModelUnavailable
from ovswap.protocol.tensors import Signature
from ovswap.runtime.models.model import Model
from ovswap.runtime.processes.probes import ProbeFailed, run_probe


class Signatures:
    """Asks a short-lived process once for each model, one model at a time."""

    def __init__(self) -> None:
        self._cache = cachetools.LRUCache[str, Signature](1024)
        self._lock = asyncio.Lock()

    async def of(self, model: Model, seconds: float) -> Signature:
        if (fingerprint := model.require_plan().fingerprint) not in self._cache:
            async with self._lock:
                if fingerprint not in self._cache:
                    self._cache[fingerprint] = await _describe(model, seconds)
        return self._cache[fingerprint]


async def _describe(model: Model, seconds: float) -> Signature:
    order = msgspec.json.encode(model.require_plan().load)
    try:
        answer = await run_probe("ovswap.worker.tensors.describe", seconds, order)
    except ProbeFailed as failure:
        raise ModelUnavailable(f"{model.name} cannot be read: {failure}") from None
    return msgspec.json.decode(answer, type=Signature)
