"""What to serve and under which limits, in no particular file's vocabulary."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ovswap.protocol import EngineName, Property, Tuning

WeightFormat = Literal["int4", "int8", "fp16"]


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """How to convert a model that is not OpenVINO IR yet."""

    weight_format: WeightFormat | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    name: str
    source: str | None = None
    """A hub id, kept in the model repository. The alternative to `path`."""
    path: Path | None = None
    conversion: Conversion = field(default_factory=Conversion)
    aliases: tuple[str, ...] = ()

    device: str | None = None
    engine: EngineName | Literal["auto"] = "auto"
    kv_cache: int | None = None
    tuning: Tuning = field(default_factory=Tuning)
    properties: Mapping[str, Property] = field(default_factory=dict)

    ttl: float | None = None
    pin: bool = False
    preload: bool = False
    concurrency_limit: int | None = None


@dataclass(frozen=True, kw_only=True)
class Policy:
    memory_budget: int | None = None
    max_resident: int | None = None
    max_wait: float = 10
    max_queue: int = 1024
    disk_budget: int = 40 << 30
    parking: bool = True
    prewarm: bool = True
    load_timeout: float = 600
    stall_timeout: float = 120
    unload_timeout: float = 10
    repository: Path | None = None
    api_keys: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True, kw_only=True)
class Config:
    models: tuple[ModelSpec, ...] = ()
    policy: Policy = field(default_factory=Policy)
    warnings: tuple[str, ...] = ()
