"""What a model's conversations, compile cache and measurements are filed under.

The key must stay the same from release to release, or users lose their conversations. So it names
its own fields instead of hashing `Load`, and a field added later is left out while it is unused.
"""

import hashlib

import msgspec

from ovswap.protocol.base import Property
from ovswap.protocol.loading import HandlerFile, Load
from ovswap.protocol.tensors import TensorOptions
from ovswap.store.files import FileIdentity

_CONSTANTS = {"type": "Load", "kv_tokens": 0, "storage": None, "unhurried": False}
"""Part of every key that users have stored."""


class TuningKey(msgspec.Struct, frozen=True, omit_defaults=True):
    prefix_caching: bool
    max_sequences: int
    max_batched_tokens: int
    split_prompts: bool
    prompt_lookup: bool
    draft_path: str | None
    draft_device: str | None
    speculation: bool = True
    takes_adapters: bool = False


class CacheKey(msgspec.Struct, frozen=True, omit_defaults=True):
    path: str
    task: str
    engine: str
    device: str
    tuning: TuningKey
    properties: dict[str, Property]
    vocabulary_size: int | None
    pooling: str
    max_length: int | None
    word_timestamps: bool
    tensors: TensorOptions | None = None
    handler: HandlerFile | None = None
    maps_weights: bool = False


def load_fingerprint(
    load: Load, kv_cache: int | None, identity: FileIdentity, fallback: str | None = None
) -> str:
    key = msgspec.convert(load, CacheKey, from_attributes=True)
    settings = msgspec.to_builtins(key) | _CONSTANTS | {"fallback": fallback}
    return fingerprint_of(settings, kv_cache, identity)


def fingerprint_of(*settings: object) -> str:
    return hashlib.sha256(msgspec.json.encode(settings, order="sorted")).hexdigest()[:32]
