"""Decide, from what was measured on this machine, whether parking on a GPU or NPU pays."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from ovswap.scheduler.commands import PagingVerdict
from ovswap.scheduler.slot import Paging, Slot

MAX_SLOWDOWN = 1.3
"""Of a step after a wake, against one after a load. Smaller differences are often noise."""
_JITTER_SECONDS = 0.002
_SLOW_STEPS_TO_CONFIRM = 2
_SHORTAGES_TO_CONFIRM = 3
_RETRY_SECONDS = 900
"""An answer that comes later says little about why a load had failed."""


@dataclass
class WakeRecord:
    """What is known of one device and driver, or of one model on it. Field names are stored."""

    noted_at: float = 0
    """The wall clock's time of the last finding against parking."""
    load_seconds: float | None = None
    """The latest load from the compile cache, with nothing parked on the device."""
    slow_wake_seconds: float | None = None
    slow_step_seconds: float | None = None
    fault: str | None = None

    @property
    def problem(self) -> str | None:
        """Why models should be unloaded rather than parked, if they should."""
        if self.fault:
            return self.fault
        if self.slow_step_seconds:
            return "it ran more slowly after a wake than after a load"
        if not self.slow_wake_seconds:
            return None
        load = f"{self.load_seconds:.1f} s" if self.load_seconds else "may be quicker"
        return f"a wake took {self.slow_wake_seconds:.1f} s, and a load {load}"


def slowest_usual_step(slot: Slot) -> float:
    if slot.step_seconds is None:
        return math.inf
    return slot.step_seconds * MAX_SLOWDOWN + _JITTER_SECONDS


class WakeJudge:
    """Compares each wake with a load of the same model, and sets the slots' `paging_problem`.

    A machine may be slow for a while, on its battery or with a cold disk. So a slow wake or step
    is forgiven when a later load turns out to be as slow. Slots that cannot be paged are ignored.
    """

    def __init__(self, slots: Collection[Slot]) -> None:
        self.records: dict[str, WakeRecord] = {}
        self._slots = slots
        self._verdicts: list[PagingVerdict] = []
        self._shortages = Counter[str]()
        """By device, since its last wake."""

    def take_verdicts(self) -> list[PagingVerdict]:
        verdicts, self._verdicts = self._verdicts, []
        return verdicts

    def review(self, slot: Slot) -> None:
        """Bring the slot in line with the records."""
        problem, slot.lacks_load_time = None, False
        if paging := slot.profile.paging:
            own = self._of_model(paging)
            problem = self._of_device(paging.device).problem or own.problem
            slot.lacks_load_time = bool(own.slow_wake_seconds) and not own.load_seconds
            if bool(problem) != bool(slot.paging_problem):
                self._verdicts.append(PagingVerdict(slot.id, problem))
        slot.paging_problem = problem

    def note_load(self, slot: Slot, seconds: float) -> None:
        if slot.profile.paging and slot.process.is_typical_load:
            record = self._of_model(slot.profile.paging)
            record.load_seconds = seconds
            if (record.slow_wake_seconds or 0) <= seconds:
                record.slow_wake_seconds = None
            self.review(slot)

    def note_wake(self, slot: Slot, seconds: float, date: float) -> None:
        if paging := slot.profile.paging:
            slot.measured_wake_seconds = seconds
            self._shortages.pop(paging.device, None)
            record = self._of_model(paging)
            if seconds > (record.load_seconds or paging.min_load_seconds):
                record.slow_wake_seconds, record.noted_at = seconds, date
            self.review(slot)

    def note_step(self, slot: Slot, seconds: float, date: float) -> None:
        if slot.profile.paging is None:
            return
        record, process = self._of_model(slot.profile.paging), slot.process
        if not process.was_woken:
            slot.step_seconds, process.is_step_timed = seconds, True
            if (record.slow_step_seconds or 0) <= slowest_usual_step(slot):
                record.slow_step_seconds = None
        elif seconds <= slowest_usual_step(slot):
            process.slow_steps, process.is_step_timed = 0, True
        else:
            process.slow_steps += 1
            if process.slow_steps >= _SLOW_STEPS_TO_CONFIRM:
                record.slow_step_seconds, record.noted_at = seconds, date
                process.stop_reason = "a new worker will be faster"
        self.review(slot)

    def note_failure(self, slot: Slot, date: float, *, has_crashed: bool) -> None:
        """Only a crash before the first answer since a load or a wake is held against parking."""
        process = slot.process
        is_crowded = any(each.is_paged and each.shares_device_with(slot) for each in self._slots)
        is_early = has_crashed and not process.has_answered
        slot.failed_beside_paged = has_crashed and is_crowded and not slot.failed_beside_paged
        is_suspicious = slot.failed_beside_paged and is_early and not process.was_woken
        slot.suspects_paging_until = date + _RETRY_SECONDS if is_suspicious else -math.inf
        if slot.profile.paging and is_early and process.was_woken:
            record = self._of_model(slot.profile.paging)
            record.fault, record.noted_at = "its device failed after a wake", date
            self.review(slot)

    def note_answer(self, slot: Slot, date: float) -> None:
        if slot.profile.paging and date < slot.suspects_paging_until:
            fault = "a model could not get the device's memory while another was parked"
            self._give_up_device(slot.profile.paging.device, fault, date)
        slot.process.has_answered = True
        slot.failed_beside_paged, slot.suspects_paging_until = False, -math.inf

    def note_shortage(self, unloaded: list[Slot], date: float) -> None:
        """Other programs can cause one. But with no wake between several, parking gains nothing."""
        for device in {slot.profile.paging.device for slot in unloaded if slot.profile.paging}:
            self._shortages[device] += 1
            if self._shortages[device] >= _SHORTAGES_TO_CONFIRM:
                fault = "the machine kept running short of memory while models were parked"
                self._give_up_device(device, fault, date)

    def _give_up_device(self, device: str, fault: str, date: float) -> None:
        self.records[device] = WakeRecord(noted_at=date, fault=fault)
        for slot in self._slots:
            self.review(slot)

    def _of_device(self, device: str) -> WakeRecord:
        return self.records.get(device, WakeRecord())

    def _of_model(self, paging: Paging) -> WakeRecord:
        return self.records.setdefault(f"{paging.device}: {paging.model}", WakeRecord())
