"""Time what a wake costs the first request, which starts before the model is all back."""

import os
import time

from ovswap.protocol.parking import Awake
from ovswap.worker.mapped.weights_file import mapped_weights
from ovswap.worker.parking import Parking


class Waking:
    def __init__(self, parking: Parking, *, everything: bool) -> None:
        self._parking = parking
        self._began, self._kernel_seconds = time.monotonic(), os.times().system
        parking.wake(mapped_weights(), everything=everything)
        self._asked = time.monotonic()

    def report(self) -> Awake:
        """Pages that never left memory need no reading, but the kernel has to map them again."""
        now = time.monotonic()
        reading = max(self._asked, self._parking.read_back_at() or now) - self._began
        mapping = os.times().system - self._kernel_seconds
        return Awake(seconds=min(max(reading, mapping), now - self._began))
