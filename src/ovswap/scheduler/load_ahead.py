"""Load or wake the model that is likely to be next, where that is expected to save waiting."""

import math

from ovswap.scheduler.commands import LoadAheadOutcome, Prefetch
from ovswap.scheduler.guess import (
    MIN_PROBABILITY,
    URGENT_PROBABILITY,
    Guess,
    is_urgent,
    weigh_guess,
)
from ovswap.scheduler.slot import Slot, State
from ovswap.scheduler.step import Step

_PAUSE_SECONDS = 0.05
_MIN_PREFETCH_PROBABILITY = 0.05
_MAX_CANDIDATES = 3
_REVIEW_SECONDS = 120
_MISTAKES_BEFORE_BACK_OFF = 3
_MAX_BACK_OFF_REQUESTS = 64


class LoadAhead:
    """Loads or wakes the models that are predicted, and backs off while it keeps being wrong."""

    def __init__(self) -> None:
        self._pending: Guess | None = None
        """The guess whose victims are still leaving."""
        self._unscored: list[Slot] = []
        """Loaded ahead, and neither asked for nor evicted yet."""
        self._prefetched: set[Slot] = set()
        self._mistakes = 0
        self._requests_to_skip = 0
        self._is_paused = False
        self._last_event = -math.inf

    @property
    def is_evicting(self) -> bool:
        return self._pending is not None

    def note_request(self, now: float) -> None:
        self._requests_to_skip = max(0, self._requests_to_skip - 1)
        self._pending, self._is_paused, self._last_event = None, False, now
        self._prefetched.clear()

    def note_release(self, now: float) -> None:
        self._last_event = now

    def pause(self) -> None:
        """Pause until the next request, so as not to undo a deliberate load or eviction."""
        self._pending, self._is_paused = None, True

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
        queued = [slot for slot in step.slots if slot.waiting]
        # Of all that a request can wait for, a guess may overlap only a load for another device.
        must_hold = any(s.profile.on_cpu or s.state is not State.LOADING for s in queued)
        # A load would slow a reply on the CPU, but not one on a GPU. A wake only reads the disk.
        may_load = not (must_hold or any(s.running and s.profile.on_cpu for s in step.live))
        for slot in self._unscored:
            must_freeze = slot.state is State.LOADING and (
                not may_load or _is_in_the_way(step, slot, queued)
            )
            step.freeze(slot, frozen=must_freeze)
        is_changing = any(
            s.state is State.STOPPING or s.is_prewarming or s.is_loading_alone for s in step.live
        )
        if not step.limits.load_ahead or self._is_paused or must_hold:
            self._pending = None
        elif self._pending:
            self._evict_and_load(step, self._pending)
        elif not is_changing and step.is_due(self._last_event + _PAUSE_SECONDS):
            self._choose(step, may_load=may_load)

    def _choose(self, step: Step, *, may_load: bool) -> None:
        loads = step.load_seconds_left()
        slots = step.slots
        # Loads share the disk and the cores, so only an urgent guess does not take its turn. Nor
        # does it back off, since its own mistakes soon make it too unlikely to be urgent.
        if loads or self._requests_to_skip:
            slots = _urgent_slots(step, max(loads.values(), default=0))
        eligible = filter(_may_load_ahead, slots)
        probabilities = {s: step.prediction.probability(s.profile.name) for s in eligible}
        likely = [s for s in probabilities if probabilities[s] >= _MIN_PREFETCH_PROBABILITY]
        likely.sort(key=lambda slot: -step.prediction.demand(slot.profile.name))
        allowed = (s for s in likely if may_load or s.has_process)
        candidates = [s for s in allowed if probabilities[s] >= MIN_PROBABILITY][:_MAX_CANDIDATES]
        worthwhile = filter(None, (weigh_guess(step, slot, candidates) for slot in candidates))
        if top := max(worthwhile, key=lambda guess: guess.gain, default=None):
            self._evict_and_load(step, top)
        elif likely and not (loads or likely[0].has_process or likely[0] in self._prefetched):
            self._prefetched.add(likely[0])
            step.commands.append(Prefetch(likely[0].id))
        if probabilities and step.predictor.history.base_rates:
            step.is_due(min(step.predictor.next_change, step.now + _REVIEW_SECONDS))

    def _evict_and_load(self, step: Step, guess: Guess) -> None:
        slot, is_new = guess.slot, self._pending is None
        is_eligible = slot in step.slots and _may_load_ahead(slot)
        evictions = step.planner_for(slot).evictions() if is_eligible else None
        if evictions is None or (evictions and not is_new):
            self._pending = None
            return
        step.evict_all(evictions, f"{slot.profile.name} is expected next", slot.profile.name)
        self._pending = guess
        if slot.state is not State.STOPPING and step.planner_for(slot).fits_now():
            step.activate(slot, ahead_reason=guess.reason)
            slot.process.loaded_ahead, slot.last_used, self._pending = True, step.now, None
            self._unscored.append(slot)
            step.is_due(step.now + _PAUSE_SECONDS)  # Another may be worth bringing in too.


def _may_load_ahead(slot: Slot) -> bool:
    profile = slot.profile
    is_out = slot.state in (State.COLD, State.PARKED, State.PARKING) and slot.retired_at is None
    is_allowed = profile.may_load_unrequested and not profile.pinned
    return is_out and is_allowed and not (slot.was_evicted_on_request or slot.has_expired)


def _urgent_slots(step: Step, delay: float) -> list[Slot]:
    """Of thousands of models, only the few in clients' sequences have to be looked at."""
    if not (names := step.prediction.likely_in_sequence(URGENT_PROBABILITY)):
        return []
    in_sequence = (slot for slot in step.slots if slot.profile.name in names)
    return [slot for slot in in_sequence if is_urgent(step, slot, delay)]


def _is_in_the_way(step: Step, slot: Slot, queued: list[Slot]) -> bool:
    """Whether this load ahead has to give way to the loads that requests are waiting for."""
    if not queued:
        return False
    loads = step.load_seconds_left()
    return not is_urgent(step, slot, max(loads[each.profile.name] for each in queued))
