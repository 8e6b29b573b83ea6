"""What the scheduler asks the runtime to do."""

from dataclasses import dataclass
from enum import Enum, auto


class Refusal(Enum):
    QUEUE_FULL = auto()
    NEVER_FITS = auto()
    FAILED = auto()


@dataclass(frozen=True)
class Grant:
    ticket: int
    slot: int


@dataclass(frozen=True)
class Refuse:
    ticket: int
    slot: int
    refusal: Refusal


@dataclass(frozen=True)
class Start:
    """Answer with `loaded` or `exited`."""

    slot: int
    prewarming: bool
    expectation: str = ""
    """Why it is loaded ahead of a request, if it is."""


@dataclass(frozen=True)
class Wake:
    """Bring back a parked model. It takes requests at once."""

    slot: int
    expectation: str = ""


@dataclass(frozen=True)
class Prefetch:
    """Read a cold model's files into the page cache, since it may be asked for."""

    slot: int


@dataclass(frozen=True)
class LoadAheadOutcome:
    """It is now known whether bringing this model in ahead was right."""

    slot: int
    was_right: bool


@dataclass(frozen=True)
class Park:
    """The model takes no more requests. A `Spill` follows, unless it is wanted back first."""

    slot: int
    reason: str
    successor: str | None = None
    """The model that it makes way for."""


@dataclass(frozen=True)
class Spill:
    """Answer with `spilled` or `cannot_park`, unless a grant or `Wake` interrupts it."""

    slot: int
    disk_limit: int
    park: bool
    """False when the model stays resident and is only made quick to park."""
    is_memory_needed: bool = False


@dataclass(frozen=True)
class Stop:
    """Answer with `exited`."""

    slot: int
    reason: str
    successor: str | None = None


@dataclass(frozen=True)
class Suspend:
    """Freeze or thaw a load that nobody is waiting for."""

    slot: int
    frozen: bool


@dataclass(frozen=True)
class Dismissed:
    """A `dismiss` has been carried out."""

    slot: int


@dataclass(frozen=True)
class Forget:
    """A retired slot has ended and is gone."""

    slot: int


Command = (
    Grant
    | Refuse
    | Start
    | Wake
    | Park
    | Spill
    | Stop
    | Suspend
    | Dismissed
    | Forget
    | Prefetch
    | LoadAheadOutcome
)
