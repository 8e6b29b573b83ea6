"""Time what a wake costs the first request, which starts before the model is all back."""

import os
import time

from ovswap.protocol.parking import Awake
from ovswap.worker.mapped.weights_file import mapped_weights
from ovswap.worker.parking import Parking


class WakeTimer:
    def __init__(self, parking: Parking, *, everything: bool) -> None:
        self._parking = parking
        self._began, self._kernel_seconds = time.monotonic(), os.times().system
        parking.wake(mapped_weights(), everything=everything)
        self._issued_at = time.monotonic()

    def report(self) -> Awake:
        """The longer of reading from disk, and the kernel's time to map cached pages again."""
        now = time.monotonic()
        read_seconds = max(self._issued_at, self._parking.prefetch_ended_at() or now) - self._began
        map_seconds = os.times().system - self._kernel_seconds
        return Awake(seconds=min(max(read_seconds, map_seconds), now - self._began))
