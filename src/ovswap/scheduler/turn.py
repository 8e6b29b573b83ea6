"""One round of decisions: the changes of state that it can make, and the commands they give."""

import functools
import math
from collections.abc import Collection

from ovswap.scheduler.commands import Command, Park, Spill, Start, Stop, Suspend, Wake
from ovswap.scheduler.forecast import Forecast, Outlook
from ovswap.scheduler.room import Exit, Room
from ovswap.scheduler.slot import Limits, Process, Slot, State

_RECENCY = 0.01
"""The weight of idle time alone, which decides where the forecast knows little."""


class Turn:
    def __init__(
        self, slots: Collection[Slot], limits: Limits, forecast: Forecast, now: float
    ) -> None:
        self.forecast = forecast
        self.slots = slots
        self.live = [slot for slot in slots if slot.has_process]
        self.limits = limits
        self.now = now
        self.commands: list[Command] = []
        self.next_deadline = math.inf

    def is_due(self, moment: float) -> bool:
        """If it is not, another turn is asked for at that moment."""
        if moment > self.now:
            self.next_deadline = min(self.next_deadline, moment)
        return moment <= self.now

    @functools.cached_property
    def outlook(self) -> Outlook:
        return self.forecast.outlook(self.now)

    def staleness(self, slot: Slot) -> float:
        """The time until it is needed, against the cost of coming back. The stalest goes first."""
        idle_seconds = self.now - slot.last_used
        demand = 1 / (idle_seconds + 0.1) if slot.is_preloaded else _RECENCY / (idle_seconds + 1)
        if slot.retired_at is None:
            demand += self.outlook.demand(slot.profile.name)
        return 1 / (demand * slot.return_seconds) if demand else math.inf

    def room_for(self, target: Slot) -> Room:
        others = [slot for slot in self.live if slot is not target]
        return Room(target, others, self.limits, self.staleness)

    def start(self, slot: Slot, *, prewarming: bool, expectation: str = "") -> None:
        slot.state = State.LOADING
        slot.process = Process(memory=slot.profile.resident_bytes, resident_since=self.now)
        slot.process.unwanted = prewarming
        slot.prewarm_tried = True
        self.live.append(slot)
        self.commands.append(Start(slot.id, prewarming, expectation))

    def bring_in(self, slot: Slot, expectation: str = "") -> None:
        """Call only once the room is free."""
        if not slot.has_process:
            self.start(slot, prewarming=False, expectation=expectation)
            return
        slot.process.unwanted = False
        slot.process.resident_since = self.now
        if slot.state is State.LOADING:
            self.freeze(slot, frozen=False)
        elif slot.state is not State.RESIDENT:
            slot.state = State.RESIDENT
            slot.process.memory = slot.profile.resident_bytes
            slot.process.spilling = False
            slot.process.owed_turn = bool(slot.waiting)
            self.commands.append(Wake(slot.id, expectation))

    def freeze(self, slot: Slot, *, frozen: bool) -> None:
        frozen &= not slot.dismissal  # A client is waiting for that load to end.
        if slot.process.frozen != frozen:
            slot.process.frozen = frozen
            self.commands.append(Suspend(slot.id, frozen))

    def evict(self, slot: Slot, how: Exit, reason: str, successor: str | None = None) -> None:
        if how is Exit.UNLOAD or slot.state is State.LOADING:
            self.stop(slot, reason, successor)
        elif self._clear_disk_for(slot):
            slot.state, slot.process.spilling = State.PARKING, False
            slot.process.evicted_at = self.now
            self.commands.append(Park(slot.id, reason, successor))
        else:
            self.stop(slot, f"{reason}; diskBudget has no room to park it")

    def stop(self, slot: Slot, reason: str, successor: str | None = None) -> None:
        slot.process.state_before_stop = slot.state
        slot.process.disk = 0
        slot.state = State.STOPPING
        self.commands.append(Stop(slot.id, reason, successor))

    def spill(self, slot: Slot, *, is_memory_needed: bool = False) -> None:
        # A spill cannot be larger than the model, so that much is held until it reports.
        slot.process.disk = min(self.disk_room(slot), slot.profile.resident_bytes)
        slot.process.spilling = True
        parks = slot.state is State.PARKING
        self.commands.append(Spill(slot.id, slot.process.disk, parks, is_memory_needed))

    def disk_room(self, slot: Slot) -> int:
        taken = sum(other.process.disk for other in self.live if other is not slot)
        return max(0, self.limits.disk_budget - taken)

    def has_disk_for(self, slot: Slot) -> bool:
        return self.disk_room(slot) >= slot.profile.spill_bytes

    def _clear_disk_for(self, slot: Slot) -> bool:
        parked = [s for s in self.live if s.state is State.PARKED and not s.waiting]
        if self.disk_room(slot) + sum(s.process.disk for s in parked) < slot.profile.spill_bytes:
            return False
        parked.sort(key=self.staleness)
        while parked and not self.has_disk_for(slot):
            self.stop(parked.pop(), f"{slot.profile.name} needs its share of diskBudget")
        return self.has_disk_for(slot)
