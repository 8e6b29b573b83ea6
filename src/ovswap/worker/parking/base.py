import threading
from typing import Protocol

from ovswap.worker.parking.spans import Span

REMAPPING = threading.RLock()
"""Held while a file is mapped over memory that is in use, and while weights may be unmapped."""


class ParkingError(Exception):
    """Parking cannot be trusted now. Memory is as it was."""


class Parking(Protocol):
    def spill_slice(self, disk_limit: int) -> bool:
        """Write out some changed memory; true once none is left. No other thread may be at work."""

    def park(self, mapped_weights: list[Span], *, is_memory_needed: bool) -> None:
        """Park: after a complete spill, release whatever else the system can take back."""

    def wake(self, mapped_weights: list[Span], *, everything: bool = False) -> None:
        """Start prefetching the weights, or with `everything` the KV cache too."""

    def prefetch_ended_at(self) -> float | None:
        """When the last prefetch ended, on the monotonic clock. None while it runs."""

    def disk_bytes(self) -> int: ...
