"""Admit waiting requests: evict what is in the way, load or wake their models, and grant leases."""

import math

from ovswap.scheduler.commands import Grant, Refusal, Refuse
from ovswap.scheduler.eviction import Evictions
from ovswap.scheduler.slot import Slot, State
from ovswap.scheduler.step import Step

_MAX_RESERVED = 16
"""Bounds the work of one decision."""


def admit(step: Step) -> None:
    queued = sorted((slot for slot in step.slots if slot.waiting), key=lambda s: s.waiting_since)
    reserved: list[Slot] = []  # Waiting for their victims to leave.
    draining: dict[Slot, float] = {}  # These victims take no request that came later.
    for slot in queued:
        if slot.process.must_serve_queue:
            # Whatever else is overdue, a model that was just activated serves those who waited.
            _grant(step, slot, math.inf)
        elif slot.eviction_request:
            continue
        elif slot.state is State.FAILED and step.now < slot.retry_at:
            _refuse_all(step, slot, Refusal.FAILED)
        elif _try_to_activate(step, slot, reserved, draining):
            _grant(step, slot, draining.get(slot, math.inf))


def _refuse_all(step: Step, slot: Slot, refusal: Refusal) -> None:
    step.commands += [Refuse(ticket, slot.id, refusal) for ticket in slot.waiting]
    slot.waiting.clear()


def _try_to_activate(
    step: Step, slot: Slot, reserved: list[Slot], draining: dict[Slot, float]
) -> bool:
    """Whether the slot may take requests. If it has to wait for evictions, it joins `reserved`."""
    if slot.state is State.LOADING and not slot.process.is_prewarm:
        return False
    planner = step.planner_for(slot)
    if slot.state is not State.STOPPING and planner.fits_now(reserved):
        if slot.state is not State.RESIDENT:
            step.activate(slot)
        return slot.state is State.RESIDENT
    is_behind = any(older.profile.pool == slot.profile.pool for older in reserved)
    if is_behind and planner.can_ever_fit():
        _evict_in_parallel(step, slot, reserved)
        return False
    evictions = planner.evictions()
    if evictions is None:
        _refuse_all(step, slot, Refusal.NEVER_FITS)
        return False
    since = slot.waiting_since
    overdue = step.is_due(since + step.limits.max_wait)
    evictable = {v: mode for v, mode in evictions.items() if not _is_in_use(v, since, overdue)}
    if not overdue and len(evictable) < len(evictions):
        return False
    for victim in evictions:
        draining.setdefault(victim, since)
    _evict_for(step, slot, evictable)
    if slot.state is not State.STOPPING and planner.fits_now(reserved):
        step.activate(slot)
        return slot.state is State.RESIDENT
    reserved.append(slot)
    return False


def _evict_in_parallel(step: Step, slot: Slot, reserved: list[Slot]) -> None:
    """Start this slot's evictions without waiting for the `reserved`, if all victims are idle."""
    if len(reserved) >= _MAX_RESERVED or slot.state is State.STOPPING:
        return
    evictions = step.planner_for(slot).after_reserving(reserved).evictions()
    if evictions is not None and not any(
        v.running or v.waiting or v.state is State.LOADING for v in evictions
    ):
        _evict_for(step, slot, evictions)
        reserved.append(slot)


def _evict_for(step: Step, slot: Slot, evictions: Evictions) -> None:
    for victim in evictions:
        if victim.state is State.LOADING:
            victim.prewarm_tried = False  # It is tried again when the server is quiet.
    step.evict_all(evictions, f"{slot.profile.name} needs the room", slot.profile.name)


def _is_in_use(victim: Slot, since: float, overdue: bool) -> bool:
    if victim.running:
        return True
    if victim.state is State.LOADING:
        return not victim.is_loading_unrequested
    if victim.state is not State.RESIDENT or not victim.waiting:
        return False
    return victim.process.must_serve_queue or not overdue or victim.waiting_since < since


def _grant(step: Step, slot: Slot, arrived_before: float) -> None:
    if slot.process.must_serve_queue:
        arrived_before = math.inf
    slot.process.must_serve_queue = False
    for ticket, arrival in list(slot.waiting.items()):
        if arrival >= arrived_before or len(slot.running) >= slot.profile.max_running:
            break
        del slot.waiting[ticket]
        slot.running.add(ticket)
        slot.process.is_dirty, slot.process.spilling = True, False
        step.commands.append(Grant(ticket, slot.id))
