"""The one owner of queues, leases and idle timers. Report events, then call `decide`."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ovswap.scheduler.admission import admit
from ovswap.scheduler.auto_eviction import evict_as_due, evict_for_memory_pressure
from ovswap.scheduler.commands import Command, Forget, Refusal, Refuse
from ovswap.scheduler.idle_work import spill_victims, use_idle_time
from ovswap.scheduler.load_ahead import LoadAhead
from ovswap.scheduler.predictor import Predictor
from ovswap.scheduler.slot import EvictionRequest, Limits, ModelProfile, Process, Slot, State
from ovswap.scheduler.step import Step, is_any_working
from ovswap.scheduler.wake_judge import WakeJudge

_MAX_BACK_OFF = 30


class Scheduler:
    """Decides which models are in memory, and which requests run. It has no I/O and no clock."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.is_short_of_memory = False
        self.next_deadline = math.inf
        """When to call `decide` again if nothing else happens."""
        self.predictor = Predictor()
        self._load_ahead = LoadAhead()
        self._slots: dict[int, Slot] = {}
        self.wake_judge = WakeJudge(self._slots.values())
        self._tickets: dict[int, Slot] = {}
        self._origins: dict[int, tuple[str, str]] = {}
        """By ticket, its client and the model's name."""
        self._refusals: list[Command] = []
        self._quiet_since = -math.inf

    @property
    def slots(self) -> Mapping[int, Slot]:
        """For reading only."""
        return self._slots

    def fits_now(self, slot_id: int, now: float) -> bool:
        """Whether it could be loaded without evicting anything."""
        step = Step(self._slots.values(), self.limits, self.predictor, now)
        return slot_id in self._slots and step.planner_for(self._slots[slot_id]).fits_now()

    def configure(self, slot_id: int, profile: ModelProfile) -> None:
        """Add a model, correct what is known of it, or take back its retirement."""
        slot = self._slots.setdefault(slot_id, Slot(slot_id, profile))
        slot.profile, slot.retired_at = profile, None
        if slot.is_active:
            slot.process.memory = profile.resident_bytes
        self.wake_judge.review(slot)

    def note_spare_commit(self, size: int) -> None:
        """The system can commit this much more than it has now."""
        taken = sum(slot.committed_bytes for slot in self._slots.values() if slot.has_process)
        self.limits = replace(self.limits, commit_budget=taken + size)

    def retire(self, slot_id: int, now: float) -> None:
        """The model has left the config. Requests that it already has are still served."""
        self._slots[slot_id].retired_at = now

    def request(
        self, ticket: int, slot_id: int, now: float, client: str = "", ttl: float | None = None
    ) -> None:
        """Answered by a `Grant` or a `Refuse`. Every ticket is released in the end.

        One without a client only loads the model, and stays out of the usage history. A `ttl`
        takes the place of the model's own, until the next request."""
        slot = self._slots[slot_id]
        if self._would_overfill_queue(slot):
            self._refusals.append(Refuse(ticket, slot_id, Refusal.QUEUE_FULL))
        else:
            self._tickets[ticket] = slot
            slot.waiting[ticket], slot.was_evicted_on_request = now, False
            slot.requested_ttl = ttl
            self._note_request(ticket, slot, client, now)

    def _note_request(self, ticket: int, slot: Slot, client: str, now: float) -> None:
        slot.is_preloaded = not client
        if not client:
            self._load_ahead.pause()
            return
        self._origins[ticket] = client, slot.profile.name
        self.predictor.note_request(client, slot.profile.name, now)
        self._load_ahead.note_request(now)
        for each in self._slots.values():
            each.has_expired = False

    def release(self, ticket: int, now: float) -> None:
        """The request has ended, or its client has gone."""
        if slot := self._tickets.pop(ticket, None):
            slot.waiting.pop(ticket, None)
            if ticket in slot.running:
                slot.running.remove(ticket)
                slot.last_used = now
                if ticket in self._origins:
                    self.wake_judge.note_answer(slot, self._date(now))
            self._quiet_since = now
        if origin := self._origins.pop(ticket, None):
            self.predictor.note_release(*origin, now)
            self._load_ahead.note_release(now)

    def request_eviction(self, slot_id: int, *, unload: bool, deadline: float = math.inf) -> None:
        """Park or unload once running requests end. Answered by `EvictionDone`."""
        slot = self._slots[slot_id]
        slot.prewarm_tried = slot.was_evicted_on_request = True
        self._load_ahead.pause()
        if not (slot.eviction_request and slot.eviction_request.unload):
            slot.eviction_request = EvictionRequest(unload, deadline)

    def loaded(self, slot_id: int, now: float, seconds: float | None = None) -> None:
        """`seconds` is the worker's own time for the load, unless it had to compile."""
        slot = self._slots[slot_id]
        if slot.state is State.LOADING:
            if seconds:
                self.wake_judge.note_load(slot, seconds)
            slot.state, slot.failures, slot.last_used = State.RESIDENT, 0, now
            slot.has_loaded = True
            slot.process.must_serve_queue = bool(slot.waiting) and not slot.process.is_prewarm

    def woke(self, slot_id: int, now: float, seconds: float) -> None:
        self.wake_judge.note_wake(self._slots[slot_id], seconds, self._date(now))

    def step_timed(self, slot_id: int, now: float, seconds: float) -> None:
        """Answers a `Spill` that has a `step_target`, before `spilled` does."""
        if not is_any_working(self._slots.values()):
            self.wake_judge.note_step(self._slots[slot_id], seconds, self._date(now))

    def spilled(
        self, slot_id: int, private_bytes: int, disk_bytes: int, committed_bytes: int | None = None
    ) -> None:
        slot = self._slots[slot_id]
        process = slot.process
        if slot.state in (State.RESIDENT, State.PARKING) and process.spilling:
            process.spilling = process.is_dirty = False
            process.spilled_once = not slot.profile.paging  # There, a park has all its work left.
            process.disk, process.measured_parked_bytes = disk_bytes, private_bytes
            if slot.state is State.PARKING:
                slot.state, process.memory = State.PARKED, slot.parked_bytes
                process.measured_committed_bytes = committed_bytes

    def cannot_park(self, slot_id: int) -> None:
        process = self._slots[slot_id].process
        process.spilling, process.spill_failed = False, True

    def exited(self, slot_id: int, now: float, *, has_crashed: bool = False) -> None:
        """The process has ended, whether or not it was told to. A device's error is a crash."""
        slot = self._slots[slot_id]
        if slot.is_active:
            self.wake_judge.note_failure(slot, self._date(now), has_crashed=has_crashed)
        # Such a load is tried again for its queue, once the device is free.
        if slot.state is State.LOADING and not slot.failed_beside_paged:
            # One failure may be bad luck, so the first retry is free.
            back_off = min(_MAX_BACK_OFF, 2 ** min(slot.failures, 10) - 1)
            slot.failures, slot.retry_at = slot.failures + 1, now + back_off
            self._refusals += [Refuse(ticket, slot_id, Refusal.FAILED) for ticket in slot.waiting]
            slot.waiting.clear()
        slot.state = State.COLD if slot.state is State.STOPPING else State.FAILED
        slot.process = Process()
        slot.running.clear()

    def decide(self, now: float) -> list[Command]:
        step = Step(self._slots.values(), self.limits, self.predictor, now)
        step.commands, self._refusals = self._refusals, []
        for slot in step.live:
            self._advance_state(step, slot)
        self._load_ahead.score_outcomes(step)
        evict_as_due(step)
        if self.is_short_of_memory:
            self._load_ahead.pause()
            self.wake_judge.note_shortage(evict_for_memory_pressure(step), self._date(now))
        step.commands += self.wake_judge.take_verdicts()
        admit(step)
        busy = bool(self._tickets) or self.is_short_of_memory
        quiet_since = None if busy else self._quiet_since
        if not self._load_ahead.is_evicting:
            use_idle_time(step, quiet_since)
        self._load_ahead.score_outcomes(step)
        self._load_ahead.act(step)
        self._load_ahead.score_outcomes(step)
        spill_victims(step, quiet_since, short_of_memory=self.is_short_of_memory)
        for slot in list(self._slots.values()):
            if slot.retired_at is not None and not (slot.has_process or slot.waiting):
                del self._slots[slot.id]
                step.commands.append(Forget(slot.id))
        self.next_deadline = step.next_deadline
        return step.commands

    def _advance_state(self, step: Step, slot: Slot) -> None:
        is_out = slot.state in (State.PARKING, State.PARKED)
        if slot.state is State.PARKING and slot.process.spill_failed:
            step.stop(slot, "it could not be parked")
        elif is_out and not slot.can_park:
            step.stop(slot, slot.paging_problem or "parking has been turned off")
        elif slot.process.stop_reason and (slot.is_idle or is_out):
            step.stop(slot, slot.process.stop_reason)
        elif slot.state is State.RESIDENT and slot.process.is_prewarm:
            step.freeze(slot, frozen=False)  # It may have been frozen just as its load ended.
            step.evict(slot, "prewarmed")
        elif slot.state is State.LOADING and slot.eviction_request:
            step.freeze(slot, frozen=False)
        if not slot.waiting:
            slot.process.must_serve_queue = False

    def _date(self, now: float) -> float:
        return now + self.predictor.wall_clock_offset

    def _would_overfill_queue(self, slot: Slot) -> bool:
        if len(self._tickets) < self.limits.max_queue:
            return False
        has_space = len(slot.running) < slot.profile.max_running
        if slot.state is State.RESIDENT and has_space and not slot.waiting:
            return False
        return sum(len(each.waiting) for each in self._slots.values()) >= self.limits.max_queue
