"""Decide, from what was measured on this machine, whether parking on a GPU or NPU pays."""

from dataclasses import dataclass

from ovswap.scheduler.slot import Paging, Slot

MAX_SLOWDOWN = 1.3
"""Of a step after a wake, against one after a load. Smaller differences are often noise."""
_SLOW_STEPS_TO_CONFIRM = 2


@dataclass
class WakeRecord:
    """What is known of one device and driver, or of one model on it. Field names are stored."""

    noted_at: float = 0
    """The wall clock's time of the last finding against parking."""
    load_seconds: float | None = None
    """The latest load from the compile cache."""
    slow_wake_seconds: float | None = None
    slow_step_seconds: float | None = None
    fault: str | None = None


class WakeJudge:
    """Compares each wake with a load of the same model, and remembers where it lost.

    A machine may be slow for a while, on its battery or with a cold disk. So a slow wake or step
    is forgiven when a later load turns out to be as slow.
    """

    def __init__(self) -> None:
        self.records: dict[str, WakeRecord] = {}

    def problem_of(self, paging: Paging) -> str | None:
        """Why the model should be unloaded rather than parked, if it should."""
        device, own = self._of_device(paging), self._of_model(paging)
        if fault := device.fault or own.fault:
            return fault
        if own.slow_step_seconds:
            return "it ran more slowly after a wake than after a load"
        if own.slow_wake_seconds and own.load_seconds:
            return f"a wake took {own.slow_wake_seconds:.1f} s, and a load {own.load_seconds:.1f} s"
        if own.slow_wake_seconds:
            return f"a wake took {own.slow_wake_seconds:.1f} s, and a load may be quicker"
        return None

    def note_load(self, paging: Paging, seconds: float) -> None:
        record = self._of_model(paging)
        record.load_seconds = seconds
        if record.slow_wake_seconds and record.slow_wake_seconds <= seconds:
            record.slow_wake_seconds = None

    def note_wake(self, paging: Paging, seconds: float, date: float) -> None:
        record = self._of_model(paging)
        if seconds > (record.load_seconds or paging.min_load_seconds):
            record.slow_wake_seconds, record.noted_at = seconds, date

    def note_step(self, slot: Slot, paging: Paging, seconds: float, date: float) -> None:
        record, process = self._of_model(paging), slot.process
        if not process.was_woken or process.step_seconds is None:
            process.step_seconds, process.is_step_timed = seconds, True
            is_as_slow = (record.slow_step_seconds or 0) <= seconds * MAX_SLOWDOWN
            if is_as_slow and not process.was_woken:
                record.slow_step_seconds = None
        elif seconds <= process.step_seconds * MAX_SLOWDOWN:
            process.slow_steps, process.is_step_timed = 0, True
        else:
            process.slow_steps += 1
            if process.slow_steps >= _SLOW_STEPS_TO_CONFIRM:
                record.slow_step_seconds, record.noted_at = seconds, date
                process.stop_reason = "a new worker will be faster"

    def note_failure_after_wake(self, paging: Paging, date: float) -> None:
        record = self._of_model(paging)
        record.fault, record.noted_at = "its device failed after a wake", date

    def note_failure_beside_parked(self, paging: Paging, date: float) -> None:
        """Most likely the driver does not page, so no model on this device may park."""
        record = self._of_device(paging)
        record.fault = "a model could not get the device's memory while another was parked"
        record.noted_at = date

    def _of_device(self, paging: Paging) -> WakeRecord:
        return self.records.setdefault(paging.device, WakeRecord())

    def _of_model(self, paging: Paging) -> WakeRecord:
        return self.records.setdefault(f"{paging.device}: {paging.model}", WakeRecord())
