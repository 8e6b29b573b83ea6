"""The changes of state that the scheduler can make, and the command that each one gives."""

import functools
import math
from collections.abc import Collection

from ovswap.scheduler.commands import Command, Park, Spill, Start, Stop, Suspend, Wake
from ovswap.scheduler.eviction import EvictionPlanner, Evictions
from ovswap.scheduler.predictor import Prediction, Predictor
from ovswap.scheduler.slot import EvictionMode, Limits, Process, Slot, State
from ovswap.scheduler.wake_judge import slowest_usual_step

_RECENCY_WEIGHT = 0.01
"""The weight of idle time alone, which decides where the predictor knows little."""


class Step:
    """One call of `Scheduler.decide`. The policies change slots through it, at a fixed time."""

    def __init__(
        self, slots: Collection[Slot], limits: Limits, predictor: Predictor, now: float
    ) -> None:
        self.predictor = predictor
        self.slots = slots
        self.live = [slot for slot in slots if slot.has_process]
        self.limits = limits
        self.now = now
        self.commands: list[Command] = []
        self.next_deadline = math.inf

    def is_due(self, moment: float) -> bool:
        """Whether the moment has come. If not, this schedules another step for then."""
        if moment > self.now:
            self.next_deadline = min(self.next_deadline, moment)
        return moment <= self.now

    @functools.cached_property
    def prediction(self) -> Prediction:
        return self.predictor.prediction(self.now, self.load_seconds_left())

    def load_seconds_left(self) -> dict[str, float]:
        """By name, an estimate for each model that is loading."""
        return {
            s.profile.name: max(0, s.process.resident_since + s.profile.load_seconds - self.now)
            for s in self.live
            if s.state is State.LOADING
        }

    def staleness(self, slot: Slot) -> float:
        """The time until it is needed, over the time to bring it back. The highest is evicted."""
        idle = self.now - slot.last_used
        demand = 1 / (idle + 0.1) if slot.is_preloaded else _RECENCY_WEIGHT / (idle + 1)
        if slot.retired_at is None:
            demand += self.prediction.demand(slot.profile.name)
        return 1 / (demand * slot.restore_seconds) if demand else math.inf

    def planner_for(self, target: Slot) -> EvictionPlanner:
        others = [slot for slot in self.live if slot is not target]
        return EvictionPlanner(target, others, self.limits, self.staleness)

    def start(self, slot: Slot, *, prewarming: bool, ahead_reason: str = "") -> None:
        slot.state = State.LOADING
        slot.process = Process(memory=slot.profile.resident_bytes, resident_since=self.now)
        slot.process.is_prewarm = prewarming
        slot.prewarm_tried = True
        self.live.append(slot)
        is_beside_paged = any(s.is_paged and s.shares_device_with(slot) for s in self.live)
        slot.process.is_typical_load = not (prewarming or is_beside_paged)
        if len(loading := [s for s in self.live if s.state is State.LOADING]) > 1:
            for each in loading:
                each.process.is_typical_load = False
        self.commands.append(Start(slot.id, prewarming, ahead_reason, is_beside_paged))

    def activate(self, slot: Slot, ahead_reason: str = "") -> None:
        """Load, wake or resume the model. Call only once it fits."""
        if not slot.has_process:
            self.start(slot, prewarming=False, ahead_reason=ahead_reason)
            return
        slot.process.is_prewarm = False
        slot.process.resident_since = self.now
        if slot.state is State.LOADING:
            self.freeze(slot, frozen=False)
        elif slot.state is not State.RESIDENT:
            slot.state = State.RESIDENT
            if slot.process.is_released:
                slot.process.was_woken = True
                slot.process.has_answered = slot.process.is_step_timed = False
            slot.process.is_released = False
            slot.process.memory = slot.profile.resident_bytes
            slot.process.spilling = False
            slot.process.must_serve_queue = bool(slot.waiting)
            self.commands.append(Wake(slot.id, ahead_reason))

    def freeze(self, slot: Slot, *, frozen: bool) -> None:
        frozen &= not slot.eviction_request  # A client is waiting for that load to end.
        if slot.process.frozen != frozen:
            slot.process.frozen, slot.process.is_typical_load = frozen, False
            self.commands.append(Suspend(slot.id, frozen))

    def evict_all(self, evictions: Evictions, reason: str, successor: str | None = None) -> None:
        for victim, mode in evictions.items():
            if victim.state is not State.STOPPING:  # Clearing disk for one victim can stop another.
                (self.evict if mode is EvictionMode.PARK else self.stop)(victim, reason, successor)

    def evict(self, slot: Slot, reason: str, successor: str | None = None) -> None:
        """Park the model if it can be, and otherwise unload it."""
        if slot.eviction_mode is EvictionMode.UNLOAD or slot.state is State.LOADING:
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
        process, parks, step_target = slot.process, slot.state is State.PARKING, None
        if not slot.profile.paging:
            # A spill cannot be larger than the model, so that much is held until it reports.
            process.disk = min(self.free_disk_bytes(slot), slot.profile.resident_bytes)
        elif not (process.is_step_timed or is_any_working(self.live)):
            step_target = slowest_usual_step(slot) if process.was_woken else 0
        process.spilling, process.is_released = True, parks
        self.commands.append(Spill(slot.id, process.disk, parks, is_memory_needed, step_target))

    def free_disk_bytes(self, slot: Slot) -> int:
        taken = sum(other.process.disk for other in self.live if other is not slot)
        return max(0, self.limits.disk_budget - taken)

    def has_disk_for(self, slot: Slot) -> bool:
        return self.free_disk_bytes(slot) >= slot.profile.spill_bytes

    def disk_victims(self, slot: Slot) -> list[Slot] | None:
        """The parked models to unload so that this one can park. None if that is not enough."""
        missing = slot.profile.spill_bytes - self.free_disk_bytes(slot)
        if missing <= 0:
            return []
        parked = [
            s for s in self.live if s.state is State.PARKED and s.process.disk and not s.waiting
        ]
        if missing > sum(s.process.disk for s in parked):
            return None
        parked.sort(key=self.staleness)
        victims = []
        while missing > 0:
            victims.append(parked.pop())
            missing -= victims[-1].process.disk
        return victims

    def _clear_disk_for(self, slot: Slot) -> bool:
        for victim in self.disk_victims(slot) or ():
            self.stop(victim, f"{slot.profile.name} needs its share of diskBudget")
        return self.has_disk_for(slot)


def is_any_working(slots: Collection[Slot]) -> bool:
    """Whether a reply or a load is under way, which would spoil a timing."""
    return any(s.running or (s.state is State.LOADING and not s.process.frozen) for s in slots)
