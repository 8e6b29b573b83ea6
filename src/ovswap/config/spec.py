"""What to serve and under which limits, in no particular file's vocabulary."""

import contextlib
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ovswap.protocol.base import Property, Task
from ovswap.protocol.engines import EngineName
from ovswap.protocol.loading import Pooling, TextEngineOptions
from ovswap.protocol.tensors import TensorOptions

WeightFormat = Literal["int4", "int4-cw", "int8", "fp16", "fp32"]


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """How to convert a model that is not OpenVINO IR yet."""

    weight_format: WeightFormat | None = None
    trust_remote_code: bool = False
    vocoder: str = "microsoft/speecht5_hifigan"
    revision: str | None = None
    """A branch, tag or commit of the hub's."""
    into: Path | None = None
    """A repository to keep it in, other than the policy's."""
    is_cached: bool = False
    """Its conversion is made at its first use, counts in the disk's budget, and may be deleted."""


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    """What a task's model is loaded with. None means what the model's files say."""

    pooling: Pooling | None = None
    default_pooling: Pooling | None = None
    """For files that state none. OVMS's graphs and command lines have one."""
    max_length: int | None = None
    image_size: tuple[int, int] | None = None
    guidance: float | None = None
    word_timestamps: bool = False


@dataclass(frozen=True, kw_only=True)
class RequestOptions:
    """What the front applies to a task's requests. None means what the model's files say."""

    max_tokens: int | None = None
    max_beams: int = 20
    tool_parser: str | None = None
    reasoning_parser: str | None = None

    normalize: bool = True
    truncate: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    """By name. They are added to an embedder's own, and replace those of the same name."""
    max_chunks: int = 10_000

    max_image_size: tuple[int, int] = (4096, 4096)
    max_images: int = 10
    steps: int | None = None
    max_steps: int = 100

    voices: Mapping[str, Path] = field(default_factory=dict)
    speed_range: tuple[float, float] = (0.25, 4)


@dataclass(frozen=True)
class VersionPolicy:
    """Which of a folder's numbered versions are served."""

    latest: int | None = 1
    """None for all."""
    specific: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Upstream:
    """Another server that answers for the model."""

    url: str
    api_key: str | None = field(default=None, repr=False)
    model_name: str | None = None
    """What that server calls the model."""
    connect_timeout: float | None = 30
    reply_timeout: float | None = None

    @property
    def shown_url(self) -> str:
        """Without a password."""
        return re.sub(r"//[^/]*@", "//", self.url)


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How to run an upstream server on this machine."""

    arguments: tuple[str, ...] = field(repr=False)
    shown: str
    """The command without its secrets."""
    stop_arguments: tuple[str, ...] = field(default=(), repr=False)
    """`PROCESS_ID` in one of them stands for the running command's."""
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    ready_url: str | None = None
    ready_timeout: float = 120
    memory: int | None = None


PROCESS_ID = "${PID}"


@dataclass(frozen=True, kw_only=True)
class Rewrite:
    """Changes to each JSON request. A dot in a key means nesting, and a last `?` a default."""

    remove: tuple[str, ...] = ()
    overwrite: Mapping[str, Any] = field(default_factory=dict)
    overwrite_by_name: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Coexistence:
    """Which models are evicted when the model is asked for, however much memory there is."""

    conflicts_with: frozenset[str] = frozenset()
    allowed_sets: tuple[frozenset[str], ...] = ()
    """Sets of conflicting models that may stay together. The cheapest one to keep applies."""
    eviction_cost: int = 1
    protected: bool = False
    """Never evicted to free memory, though a conflict or its idle timer can still end it."""


@dataclass(frozen=True, kw_only=True)
class Listing:
    title: str = ""
    description: str = ""
    hidden: bool = False
    metadata: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Where a model's files are, as a hub id (`source`) or a `path`, and what to take them for."""

    name: str = field(compare=False)
    """For messages, and for a worker the first of the names that it serves."""
    source: str | None = None
    path: Path | None = None
    conversion: Conversion = field(default_factory=Conversion)
    task: Task | None = None
    device: str | None = None
    versions: VersionPolicy = field(default_factory=VersionPolicy)
    handler: Path | None = None
    is_classic: bool = False
    """Listed for OVMS without a graph, so its clients send tensors to its version folders."""
    is_adapter: bool = False
    is_draft: bool = False

    def task_in(self, *, versioned: bool) -> Task | None:
        return self.task or ("tensors" if self.is_classic and versioned else None)


@dataclass(frozen=True, kw_only=True)
class WorkerSpec(ModelSpec):
    """All that decides a process: a worker on a model's files, or another server (`upstream`).
    Names with equal specs can share one."""

    upstream: Upstream | None = None
    launch: Launch | None = None

    options: WorkerOptions = field(default_factory=WorkerOptions)
    tensors: TensorOptions = field(default_factory=TensorOptions)
    engine: EngineName | Literal["auto"] = "auto"
    kv_cache: int | None = None
    context_lengths: frozenset[int | None] = frozenset([None])
    """The `context_length` of each name that it serves."""
    mapped_weights: bool = True
    tuning: TextEngineOptions = field(default_factory=TextEngineOptions)
    draft_source: str | None = None
    """The hub id of its draft model, if `tuning` does not give that as a folder."""
    properties: Mapping[str, Property] = field(default_factory=dict)

    ttl: float | None = None
    pin: bool = False
    unload_timeout: float | None = None
    coexistence: Coexistence = field(default_factory=Coexistence)

    @property
    def draft(self) -> ModelSpec | None:
        path = Path(self.tuning.draft_path) if self.tuning.draft_path else None
        name = f"the draft model of {self.name}"
        is_set = self.draft_source or path
        spec = ModelSpec(name=name, source=self.draft_source, path=path, task="text", is_draft=True)
        return spec if is_set else None


@dataclass(frozen=True)
class Origin:
    """The small file, if any, in which a library says what a name stands for."""

    file: Path | None = None
    content: bytes | None = field(default=None, repr=False)
    """None if it could not be read."""

    @classmethod
    def read(cls, file: Path) -> "Origin":
        with contextlib.suppress(OSError), file.open("rb") as content:
            return cls(file, content.read(1 << 20))
        return cls(file)

    def has_changed(self) -> bool:
        return self.file is not None and self.read(self.file) != self


@dataclass(frozen=True, kw_only=True)
class ServedName:
    """A name that clients can ask for, with all that the front applies to its requests."""

    name: str
    worker: WorkerSpec
    problem: str | None = None
    """Why it cannot be served. The other names are not affected."""
    is_from_store: bool = False
    """It is served because it was pulled, and no config lists it."""
    origin: Origin | None = None
    """Set if it was found in a library."""

    adapter: ModelSpec | None = None
    options: RequestOptions = field(default_factory=RequestOptions)
    chat_template: str | None = field(default=None, repr=False)
    """The text of a template that replaces the model's own."""
    has_unread_template: bool = False
    """Its library has a template for it that cannot be run, so the model needs one of its own."""
    context_length: int | None = None
    system_prompt: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Request fields, for requests that leave them out."""
    concurrency_limit: int | None = None
    preload: Literal["never", "if it fits", "always"] = "never"

    aliases: tuple[str, ...] = ()
    listing: Listing = field(default_factory=Listing)
    rewrite: Rewrite = field(default_factory=Rewrite)
    announce_loading: bool = False

    @classmethod
    def of(cls, worker: WorkerSpec, *, problem: str | None = None) -> "ServedName":
        """The worker's own name, with no settings of its own."""
        return cls(name=worker.name, worker=worker, problem=problem)

    @classmethod
    def unusable(cls, name: str, problem: str, path: Path | None = None) -> "ServedName":
        return cls.of(WorkerSpec(name=name, path=path), problem=problem)

    @property
    def base(self) -> str | None:
        """The name whose worker it uses, if that is not its own."""
        return None if self.worker.name == self.name else self.worker.name

    @property
    def parts(self) -> list[ModelSpec]:
        """Its model, draft model and adapter."""
        return [self.worker, *filter(None, (self.worker.draft, self.adapter))]

    def with_worker(self, **changes: Any) -> "ServedName":
        return replace(self, worker=replace(self.worker, **changes))

    def renamed(self, name: str) -> "ServedName":
        return replace(self, name=name).with_worker(name=name)


@dataclass(frozen=True, kw_only=True)
class Policy:
    memory_budget: int | None = None
    max_resident: int | None = None
    max_wait: float = 10
    max_queue: int = 1024
    max_body_size: int = 256 << 20
    disk_budget: int = 40 << 30
    parking: bool = True
    park_devices: bool = sys.platform == "win32"
    """Only Windows's drivers are known to page an idle worker's memory out."""
    prewarm: bool = True
    load_ahead: bool = True
    load_timeout: float = 600
    stall_timeout: float = 120
    unload_timeout: float = 10
    conversation_ttl: float = 7 * 86400
    repository: Path | None = None

    api_keys: tuple[str, ...] = field(default=(), repr=False)
    admin_keys: tuple[str, ...] = field(default=(), repr=False)
    """Keys that may also record and read every client's prompts."""
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    record_prompts: bool = False
    media_domains: tuple[str, ...] = ()
    media_folders: tuple[Path, ...] = ()
    list_aliases: bool = False
    log_level: str = "info"
    log_model_output: bool = False


@dataclass(frozen=True, kw_only=True)
class Config:
    models: tuple[ServedName, ...] = ()
    libraries: tuple[WorkerSpec, ...] = ()
    """Folders of many models, each with the settings for all of them."""
    policy: Policy = field(default_factory=Policy)
    warnings: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    """What it was read from, including files that it looked for in vain."""
    serves_store: bool = False
    """It lists no models, and so stands for all that have been pulled."""
    device: str | None = None
    """For the models that it does not list."""

    @property
    def stored_parts(self) -> list[ModelSpec]:
        """Each model, draft model and adapter that can be served, once."""
        usable = (served for served in self.models if not served.problem)
        return list({part.name: part for served in usable for part in served.parts}.values())
