"""Messages that move a model out of memory and back."""

from ovswap.protocol.base import Message


class Spill(Message, frozen=True, kw_only=True):
    """Write changed memory to the spill file. Any later order but `Cancel` interrupts it."""

    serial: int = -1
    disk_limit: int
    park: bool
    """The model is leaving memory, not merely getting ready to."""
    is_memory_needed: bool = False
    """Another model is waiting for it, or the machine is short of memory."""
    step_target: float | None = None
    """On a device: time a step too, and try again while it takes more seconds than this."""


class Wake(Message, frozen=True, kw_only=True):
    """Read a parked model back."""

    restore_latest_conversation: bool = False
    """A request is expected but has not come, so there is time for its conversations too."""


class Awake(Message, frozen=True, kw_only=True):
    """Comes before the first output after a `Wake`."""

    seconds: float


class Spilled(Message, frozen=True, kw_only=True):
    serial: int
    private_bytes: int
    disk_bytes: int
    committed_bytes: int | None = None
    step_seconds: float | None = None


class SpillFailed(Message, frozen=True, kw_only=True):
    cause: str
