"""Evictions that make way for no request: a client's order, `ttl`, retirement, and limits."""

import math

from ovswap.scheduler.commands import EvictionDone
from ovswap.scheduler.commit_limit import over_commit_budget
from ovswap.scheduler.slot import HOST, RETIRED_PERMANENTLY, Slot, State
from ovswap.scheduler.step import Step

RETIRED_SECONDS = 600
"""How long a model that left the config stays parked, in case it comes back."""


def evict_as_due(step: Step) -> None:
    for slot in step.slots:
        if slot.eviction_request:
            _evict_as_requested(step, slot)
        elif slot.retired_at is not None:
            _retire(step, slot, slot.retired_at)
        elif slot.ttl is not None and slot.is_idle and step.is_due(slot.last_used + slot.ttl):
            slot.has_expired = True
            step.evict(slot, f"idle for {slot.ttl:g} s")
    for pool, budget in step.limits.budgets.items():
        _enforce_budget(step, [s for s in step.live if s.profile.pool == pool], budget)
    if step.limits.max_resident is not None:
        _enforce_max_resident(step, step.limits.max_resident)
    if step.limits.commit_budget < math.inf:
        for slot in over_commit_budget(step.live, {}, step.limits.commit_budget, step.staleness):
            if not slot.waiting:  # Its wake will make room, and is quicker than a load.
                step.stop(slot, "the system is near its commit limit")


def evict_for_memory_pressure(step: Step) -> list[Slot]:
    """The machine is short of memory, whatever the budget says. Gives the paged models that it has
    stopped. They may well be the cause, so others stay until those have gone."""
    movable = [slot for slot in step.live if not slot.profile.pinned and not slot.waiting]
    paged = [slot for slot in movable if slot.is_paged]
    stopped = [slot for slot in paged if slot.state is not State.STOPPING]
    unused = [
        s for s in movable if s.profile.pool == HOST and (s.is_idle or s.is_loading_unrequested)
    ]
    for slot in stopped if paged else unused:
        (step.stop if slot.profile.paging else step.evict)(slot, "the machine is short of memory")
    return stopped


def _evict_as_requested(step: Step, slot: Slot) -> None:
    assert slot.eviction_request is not None
    unload = slot.eviction_request.unload
    if not slot.has_process or (slot.state is State.PARKED and not unload):
        slot.eviction_request = None
        step.commands.append(EvictionDone(slot.id))
        return
    if slot.state is State.STOPPING or (slot.state is not State.RESIDENT and not unload):
        return
    must_serve = slot.waiting and (slot.state is State.LOADING or slot.process.must_serve_queue)
    if not (slot.running or must_serve) or step.is_due(slot.eviction_request.deadline):
        (step.stop if unload else step.evict)(slot, "asked for by a client")


def _retire(step: Step, slot: Slot, since: float) -> None:
    if slot.is_idle or (slot.state is State.LOADING and not slot.waiting):
        if since == RETIRED_PERMANENTLY:
            step.stop(slot, "newer files have replaced it")
        else:
            step.evict(slot, "no longer configured")
    elif slot.state is State.PARKED and not slot.waiting and step.is_due(since + RETIRED_SECONDS):
        step.stop(slot, "no longer configured")


def _enforce_budget(step: Step, slots: list[Slot], budget: int) -> None:
    """A measurement can exceed its estimate, and a reload can lower the budget."""
    while sum(slot.settled_bytes for slot in slots) > budget:
        movable = [slot for slot in slots if not slot.profile.pinned and not slot.waiting]
        idle = [slot for slot in movable if slot.is_idle]
        parked = [slot for slot in movable if slot.state is State.PARKED]
        if not idle and not parked:
            return
        victim = max(idle or parked, key=step.staleness)
        (step.evict if idle else step.stop)(victim, "over the memory budget")


def _enforce_max_resident(step: Step, max_resident: int) -> None:
    counted = [slot for slot in step.live if slot.is_active and slot.counts_as_resident]
    if (excess := len(counted) - max_resident) > 0:
        idle = sorted((slot for slot in counted if slot.is_idle), key=step.staleness, reverse=True)
        for slot in idle[:excess]:
            step.evict(slot, "over maxResident")
