"""Use a quiet server to make the next switch fast."""

import math

from ovswap.scheduler.room import Exit
from ovswap.scheduler.slot import Slot, State
from ovswap.scheduler.turn import Turn

QUIET_SECONDS = 0.5
"""Requests often come in runs, so idle work waits this long after the last one."""
IN_USE_SECONDS = 15
"""A model used this recently is not parked for the sake of prewarming another."""
_LULL_SECONDS = 0.05
_MAX_PARKING_DELAY = 2


def spill_victims(turn: Turn, quiet_since: float | None, *, short_of_memory: bool) -> None:
    """While nobody needs a victim's memory, its last changes wait for a lull, so that writing
    them takes no CPU time from the first token of the model that replaced it."""
    victims = [s for s in turn.live if s.state is State.PARKING and not s.process.spilling]
    if not victims:
        return
    needed = short_of_memory or any(s.waiting and not s.is_active for s in turn.slots)
    lull = math.inf if quiet_since is None else quiet_since + _LULL_SECONDS
    for slot in victims:
        latest = slot.process.evicted_at + _MAX_PARKING_DELAY
        if (
            needed
            or slot.dismissal
            or not slot.process.spilled_once
            or turn.is_due(min(lull, latest))
        ):
            turn.spill(slot, is_memory_needed=needed)


def use_idle_time(turn: Turn, quiet_since: float | None) -> None:
    prewarming = next((slot for slot in turn.live if _is_prewarming(slot)), None)
    if quiet_since is None:
        if prewarming:
            turn.freeze(prewarming, frozen=True)
        return
    changing = (State.LOADING, State.PARKING, State.STOPPING)
    if any(s.process.spilling or s.state in changing for s in turn.live if s is not prewarming):
        return
    if not turn.is_due(quiet_since + QUIET_SECONDS):
        return
    if prewarming:
        turn.freeze(prewarming, frozen=False)
    elif unspilled := next((slot for slot in turn.live if _should_spill(turn, slot)), None):
        turn.spill(unspilled)
    elif turn.limits.prewarm:
        any(_prewarm(turn, slot) for slot in turn.slots if _should_prewarm(slot))


def _is_prewarming(slot: Slot) -> bool:
    return slot.state is State.LOADING and slot.process.unwanted


def _should_spill(turn: Turn, slot: Slot) -> bool:
    may_leave = not slot.profile.pinned and (len(turn.slots) > 1 or slot.ttl is not None)
    ready = slot.is_idle and slot.process.changed and slot.can_park
    return may_leave and ready and turn.has_disk_for(slot)


def _should_prewarm(slot: Slot) -> bool:
    fresh = slot.state is State.COLD and not slot.prewarm_tried and slot.retired_at is None
    is_worthwhile = slot.can_park or slot.profile.needs_compiling
    return fresh and is_worthwhile and slot.profile.prewarms and not slot.profile.pinned


def _prewarm(turn: Turn, slot: Slot) -> bool:
    """Take one step towards having the slot parked or compiled, if that harms nobody."""
    room = turn.room_for(slot)
    evictions = room.evictions()
    if evictions is None or Exit.UNLOAD in evictions.values() or not turn.has_disk_for(slot):
        return False
    if not all(turn.is_due(victim.last_used + IN_USE_SECONDS) for victim in evictions):
        return False
    if not all(victim.process.spilled_once for victim in evictions):
        return False
    for victim in evictions:
        turn.evict(victim, Exit.PARK, f"prewarming {slot.profile.name}")
    if not evictions and room.is_free():
        turn.start(slot, prewarming=True)
    return True
