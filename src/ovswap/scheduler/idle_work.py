"""Use a quiet server to make the next switch fast."""

import math

from ovswap.scheduler.slot import EvictionMode, Slot, State
from ovswap.scheduler.step import Step

QUIET_SECONDS = 0.5
"""Requests often come in runs, so idle work waits this long after the last one."""
IN_USE_SECONDS = 15
"""A model used this recently is not parked for the sake of prewarming another."""
_PAUSE_SECONDS = 0.05
_MAX_PARKING_DELAY = 2


def spill_victims(step: Step, quiet_since: float | None, *, short_of_memory: bool) -> None:
    """Finish parking the evicted models. Unless their memory is needed, this waits for a pause in
    requests, so that it takes no CPU time from the first token of the model that replaced them."""
    victims = [s for s in step.live if s.state is State.PARKING and not s.process.spilling]
    if not victims:
        return
    needed = short_of_memory or any(s.waiting and not s.is_active for s in step.slots)
    pause_at = math.inf if quiet_since is None else quiet_since + _PAUSE_SECONDS
    for slot in victims:
        is_urgent = needed or slot.eviction_request or not slot.process.spilled_once
        if is_urgent or step.is_due(min(pause_at, slot.process.evicted_at + _MAX_PARKING_DELAY)):
            step.spill(slot, is_memory_needed=needed)


def use_idle_time(step: Step, quiet_since: float | None) -> None:
    prewarming = next((slot for slot in step.live if slot.is_prewarming), None)
    if quiet_since is None:
        if prewarming:
            step.freeze(prewarming, frozen=True)
        return
    changing = (State.LOADING, State.PARKING, State.STOPPING)
    if any(s.process.spilling or s.state in changing for s in step.live if s is not prewarming):
        return
    if not step.is_due(quiet_since + QUIET_SECONDS):
        return
    if prewarming:
        step.freeze(prewarming, frozen=False)
    elif unspilled := next((slot for slot in step.live if _should_spill(step, slot)), None):
        step.spill(unspilled)
    elif step.limits.prewarm:
        any(_prewarm(step, slot) for slot in step.slots if _should_prewarm(slot))


def _should_spill(step: Step, slot: Slot) -> bool:
    may_leave = not slot.profile.pinned and (len(step.slots) > 1 or slot.ttl is not None)
    # A model that has stopped parking on its device is still timed, which may clear it.
    ready = slot.is_idle and slot.process.is_dirty and bool(slot.can_park or slot.profile.paging)
    return may_leave and ready and step.has_disk_for(slot)


def _should_prewarm(slot: Slot) -> bool:
    fresh = slot.state is State.COLD and not slot.prewarm_tried and slot.retired_at is None
    is_worthwhile = slot.can_park or slot.profile.needs_compiling
    return fresh and is_worthwhile and slot.profile.may_load_unrequested and not slot.profile.pinned


def _prewarm(step: Step, slot: Slot) -> bool:
    """Start the slot's prewarm, or park what is in its way. False if it has to be left for now."""
    planner = step.planner_for(slot)
    evictions = planner.evictions()
    if evictions is None or EvictionMode.UNLOAD in evictions.values():
        return False
    if not (
        step.has_disk_for(slot)
        and all(step.is_due(victim.last_used + IN_USE_SECONDS) for victim in evictions)
        and all(victim.process.spilled_once for victim in evictions)
    ):
        return False
    step.evict_all(evictions, f"prewarming {slot.profile.name}")
    if not evictions and planner.fits_now():
        step.start(slot, prewarming=True)
    return True
