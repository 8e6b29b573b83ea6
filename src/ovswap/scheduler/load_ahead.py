"""Load or wake the model that is likely to be next, where that is expected to save waiting."""

import math
from typing import NamedTuple

from ovswap.scheduler.commands import LoadAheadOutcome, Prefetch
from ovswap.scheduler.predictor import HORIZON
from ovswap.scheduler.slot import EvictionMode, Slot, State
from ovswap.scheduler.step import Step

_PAUSE_SECONDS = 0.05
_MARGIN = 3
"""The wait saved must be this many times the wait caused, since a load costs energy too."""
_MIN_PROBABILITY, _MIN_PREFETCH_PROBABILITY = 0.1, 0.05
"""Of a request within the horizon. Even a model that is used daily seldom reaches 0.25."""
_MAX_CANDIDATES = 3
_REVIEW_SECONDS = 120
_MISTAKES_BEFORE_BACK_OFF = 3
_MAX_BACK_OFF_REQUESTS = 64


class _Candidate(NamedTuple):
    gain: float
    slot: Slot
    reason: str


class LoadAhead:
    """Loads or wakes one predicted model at a time, and backs off while it keeps being wrong."""

    def __init__(self) -> None:
        self._pending: _Candidate | None = None
        """The candidate whose victims are still leaving."""
        self._unscored: list[Slot] = []
        """Loaded ahead, and neither asked for nor evicted yet."""
        self._prefetched: set[Slot] = set()
        self._mistakes = 0
        self._requests_to_skip = 0
        self._last_event = -math.inf

    @property
    def is_evicting(self) -> bool:
        return self._pending is not None

    def note_request(self, now: float) -> None:
        self._requests_to_skip = max(0, self._requests_to_skip - 1)
        self._pending, self._last_event = None, now
        self._prefetched.clear()

    def note_release(self, now: float) -> None:
        self._last_event = now

    def pause(self) -> None:
        """Pause until the next request, so as not to undo a deliberate load or eviction."""
        self._pending, self._requests_to_skip = None, max(1, self._requests_to_skip)

    def score_outcomes(self, step: Step) -> None:
        """Score the loads ahead: right once the model is asked for, wrong if it leaves first."""
        for slot in [each for each in self._unscored if each.waiting or not each.is_active]:
            was_right = bool(slot.waiting) and slot.is_active
            self._unscored.remove(slot)
            slot.process.loaded_ahead = False
            step.commands.append(LoadAheadOutcome(slot.id, was_right))
            self._mistakes = 0 if was_right else self._mistakes + 1
            if was_right:
                step.freeze(slot, frozen=False)
            elif self._mistakes >= _MISTAKES_BEFORE_BACK_OFF:
                back_off = 4 << min(self._mistakes - _MISTAKES_BEFORE_BACK_OFF, 10)
                self._requests_to_skip = min(back_off, _MAX_BACK_OFF_REQUESTS)

    def act(self, step: Step) -> None:
        has_waiting = any(slot.waiting for slot in step.slots)
        is_changing = any(slot.state in (State.LOADING, State.STOPPING) for slot in step.live)
        # A load would slow a reply on the CPU, but not one on a GPU. A wake only reads the disk.
        may_load = not (has_waiting or any(s.running and s.profile.on_cpu for s in step.live))
        for slot in self._unscored:
            step.freeze(slot, frozen=slot.state is State.LOADING and not may_load)
        if not step.limits.load_ahead or self._requests_to_skip or has_waiting:
            self._pending = None
        elif self._pending:
            self._evict_and_load(step, self._pending)
        elif not is_changing and step.is_due(self._last_event + _PAUSE_SECONDS):
            self._choose(step, may_load=may_load)

    def _choose(self, step: Step, *, may_load: bool) -> None:
        eligible = filter(_may_load_ahead, step.slots)
        probabilities = {s: step.prediction.probability(s.profile.name) for s in eligible}
        likely = [s for s in probabilities if probabilities[s] >= _MIN_PREFETCH_PROBABILITY]
        likely.sort(key=lambda slot: -step.prediction.demand(slot.profile.name))
        allowed = (s for s in likely if may_load or s.has_process)
        candidates = [s for s in allowed if probabilities[s] >= _MIN_PROBABILITY][:_MAX_CANDIDATES]
        worthwhile = filter(None, (_estimate_gain(step, slot, candidates) for slot in candidates))
        if top := max(worthwhile, key=lambda candidate: candidate.gain, default=None):
            self._evict_and_load(step, top)
        elif likely and not (likely[0].has_process or likely[0] in self._prefetched):
            self._prefetched.add(likely[0])
            step.commands.append(Prefetch(likely[0].id))
        if probabilities and step.predictor.history.base_rates:
            step.is_due(min(step.predictor.next_change, step.now + _REVIEW_SECONDS))

    def _evict_and_load(self, step: Step, candidate: _Candidate) -> None:
        slot, is_new = candidate.slot, self._pending is None
        is_eligible = slot in step.slots and _may_load_ahead(slot)
        evictions = step.planner_for(slot).evictions() if is_eligible else None
        if evictions is None or (evictions and not is_new):
            self._pending = None
            return
        step.evict_all(evictions, f"{slot.profile.name} is expected next", slot.profile.name)
        self._pending = candidate
        if slot.state is not State.STOPPING and step.planner_for(slot).fits_now():
            step.activate(slot, ahead_reason=candidate.reason)
            slot.process.loaded_ahead, slot.last_used, self._pending = True, step.now, None
            self._unscored.append(slot)
            if slot.state is State.RESIDENT:
                step.is_due(step.now + _PAUSE_SECONDS)  # Another may be worth waking too.


def _may_load_ahead(slot: Slot) -> bool:
    profile = slot.profile
    is_out = slot.state in (State.COLD, State.PARKED, State.PARKING) and slot.retired_at is None
    is_allowed = profile.may_load_unrequested and not profile.pinned
    return is_out and is_allowed and not (slot.was_evicted_on_request or slot.has_expired)


def _estimate_gain(step: Step, slot: Slot, candidates: list[Slot]) -> _Candidate | None:
    """Estimate the wait that loading this model now would save and cause. None if it does not pay.

    An early eviction costs time only if the evicted model is asked for before this one.
    """
    planner = step.planner_for(slot)
    evictions = planner.evictions()
    if evictions is None or any(victim.running or victim.eviction_request for victim in evictions):
        return None
    name = slot.profile.name
    # Nothing is saved if a model that would evict this one again is asked for first.
    others = (s for s in candidates if s is not slot)
    costs = {s.profile.name: 0.0 for s in others if not planner.can_coexist_with(s)}
    for victim, mode in evictions.items():
        parks = mode is EvictionMode.PARK
        costs[victim.profile.name] = victim.wake_seconds if parks else victim.profile.load_seconds
    own_cost = slot.wake_seconds if slot.has_process else slot.profile.load_seconds
    probability = saved = caused = moment = 0.0
    horizon = HORIZON if slot.ttl is None else min(HORIZON, slot.ttl)
    for model, seconds, share in step.prediction.first_requested({name: 0, **costs}, horizon):
        if model == name:
            probability, moment = probability + share, moment + share * seconds
            saved += share * min(own_cost, seconds + 1)
        else:
            caused += share * costs[model]
    if probability < _MIN_PROBABILITY or saved < _MARGIN * caused:
        return None
    reason = f"{probability:.0%} likely, in about {moment / probability:.0f} s"
    return _Candidate(saved - caused, slot, reason)
