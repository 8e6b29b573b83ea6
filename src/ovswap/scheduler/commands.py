"""What the scheduler asks the runtime to do."""

from enum import Enum, auto

from msgspec import Struct


class Refusal(Enum):
    QUEUE_FULL = auto()
    NEVER_FITS = auto()
    FAILED = auto()


class Grant(Struct, frozen=True):
    ticket: int
    slot: int


class Refuse(Struct, frozen=True):
    ticket: int
    slot: int
    refusal: Refusal


class Start(Struct, frozen=True):
    """Answer with `loaded` or `exited`."""

    slot: int
    prewarming: bool
    ahead_reason: str = ""
    """Why it is loaded ahead of a request, if it is."""
    is_beside_paged: bool = False
    """Models are parked on its device, and may be holding the memory that it needs."""


class Wake(Struct, frozen=True):
    """Bring back a parked model. It takes requests at once. On a device, answer with `woke`."""

    slot: int
    ahead_reason: str = ""


class Prefetch(Struct, frozen=True):
    """Read a cold model's files into the page cache, since it may be asked for."""

    slot: int


class LoadAheadOutcome(Struct, frozen=True):
    """A model that was loaded ahead has been asked for, or has been evicted unused."""

    slot: int
    was_right: bool


class PagingVerdict(Struct, frozen=True):
    """Parking this model on its device has been given up, or with no problem is tried again."""

    slot: int
    problem: str | None


class Park(Struct, frozen=True):
    """The model takes no more requests. A `Spill` follows, unless it is wanted back first."""

    slot: int
    reason: str
    successor: str | None = None
    """The model that it makes way for."""


class Spill(Struct, frozen=True):
    """Answer with `spilled` or `cannot_park`, unless a grant or `Wake` interrupts it."""

    slot: int
    disk_limit: int
    park: bool
    """False when the model stays resident and is only made quick to park."""
    is_memory_needed: bool = False
    step_target: float | None = None
    """If set, time a step too, and try again while it takes more seconds than this."""


class Stop(Struct, frozen=True):
    """Answer with `exited`."""

    slot: int
    reason: str
    successor: str | None = None


class Suspend(Struct, frozen=True):
    """Freeze or thaw a load that nobody is waiting for."""

    slot: int
    frozen: bool


class EvictionDone(Struct, frozen=True):
    """The park or unload that `request_eviction` asked for is complete."""

    slot: int


class Forget(Struct, frozen=True):
    """A retired slot has ended and is gone."""

    slot: int


ProcessCommand = Wake | Park | Spill | Stop | Suspend
Notice = EvictionDone | Forget | LoadAheadOutcome | PagingVerdict
Command = Grant | Refuse | Start | Prefetch | ProcessCommand | Notice
