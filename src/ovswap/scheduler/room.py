"""Work out whether a model fits, and who has to leave so that it does."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from ovswap.scheduler.slot import Limits, Slot, State


class Exit(Enum):
    PARK = auto()
    UNLOAD = auto()


Evictions = dict[Slot, Exit]


@dataclass(frozen=True)
class Room:
    """The question of room for `target`, beside the `others` that have a process."""

    target: Slot
    others: Sequence[Slot]
    limits: Limits
    staleness: Callable[[Slot], float]

    def is_free(self, promised: Sequence[Slot] = ()) -> bool:
        """Whether the target can come in this instant, leaving room for the `promised`."""
        if self._displaced():
            return False
        if self.target.state is State.RESIDENT:
            return True
        if any(self.target.profile.name in s.profile.coexistence.conflicts_with for s in promised):
            return False
        coming = set(promised)
        rest = [slot for slot in self.others if slot not in coming]
        memory = sum(slot.process.memory for slot in self._in_pool(rest))
        memory += sum(slot.profile.resident_bytes for slot in self._in_pool(promised))
        places = sum(slot.takes_a_place for slot in rest)
        places += sum(not slot.profile.pinned for slot in promised)
        return self._has_memory(memory) and self._has_place(places)

    def beside(self, promised: Sequence[Slot]) -> "Room":
        """The same question, with the room of those who come first set aside."""
        budgets, most = dict(self.limits.budgets), self.limits.max_resident
        for slot in promised:
            budgets[slot.profile.pool] -= slot.profile.resident_bytes
        places = most and most - sum(not slot.profile.pinned for slot in promised)
        limits = replace(self.limits, budgets=budgets, max_resident=places)
        return replace(self, others=[s for s in self.others if s not in promised], limits=limits)

    def could_be_free(self) -> bool:
        """Whether `evictions` would find a way, at less cost."""
        leaving = [slot for slot in self.others if not slot.profile.pinned] + self._displaced()
        return self._would_fit(dict.fromkeys(leaving, Exit.UNLOAD))

    def can_share_with(self, other: Slot) -> bool:
        is_rival = other.profile.name in self.target.profile.coexistence.conflicts_with
        return not is_rival and self.beside([other]).could_be_free()

    def evictions(self) -> Evictions | None:
        """The cheapest way to make room, busy models included. None if there is none."""
        forced = {slot: usual_exit(slot) for slot in self._displaced() if slot.is_active}
        chosen: list[tuple[Slot, Exit]] = []
        options = iter(self._options())
        while not self._would_fit(forced | dict(chosen)):
            if (option := next(options, None)) is None:
                return None
            if forced.get(option[0]) is not Exit.UNLOAD:
                chosen.append(option)
        for option in reversed(chosen[:-1]):  # A later, larger victim can spare an earlier one.
            fewer = [other for other in chosen if other != option]
            if self._would_fit(forced | dict(fewer)):
                chosen = fewer
        return forced | dict(chosen)

    def _displaced(self) -> list[Slot]:
        """Those that must leave however much memory there is."""
        present = [slot for slot in self.others if slot.is_present]
        rules = self.target.profile.coexistence
        rivals = [slot for slot in present if slot.profile.name in rules.conflicts_with]
        if rivals and rules.allowed_sets:
            choices = (
                [s for s in rivals if s.profile.name not in truce] for truce in rules.allowed_sets
            )
            rivals = min(choices, key=_cost_of_evicting)
        if self.target.state is State.RESIDENT:
            return rivals
        # A reload frees before it loads, since a device's real use is only estimated.
        retired = [s for s in present if s.retired_at is not None and not s.can_park]
        address = self.target.profile.address
        return rivals + [
            slot
            for slot in retired
            if not (slot.running or slot.waiting) or (address and slot.profile.address == address)
        ]

    def _options(self) -> list[tuple[Slot, Exit]]:
        movable = [slot for slot in self.others if not slot.profile.pinned]
        by_staleness = sorted(movable, key=self._worth_of_evicting, reverse=True)
        idle = [s for s in by_staleness if s.is_idle or (s.process.guessed and s.is_active)]
        prewarming = [s for s in movable if s.state is State.LOADING and s.process.unwanted]
        unused = {*idle, *prewarming}
        busy = [slot for slot in movable if slot.is_active and slot not in unused]
        busy.sort(key=lambda slot: (slot.process.resident_since, slot.id))
        parked = [slot for slot in by_staleness if slot.state in (State.PARKED, State.PARKING)]
        return [
            *((slot, usual_exit(slot)) for slot in idle),
            *((slot, Exit.UNLOAD) for slot in prewarming),
            *((slot, usual_exit(slot)) for slot in busy),
            *((slot, Exit.UNLOAD) for slot in parked + idle + busy),
        ]

    def _worth_of_evicting(self, slot: Slot) -> float:
        """Where memory is what is short, a model twice the size frees twice the room."""
        freed = max(1, slot.process.memory) if self.limits.max_resident is None else 1
        return self.staleness(slot) * freed

    def _would_fit(self, evictions: Evictions) -> bool:
        if self.target.state is State.RESIDENT:
            return True
        memory, places = self._settled_use
        for slot, how in evictions.items():
            places -= slot.is_active and slot.takes_a_place
            if slot.profile.pool == self.target.profile.pool:
                memory += (slot.parked_bytes if how is Exit.PARK else 0) - slot.settled_bytes
        return self._has_memory(memory) and self._has_place(places)

    @functools.cached_property
    def _settled_use(self) -> tuple[int, int]:
        """Memory and places once the changes under way are complete. Read before making more."""
        memory = sum(slot.settled_bytes for slot in self._in_pool(self.others))
        return memory, sum(slot.is_active and slot.takes_a_place for slot in self.others)

    def _in_pool(self, slots: Sequence[Slot]) -> list[Slot]:
        return [slot for slot in slots if slot.profile.pool == self.target.profile.pool]

    def _has_memory(self, taken: int) -> bool:
        profile = self.target.profile
        return taken + profile.resident_bytes <= self.limits.budgets[profile.pool]

    def _has_place(self, taken: int) -> bool:
        most = self.limits.max_resident
        return most is None or self.target.profile.pinned or taken < most


def _cost_of_evicting(slots: list[Slot]) -> int:
    return sum(slot.profile.coexistence.eviction_cost for slot in slots if slot.is_active)


def usual_exit(slot: Slot) -> Exit:
    return Exit.PARK if slot.can_park and not slot.is_loading_unasked else Exit.UNLOAD
