"""The one owner of queues, leases and idle timers. Report events, then call `decide`."""

import math
from collections.abc import Mapping

from ovswap.scheduler.admission import admit
from ovswap.scheduler.commands import Command, Forget, Refusal, Refuse
from ovswap.scheduler.forecast import Forecast
from ovswap.scheduler.idle_work import spill_victims, use_idle_time
from ovswap.scheduler.load_ahead import LoadAhead
from ovswap.scheduler.room import usual_exit
from ovswap.scheduler.slot import HOST, Dismissal, Limits, ModelProfile, Process, Slot, State
from ovswap.scheduler.turn import Turn
from ovswap.scheduler.upkeep import keep_up, relieve

_MAX_BACK_OFF = 30


class Scheduler:
    """Decides which models are in memory, and which requests run. It has no I/O and no clock."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.next_deadline = math.inf
        """When to call `decide` again if nothing else happens."""
        self.forecast = Forecast()
        self._guesser = LoadAhead()
        self._slots: dict[int, Slot] = {}
        self._tickets: dict[int, Slot] = {}
        self._steps: dict[int, tuple[str, str]] = {}
        """By ticket, its client and the model's name."""
        self._refusals: list[Command] = []
        self._quiet_since = -math.inf
        self._short_of_memory = False

    @property
    def slots(self) -> Mapping[int, Slot]:
        """For reading only."""
        return self._slots

    def has_room_for(self, slot_id: int, now: float) -> bool:
        """Whether it could come in without evicting anything."""
        turn = Turn(self._slots.values(), self.limits, self.forecast, now)
        return slot_id in self._slots and turn.room_for(self._slots[slot_id]).is_free()

    def configure(self, slot_id: int, profile: ModelProfile) -> None:
        """Add a model, correct what is known of it, or take back its retirement."""
        slot = self._slots.setdefault(slot_id, Slot(slot_id, profile))
        slot.profile, slot.retired_at = profile, None
        if slot.is_active:
            slot.process.memory = profile.resident_bytes

    def retire(self, slot_id: int, now: float) -> None:
        """The model has left the config. Requests that it already has are still served."""
        self._slots[slot_id].retired_at = now

    def request(
        self, ticket: int, slot_id: int, now: float, client: str = "", ttl: float | None = None
    ) -> None:
        """Answered by a `Grant` or a `Refuse`. Every ticket is released in the end.

        One without a client only loads the model, and is not a step in any habit. A `ttl`
        takes the place of the model's own, until the next request."""
        slot = self._slots[slot_id]
        if self._would_overfill_queue(slot):
            self._refusals.append(Refuse(ticket, slot_id, Refusal.QUEUE_FULL))
        else:
            self._tickets[ticket] = slot
            slot.waiting[ticket], slot.was_dismissed = now, False
            slot.asked_ttl = ttl
            self._note_request(ticket, slot, client, now)

    def _note_request(self, ticket: int, slot: Slot, client: str, now: float) -> None:
        slot.is_preloaded = not client
        if not client:
            self._guesser.hold_off()
            return
        self._steps[ticket] = client, slot.profile.name
        self.forecast.began(client, slot.profile.name, now)
        self._guesser.note_request(now)
        for each in self._slots.values():
            each.has_expired = False

    def release(self, ticket: int, now: float) -> None:
        """The request has ended, or its client has gone."""
        if slot := self._tickets.pop(ticket, None):
            slot.waiting.pop(ticket, None)
            if ticket in slot.running:
                slot.running.remove(ticket)
                slot.last_used = now
            self._quiet_since = now
        if step := self._steps.pop(ticket, None):
            self.forecast.ended(*step, now)
            self._guesser.note_release(now)

    def dismiss(self, slot_id: int, *, unload: bool, deadline: float = math.inf) -> None:
        """Park or unload once running requests end. Answered by `Dismissed`."""
        slot = self._slots[slot_id]
        slot.prewarm_tried = slot.was_dismissed = True
        self._guesser.hold_off()
        if not (slot.dismissal and slot.dismissal.unload):
            slot.dismissal = Dismissal(unload, deadline)

    def loaded(self, slot_id: int, now: float) -> None:
        slot = self._slots[slot_id]
        if slot.state is State.LOADING:
            slot.state, slot.failures, slot.last_used = State.RESIDENT, 0, now
            slot.has_loaded = True
            slot.process.owed_turn = bool(slot.waiting) and not slot.process.unwanted

    def spilled(self, slot_id: int, private_bytes: int, disk_bytes: int) -> None:
        slot = self._slots[slot_id]
        process = slot.process
        if slot.state in (State.RESIDENT, State.PARKING) and process.spilling:
            process.spilling, process.changed, process.spilled_once = False, False, True
            process.disk, process.remainder = disk_bytes, private_bytes
            if slot.state is State.PARKING:
                slot.state, process.memory = State.PARKED, slot.parked_bytes

    def cannot_park(self, slot_id: int) -> None:
        process = self._slots[slot_id].process
        process.spilling, process.spill_failed = False, True

    def exited(self, slot_id: int, now: float) -> None:
        """The process has ended, whether or not it was told to."""
        slot = self._slots[slot_id]
        if slot.state is State.LOADING:
            # One failure may be bad luck, so the first retry is free.
            back_off = min(_MAX_BACK_OFF, 2 ** min(slot.failures, 10) - 1)
            slot.failures, slot.retry_at = slot.failures + 1, now + back_off
            self._refusals += [Refuse(ticket, slot_id, Refusal.FAILED) for ticket in slot.waiting]
            slot.waiting.clear()
        slot.state = State.COLD if slot.state is State.STOPPING else State.FAILED
        slot.process = Process()
        slot.running.clear()

    def note_memory(self, *, short: bool) -> None:
        self._short_of_memory = short

    def decide(self, now: float) -> list[Command]:
        turn = Turn(self._slots.values(), self.limits, self.forecast, now)
        turn.commands, self._refusals = self._refusals, []
        for slot in turn.live:
            self._follow_up(turn, slot)
        self._guesser.settle(turn)
        keep_up(turn)
        if self._short_of_memory:
            self._guesser.hold_off()
            relieve(turn, HOST)
        admit(turn)
        busy = bool(self._tickets) or self._short_of_memory
        quiet_since = None if busy else self._quiet_since
        if not self._guesser.is_making_room:
            use_idle_time(turn, quiet_since)
        self._guesser.settle(turn)
        self._guesser.act(turn)
        self._guesser.settle(turn)
        spill_victims(turn, quiet_since, short_of_memory=self._short_of_memory)
        for slot in list(self._slots.values()):
            if slot.retired_at is not None and not (slot.has_process or slot.waiting):
                del self._slots[slot.id]
                turn.commands.append(Forget(slot.id))
        self.next_deadline = turn.next_deadline
        return turn.commands

    def _follow_up(self, turn: Turn, slot: Slot) -> None:
        if slot.state is State.PARKING and slot.process.spill_failed:
            turn.stop(slot, "it could not be parked")
        elif slot.state is State.RESIDENT and slot.process.unwanted:
            turn.freeze(slot, frozen=False)  # The freeze crossed the news that it had loaded.
            turn.evict(slot, usual_exit(slot), "prewarmed")
        elif slot.state is State.LOADING and slot.dismissal:
            turn.freeze(slot, frozen=False)
        if not slot.waiting:
            slot.process.owed_turn = False

    def _would_overfill_queue(self, slot: Slot) -> bool:
        if len(self._tickets) < self.limits.max_queue:
            return False
        has_space = len(slot.running) < slot.profile.max_running
        if slot.state is State.RESIDENT and has_space and not slot.waiting:
            return False
        return sum(len(each.waiting) for each in self._slots.values()) >= self.limits.max_queue
