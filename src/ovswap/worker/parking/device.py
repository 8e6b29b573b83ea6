"""Park a worker whose model is on a GPU or NPU.

Only the driver can move that memory. The worker stays alive, holds as little as it can, and leaves
the rest to the system's paging. Whether that pays is not known in advance, so it times itself.
"""

import os
import time
from typing import Any

from ovswap.protocol.parking import Awake, Spill, Spilled
from ovswap.system import host
from ovswap.worker.engines.base import Engine
from ovswap.worker.parking import Parking, ParkingError

_MAX_TIMED_STEPS = 4
_MAX_TIMING_SECONDS = 0.5
"""Another model may be waiting for the memory."""


class DeviceParking:
    def __init__(self, engine: Engine[Any], own_memory: Parking | None) -> None:
        """`own_memory` trims and prefetches the process. It never spills here, since a driver's
        threads may work at any time."""
        self._engine = engine
        self._own_memory = own_memory
        self._is_parked = False

    def spill(self, order: Spill) -> Spilled:
        """Call once the engine has stored its conversations. Raises ParkingError."""
        engine, step_seconds = self._engine, None
        if order.park and not self._is_parked:
            engine.release_kv_cache()
            self._is_parked = True
            if not engine.can_probe:
                raise ParkingError("it takes no made-up input, so its wakes could not be timed")
        if order.step_target is not None and engine.can_probe:
            step_seconds = self._time_step(order.step_target)
        if order.park and self._own_memory:
            self._own_memory.park([], is_memory_needed=order.is_memory_needed)
        return Spilled(
            serial=order.serial,
            private_bytes=host.private_bytes(os.getpid()),
            disk_bytes=0,
            committed_bytes=host.committed_bytes(os.getpid()),
            step_seconds=step_seconds,
        )

    def wake(self, *, restore_latest_conversation: bool) -> Awake | None:
        """None if it was wanted back before it had been parked."""
        if not self._is_parked:
            return None
        began, self._is_parked = time.perf_counter(), False
        if self._own_memory:
            self._own_memory.wake([])
        self._engine.allocate_kv_cache()
        self._engine.probe()  # A driver brings memory back only when work is submitted.
        seconds = time.perf_counter() - began
        if restore_latest_conversation:
            self._engine.restore_latest()
        return Awake(seconds=seconds)

    def _time_step(self, target: float) -> float:
        """The quickest of a few, since noise and an idle GPU's low clock only add time."""
        timings: list[float] = []
        while len(timings) < _MAX_TIMED_STEPS and sum(timings) < _MAX_TIMING_SECONDS:
            began = time.perf_counter()
            self._engine.probe()
            timings.append(time.perf_counter() - began)
            if timings[-1] <= target:
                break
        return min(timings)
