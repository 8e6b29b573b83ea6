"""Weigh one load ahead: the wait that it would save, against the wait that it would cause."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ovswap.scheduler.eviction import Evictions
from ovswap.scheduler.predictor import HORIZON
from ovswap.scheduler.slot import EvictionMode, Slot, State
from ovswap.scheduler.step import Step

MIN_PROBABILITY = 0.1
"""Of a request within the horizon. Even a model that is used daily seldom reaches 0.25."""
URGENT_PROBABILITY = 0.75
"""A guess this likely is work that has to be done anyway."""
_MARGIN = 3
"""The wait saved must be this many times the wait caused, since a load costs energy too."""


class Guess(NamedTuple):
    """A model that is worth loading or waking before it is asked for."""

    gain: float
    """The seconds of waiting that it is expected to save, less those that it would cause."""
    slot: Slot
    reason: str


def weigh_guess(step: Step, slot: Slot, candidates: Iterable[Slot]) -> Guess | None:
    """None if bringing the model in now does not pay, or would displace a likelier one."""
    planner = step.planner_for(slot)
    evictions = planner.evictions()
    if evictions is None or not all(map(_may_displace, evictions)):
        return None
    name = slot.profile.name
    # Nothing is saved if a victim, or a model that would evict this one again, is asked for first.
    others = (other for other in candidates if other is not slot)
    rivals = [*evictions, *(other for other in others if not planner.can_coexist_with(other))]
    names = [each.profile.name for each in (slot, *rivals)]
    own_cost = seconds_to_bring_in(slot)
    probability = saved = caused = moment = 0.0
    horizon = HORIZON if slot.ttl is None else min(HORIZON, slot.ttl)
    for model, seconds, share in step.prediction.first_requested(names, horizon):
        if model == name:
            probability, moment = probability + share, moment + share * seconds
            saved += share * min(own_cost, seconds + 1)
    if probability < MIN_PROBABILITY:
        return None
    # An early eviction costs time only if its victim is asked for before this model. Several
    # victims can be, so each is compared with this model alone.
    for victim, cost in _costs_of_coming_back(step, evictions).items():
        first: dict[str, float] = defaultdict(float)
        for model, _, share in step.prediction.first_requested([name, victim], HORIZON):
            first[model] += share
        if first[victim] > first[name]:
            return None
        caused += first[victim] * cost
    if saved < (1 if is_urgent(step, slot) else _MARGIN) * caused:
        return None
    reason = f"{probability:.0%} likely, in about {moment / probability:.0f} s"
    return Guess(saved - caused, slot, reason)


def is_urgent(step: Step, slot: Slot, delay: float = 0) -> bool:
    """Whether a client is all but sure to go on to the model before it could be ready, if it
    started to come in after `delay` seconds."""
    ready_in = delay + seconds_to_bring_in(slot)
    probability = step.prediction.probability_in_sequence(slot.profile.name, ready_in)
    return probability >= URGENT_PROBABILITY


def seconds_to_bring_in(slot: Slot) -> float:
    is_parked = slot.state in (State.PARKED, State.PARKING)
    return slot.wake_seconds if is_parked else slot.profile.load_seconds


def _may_displace(victim: Slot) -> bool:
    return not (victim.running or victim.eviction_request or victim.state is State.LOADING)


def _costs_of_coming_back(step: Step, evictions: Evictions) -> dict[str, float]:
    """By name, how much longer the next request would wait for each model that is displaced.

    Parking takes disk. Where that is short, parked models are unloaded, or else the victims are.
    """
    to_park = [victim for victim, mode in evictions.items() if mode is EvictionMode.PARK]
    unloaded = [victim for victim in evictions if victim not in to_park]
    unloaded += [parked for victim in to_park for parked in step.disk_victims(victim) or ()]
    displaced = {*to_park, *unloaded}
    disk = sum(other.process.disk for other in step.live if other not in displaced)
    if disk + sum(victim.profile.spill_bytes for victim in to_park) > step.limits.disk_budget:
        unloaded += to_park
    costs = {victim.profile.name: victim.wake_seconds for victim in to_park}
    for victim in unloaded:
        wait_now = 0 if victim.is_active else victim.wake_seconds
        costs[victim.profile.name] = max(0, victim.profile.load_seconds - wait_now)
    return costs
