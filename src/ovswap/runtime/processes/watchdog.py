"""Tell a stuck process from a slow one."""

import contextlib

import psutil

MOTIONLESS_SECONDS = 20


class Watchdog:
    """Notices a worker that has stopped reporting or stopped using the CPU.

    It counts one-second ticks instead of reading a clock, so a laptop's sleep is not a hang.
    """

    def __init__(self) -> None:
        self._silent_ticks = 0
        self._motionless_ticks = 0
        self._cpu_seconds = 0.0

    def reset(self) -> None:
        self._silent_ticks = self._motionless_ticks = 0

    @property
    def is_motionless(self) -> bool:
        return self._motionless_ticks >= MOTIONLESS_SECONDS

    def tick(self, pid: int, deadline: float, *, may_wait: bool) -> str | None:
        """What is wrong, if anything. With `may_wait`, using no CPU time is no sign of a hang."""
        self._silent_ticks += 1
        if self._silent_ticks > deadline:
            return f"made no progress for {deadline:g} s"
        if not may_wait and self._silent_ticks > 1:
            self._motionless_ticks = 0 if self._is_moving(pid) else self._motionless_ticks + 1
        if self.is_motionless:
            return f"hung: it used no CPU time for {MOTIONLESS_SECONDS} s"
        return None

    def _is_moving(self, pid: int) -> bool:
        before, self._cpu_seconds = self._cpu_seconds, cpu_seconds(pid)
        with contextlib.suppress(psutil.Error):
            is_reading = psutil.Process(pid).status() == psutil.STATUS_DISK_SLEEP
            return is_reading or self._cpu_seconds != before
        return True


def cpu_seconds(pid: int) -> float:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))
    return 0
