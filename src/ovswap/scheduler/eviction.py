"""Work out whether a model fits, and which others to evict so that it does."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ovswap.scheduler.commit_limit import over_commit_budget
from ovswap.scheduler.slot import EvictionMode, Limits, Slot, State

Evictions = dict[Slot, EvictionMode]


@dataclass(frozen=True)
class EvictionPlanner:
    """Checks whether `target` fits beside the `others` that have a process, and picks victims."""

    target: Slot
    others: Sequence[Slot]
    limits: Limits
    staleness: Callable[[Slot], float]

    def fits_now(self, reserved: Sequence[Slot] = ()) -> bool:
        """Whether the target fits with no eviction, and the `reserved` models still would."""
        if self._forced_victims():
            return False
        if self.target.state is State.RESIDENT:
            return True
        if self._paged_victims({}) or any(map(self._is_leaving_device, self.others)):
            return False
        if any(self.target.profile.name in s.profile.coexistence.conflicts_with for s in reserved):
            return False
        incoming = set(reserved)
        rest = [slot for slot in self.others if slot not in incoming]
        memory = sum(slot.process.memory for slot in self._in_pool(rest))
        memory += sum(slot.profile.resident_bytes for slot in self._in_pool(reserved))
        count = sum(slot.counts_as_resident for slot in rest)
        count += sum(not slot.profile.pinned for slot in reserved)
        return self._has_memory(memory) and self._is_under_max_resident(count)

    def after_reserving(self, reserved: Sequence[Slot]) -> "EvictionPlanner":
        """A planner whose limits leave out what the models ahead in the queue will take."""
        budgets, max_resident = dict(self.limits.budgets), self.limits.max_resident
        for slot in reserved:
            budgets[slot.profile.pool] -= slot.profile.resident_bytes
        count = max_resident and max_resident - sum(not slot.profile.pinned for slot in reserved)
        limits = replace(self.limits, budgets=budgets, max_resident=count)
        return replace(self, others=[s for s in self.others if s not in reserved], limits=limits)

    def can_ever_fit(self) -> bool:
        """Whether `evictions` would find a way. This is quicker to work out."""
        victims = [slot for slot in self.others if not slot.profile.pinned] + self._forced_victims()
        return self._would_fit(dict.fromkeys(victims, EvictionMode.UNLOAD))

    def can_coexist_with(self, other: Slot) -> bool:
        conflicts = other.profile.name in self.target.profile.coexistence.conflicts_with
        return not conflicts and self.after_reserving([other]).can_ever_fit()

    def evictions(self) -> Evictions | None:
        """The cheapest victims, busy models included. None if the target can never fit."""
        forced = {slot: slot.eviction_mode for slot in self._forced_victims() if slot.is_active}
        chosen: list[tuple[Slot, EvictionMode]] = []
        options = iter(self._options())
        while not self._would_fit(forced | dict(chosen)):
            if (option := next(options, None)) is None:
                return None
            if forced.get(option[0]) is not EvictionMode.UNLOAD:
                chosen.append(option)
        for option in reversed(chosen[:-1]):  # A later, larger victim can spare an earlier one.
            fewer = [other for other in chosen if other != option]
            if self._would_fit(forced | dict(fewer)):
                chosen = fewer
        evictions = forced | dict(chosen)
        return evictions | dict.fromkeys(self._paged_victims(evictions), EvictionMode.UNLOAD)

    def _paged_victims(self, evictions: Evictions) -> list[Slot]:
        budget = self.limits.commit_budget - self.target.profile.committed_bytes
        if self.target.needs_free_device:
            budget = -math.inf
        if self.target.state is State.RESIDENT or budget == math.inf:
            return []
        return over_commit_budget(self.others, evictions, budget, self.staleness)

    @staticmethod
    def _is_leaving_device(slot: Slot) -> bool:
        """It counts for little in its pool, but is being ended for the memory that it holds."""
        return slot.state is State.STOPPING and slot.is_paged

    def _forced_victims(self) -> list[Slot]:
        """The models that must be evicted however much memory there is."""
        present = [slot for slot in self.others if slot.is_present]
        rules = self.target.profile.coexistence
        conflicting = [slot for slot in present if slot.profile.name in rules.conflicts_with]
        if conflicting and rules.allowed_sets:
            alternatives = (
                [s for s in conflicting if s.profile.name not in allowed]
                for allowed in rules.allowed_sets
            )
            conflicting = min(alternatives, key=_cost_of_evicting)
        if self.target.state is State.RESIDENT:
            return conflicting
        # A reload frees before it loads, since a device's real use is only estimated.
        retired = [s for s in present if s.retired_at is not None and not s.can_park]
        address = self.target.profile.address
        if self.target.needs_free_device:
            unrequested = (s for s in self.others if s.is_loading_unrequested and s.profile.paging)
            conflicting += [slot for slot in unrequested if slot not in conflicting]
        return conflicting + [
            slot
            for slot in retired
            if not (slot.running or slot.waiting) or (address and slot.profile.address == address)
        ]

    def _options(self) -> list[tuple[Slot, EvictionMode]]:
        """Every possible eviction, the least harmful first."""
        movable = [slot for slot in self.others if not slot.profile.pinned]
        by_staleness = sorted(movable, key=self._eviction_score, reverse=True)
        idle = [s for s in by_staleness if s.is_idle or (s.process.loaded_ahead and s.is_active)]
        prewarming = [s for s in movable if s.is_prewarming]
        unused = {*idle, *prewarming}
        busy = [slot for slot in movable if slot.is_active and slot not in unused]
        busy.sort(key=lambda slot: (slot.process.resident_since, slot.id))
        parked = [slot for slot in by_staleness if slot.state in (State.PARKED, State.PARKING)]
        return [
            *((slot, slot.eviction_mode) for slot in idle),
            *((slot, EvictionMode.UNLOAD) for slot in prewarming),
            *((slot, slot.eviction_mode) for slot in busy),
            *((slot, EvictionMode.UNLOAD) for slot in parked + idle + busy),
        ]

    def _eviction_score(self, slot: Slot) -> float:
        """The highest goes first. Size counts only where memory is the limit, not the count."""
        freed = max(1, slot.process.memory) if self.limits.max_resident is None else 1
        return self.staleness(slot) * freed

    def _would_fit(self, evictions: Evictions) -> bool:
        if self.target.state is State.RESIDENT:
            return True
        memory, count = self._settled_use
        for slot, mode in evictions.items():
            count -= slot.is_active and slot.counts_as_resident
            if slot.profile.pool == self.target.profile.pool:
                kept = slot.parked_bytes if mode is EvictionMode.PARK else 0
                memory += kept - slot.settled_bytes
        return self._has_memory(memory) and self._is_under_max_resident(count)

    @functools.cached_property
    def _settled_use(self) -> tuple[int, int]:
        """Memory and resident count after the changes under way. Any eviction outdates it."""
        memory = sum(slot.settled_bytes for slot in self._in_pool(self.others))
        return memory, sum(slot.is_active and slot.counts_as_resident for slot in self.others)

    def _in_pool(self, slots: Sequence[Slot]) -> list[Slot]:
        return [slot for slot in slots if slot.profile.pool == self.target.profile.pool]

    def _has_memory(self, taken: int) -> bool:
        profile = self.target.profile
        return taken + profile.resident_bytes <= self.limits.budgets[profile.pool]

    def _is_under_max_resident(self, taken: int) -> bool:
        max_resident = self.limits.max_resident
        return max_resident is None or self.target.profile.pinned or taken < max_resident


def _cost_of_evicting(slots: list[Slot]) -> int:
    return sum(slot.profile.coexistence.eviction_cost for slot in slots if slot.is_active)
