"""What the scheduler knows about one model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from ovswap.config.spec import Coexistence

HOST = "host"
RETIRED_PERMANENTLY = -math.inf
"""As the time of a retirement: the model will not come back, so it is not worth parking."""

_WAKE_BYTES_PER_SECOND = 1 << 30


class State(StrEnum):
    COLD = "cold"
    LOADING = "loading"
    RESIDENT = "resident"
    PARKING = "parking"
    PARKED = "parked"
    STOPPING = "stopping"
    FAILED = "failed"


class EvictionMode(Enum):
    PARK = auto()
    UNLOAD = auto()


@dataclass(frozen=True, kw_only=True)
class Limits:
    budgets: Mapping[str, int]
    """Bytes, by memory pool."""
    disk_budget: int = 0
    max_resident: int | None = None
    max_wait: float = 10
    max_queue: int = 1024
    prewarm: bool = False
    load_ahead: bool = False
    commit_budget: float = math.inf
    """What all workers together may commit, whether or not it is in RAM."""


@dataclass(frozen=True, kw_only=True)
class Paging:
    """How a model parks on a GPU or NPU: its worker stays alive, and the system pages it out."""

    device: str
    """With its driver."""
    model: str
    """The same for the same files and settings."""
    committed_bytes: int
    """What the parked worker is expected to commit."""
    min_load_seconds: float
    """What a wake is compared with, until a load from the compile cache has been measured."""


@dataclass(frozen=True, kw_only=True)
class ModelProfile:
    """What a model costs, and the rules that it is scheduled by."""

    name: str
    pool: str = HOST
    on_cpu: bool = True
    resident_bytes: int
    parked_bytes: int | None = None
    """What stays in memory when parked. None if the model cannot park."""
    paging: Paging | None = None
    needs_free_device: bool = False
    """It may use a GPU or NPU, but its failures and speed there cannot be judged."""
    spill_bytes: int = 0
    mapped_bytes: int = 0
    """Weights that stay in their file. A park writes none of them, but a wake may read them."""
    needs_compiling: bool = False
    """A load would fill its compile cache, which is worth doing in idle time."""
    load_seconds: float = 1
    ttl: float | None = None
    pinned: bool = False
    may_load_unrequested: bool = True
    """Whether it may be loaded with no request for it."""
    max_running: int = 256
    coexistence: Coexistence = field(default_factory=Coexistence)
    address: str | None = None
    """Where its process listens, which a retired one has to give up first."""

    @property
    def committed_bytes(self) -> int:
        """While it is resident. Mapped weights are backed by their own file."""
        return max(0, self.resident_bytes - self.mapped_bytes)


@dataclass(eq=False)
class Process:
    """Whatever is forgotten when a model's process ends."""

    memory: int = 0
    disk: int = 0
    measured_parked_bytes: int | None = None
    is_dirty: bool = True
    """Its memory may differ from its spill file."""
    spilling: bool = False
    spilled_once: bool = False
    spill_failed: bool = False
    is_prewarm: bool = False
    """Loaded only to be parked or compiled. A request for it clears this."""
    loaded_ahead: bool = False
    """Loaded or woken for a predicted request that has not come yet."""
    frozen: bool = False
    must_serve_queue: bool = False
    """It was just loaded or woken, and cannot be evicted before it serves its queue."""
    resident_since: float = 0
    evicted_at: float = 0
    state_before_stop: State = State.COLD
    is_typical_load: bool = False
    """Its load has not been frozen, or beside another or a paged model, and so can be measured."""
    is_released: bool = False
    """It has been told to give its memory back, and has not been woken since."""
    was_woken: bool = False
    measured_committed_bytes: int | None = None
    has_answered: bool = False
    """Since its load or its last wake."""
    is_step_timed: bool = False
    """Likewise."""
    slow_steps: int = 0
    stop_reason: str | None = None
    """Why it should end as soon as it has no requests."""


@dataclass(frozen=True)
class EvictionRequest:
    unload: bool
    deadline: float
    """When running requests are cut short."""


@dataclass(eq=False)
class Slot:
    """One model's place in the scheduler: its state, its process and its queue."""

    id: int
    profile: ModelProfile
    state: State = State.COLD
    process: Process = field(default_factory=Process)
    waiting: dict[int, float] = field(default_factory=dict)
    """Arrival times by ticket, oldest first."""
    running: set[int] = field(default_factory=set)
    last_used: float = -math.inf
    requested_ttl: float | None = None
    eviction_request: EvictionRequest | None = None
    retired_at: float | None = None
    prewarm_tried: bool = False
    is_preloaded: bool = False
    """It was loaded on purpose, and has had no request since."""
    was_evicted_on_request: bool = False
    """A client had it parked or unloaded, and nobody has asked for it since."""
    has_expired: bool = False
    """Its `ttl` evicted it, and no request has come since."""
    has_loaded: bool = False
    failures: int = 0
    """Loads that have failed since the last one that worked."""
    retry_at: float = -math.inf
    paging_problem: str | None = None
    """Why parking it on its device has been given up."""
    lacks_load_time: bool = False
    """A wake seemed slow, and only a load with the device to itself can tell."""
    failed_beside_paged: bool = False
    """It is tried again with the device to itself."""
    suspects_paging_until: float = -math.inf
    """If it answers by this date, the paged models had kept the device's memory from it."""
    measured_wake_seconds: float | None = None
    step_seconds: float | None = None
    """What a probe last took in a worker that had not been woken."""

    @property
    def has_process(self) -> bool:
        return self.state not in (State.COLD, State.FAILED)

    @property
    def is_active(self) -> bool:
        return self.state in (State.LOADING, State.RESIDENT)

    @property
    def ttl(self) -> float | None:
        return (
            self.profile.ttl
            if self.requested_ttl is None or self.profile.pinned
            else self.requested_ttl
        )

    @property
    def is_idle(self) -> bool:
        return self.state is State.RESIDENT and not self.running and not self.waiting

    @property
    def can_park(self) -> bool:
        has_failed = self.process.spill_failed or self.paging_problem
        return self.profile.parked_bytes is not None and not has_failed

    @property
    def is_paged(self) -> bool:
        """It is parked on a GPU or NPU, or was until it was told to stop."""
        state = self.process.state_before_stop if self.state is State.STOPPING else self.state
        return self.profile.paging is not None and state in (State.PARKING, State.PARKED)

    @property
    def needs_free_device(self) -> bool:
        """Paged models have to be unloaded before it loads."""
        return self.profile.needs_free_device or (self._is_on_trial and not self.has_process)

    @property
    def is_loading_alone(self) -> bool:
        """Its device was freed for this load, so no guess may come in beside it."""
        return self.state is State.LOADING and (self._is_on_trial or self.profile.needs_free_device)

    @property
    def _is_on_trial(self) -> bool:
        return self.lacks_load_time or self.failed_beside_paged

    def shares_device_with(self, other: "Slot") -> bool:
        """Only among models that may be paged."""
        own, others = self.profile.paging, other.profile.paging
        return own is not None and others is not None and own.device == others.device

    @property
    def paged_bytes(self) -> int:
        """What it commits while `is_paged`."""
        expected = self.profile.paging.committed_bytes if self.profile.paging else 0
        return self.process.measured_committed_bytes or expected

    @property
    def committed_bytes(self) -> int:
        return self.paged_bytes if self.is_paged else self.profile.committed_bytes

    @property
    def waiting_since(self) -> float:
        return next(iter(self.waiting.values()), math.inf)

    @property
    def parked_bytes(self) -> int:
        if self.profile.paging:
            return 0  # It counts against the commit limit instead.
        measured_parked_bytes = self.process.measured_parked_bytes
        expected = (
            (self.profile.parked_bytes or 0)
            if measured_parked_bytes is None
            else measured_parked_bytes
        )
        return min(expected, self.profile.resident_bytes)

    @property
    def settled_bytes(self) -> int:
        """Memory once the change under way is complete."""
        if self.state is State.STOPPING:
            return 0
        return self.parked_bytes if self.state is State.PARKING else self.process.memory

    @property
    def is_prewarming(self) -> bool:
        return self.state is State.LOADING and self.process.is_prewarm

    @property
    def is_loading_unrequested(self) -> bool:
        return self.state is State.LOADING and (
            self.process.is_prewarm or self.process.loaded_ahead
        )

    @property
    def eviction_mode(self) -> EvictionMode:
        return (
            EvictionMode.PARK
            if self.can_park and not self.is_loading_unrequested
            else EvictionMode.UNLOAD
        )

    @property
    def wake_seconds(self) -> float:
        if paging := self.profile.paging:
            return max(0.1, self.measured_wake_seconds or paging.min_load_seconds / 2)
        return 0.1 + (self.profile.spill_bytes + self.profile.mapped_bytes) / _WAKE_BYTES_PER_SECOND

    @property
    def restore_seconds(self) -> float:
        """What a request would wait after its next eviction: a wake, or else a load."""
        if self.can_park and self.state is not State.PARKED:
            return self.wake_seconds
        return max(0.1, self.profile.load_seconds)

    @property
    def visible_state(self) -> State:
        """One of the five states that users see."""
        state = self.process.state_before_stop if self.state is State.STOPPING else self.state
        if state is State.PARKING:
            return State.PARKED if self.process.spilled_once else State.RESIDENT
        return state

    @property
    def is_present(self) -> bool:
        """In memory, or on its way in or out, for the sake of a request."""
        return not self.process.is_prewarm and self.visible_state in (State.LOADING, State.RESIDENT)

    @property
    def counts_as_resident(self) -> bool:
        return self.is_present and not self.profile.pinned
