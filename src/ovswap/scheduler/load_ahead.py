"""Bring in the model that is likely to be next, where that is expected to save waiting."""

import math
from typing import NamedTuple

from ovswap.scheduler.commands import LoadAheadOutcome, Prefetch
from ovswap.scheduler.forecast import HORIZON
from ovswap.scheduler.room import Evictions, Exit
from ovswap.scheduler.slot import Slot, State
from ovswap.scheduler.turn import Turn

_LULL_SECONDS = 0.05
_MARGIN = 3
"""How many times the wait saved must be the wait caused. A guess costs energy too."""
_MIN_CHANCE, _MIN_CHANCE_TO_PREFETCH = 0.1, 0.05
"""Of a request within the horizon. Even a daily habit seldom reaches a quarter beforehand."""
_CANDIDATES = 3
_REVIEW_SECONDS = 120
_FREE_MISTAKES = 3
_LONGEST_REST = 64


class _Guess(NamedTuple):
    gain: float
    slot: Slot
    reason: str


class LoadAhead:
    """Makes one guess at a time, follows it up, and rests when its guesses keep being wrong."""

    def __init__(self) -> None:
        self._intended: _Guess | None = None
        """A guess whose victims are still leaving."""
        self._unsettled: list[Slot] = []
        self._prefetched: set[Slot] = set()
        self._mistakes = 0
        self._requests_to_sit_out = 0
        self._last_event = -math.inf

    @property
    def is_making_room(self) -> bool:
        return self._intended is not None

    def note_request(self, now: float) -> None:
        self._requests_to_sit_out = max(0, self._requests_to_sit_out - 1)
        self._intended, self._last_event = None, now
        self._prefetched.clear()

    def note_release(self, now: float) -> None:
        self._last_event = now

    def hold_off(self) -> None:
        """Someone has chosen what is in memory, so leave it so until the next request."""
        self._intended, self._requests_to_sit_out = None, max(1, self._requests_to_sit_out)

    def settle(self, turn: Turn) -> None:
        """A guess is right once its model is asked for, and wrong if that leaves first."""
        for slot in [each for each in self._unsettled if each.waiting or not each.is_active]:
            was_right = bool(slot.waiting) and slot.is_active
            self._unsettled.remove(slot)
            slot.process.guessed = False
            turn.commands.append(LoadAheadOutcome(slot.id, was_right))
            self._mistakes = 0 if was_right else self._mistakes + 1
            if was_right:
                turn.freeze(slot, frozen=False)
            elif self._mistakes >= _FREE_MISTAKES:
                rest = 4 << min(self._mistakes - _FREE_MISTAKES, 10)
                self._requests_to_sit_out = min(rest, _LONGEST_REST)

    def act(self, turn: Turn) -> None:
        is_awaited = any(slot.waiting for slot in turn.slots)
        is_changing = any(slot.state in (State.LOADING, State.STOPPING) for slot in turn.live)
        # A load takes the CPU, which a reply on a GPU does not miss. A wake only reads the disk.
        may_load = not (is_awaited or any(s.running and s.profile.on_cpu for s in turn.live))
        for slot in self._unsettled:
            turn.freeze(slot, frozen=slot.state is State.LOADING and not may_load)
        if not turn.limits.load_ahead or self._requests_to_sit_out or is_awaited:
            self._intended = None
        elif self._intended:
            self._proceed(turn, self._intended)
        elif not is_changing and turn.is_due(self._last_event + _LULL_SECONDS):
            self._look(turn, may_load=may_load)

    def _look(self, turn: Turn, *, may_load: bool) -> None:
        chances = {s: turn.outlook.chance(s.profile.name) for s in turn.slots if _may_guess(s)}
        likely = [slot for slot, chance in chances.items() if chance >= _MIN_CHANCE_TO_PREFETCH]
        likely.sort(key=lambda slot: -turn.outlook.demand(slot.profile.name))
        ready = [s for s in likely if chances[s] >= _MIN_CHANCE and (may_load or s.has_process)]
        candidates = ready[:_CANDIDATES]
        guesses = filter(None, (_weigh(turn, slot, candidates) for slot in candidates))
        if best := max(guesses, key=lambda guess: guess.gain, default=None):
            self._proceed(turn, best)
        elif likely and not (likely[0].has_process or likely[0] in self._prefetched):
            self._prefetched.add(likely[0])
            turn.commands.append(Prefetch(likely[0].id))
        if chances and turn.forecast.habits.surprises:
            turn.is_due(min(turn.forecast.next_change, turn.now + _REVIEW_SECONDS))

    def _proceed(self, turn: Turn, guess: _Guess) -> None:
        slot, is_new = guess.slot, self._intended is None
        evictions = (
            turn.room_for(slot).evictions() if slot in turn.slots and _may_guess(slot) else None
        )
        if evictions is None or (evictions and not is_new):
            self._intended = None
            return
        for victim, how in evictions.items():
            turn.evict(victim, how, f"{slot.profile.name} is expected next", slot.profile.name)
        self._intended = guess
        if slot.state is not State.STOPPING and turn.room_for(slot).is_free():
            turn.bring_in(slot, expectation=guess.reason)
            slot.process.guessed, slot.last_used, self._intended = True, turn.now, None
            self._unsettled.append(slot)
            if slot.state is State.RESIDENT:
                turn.is_due(turn.now + _LULL_SECONDS)  # Another may be worth waking too.


def _may_guess(slot: Slot) -> bool:
    profile = slot.profile
    is_out = slot.state in (State.COLD, State.PARKED, State.PARKING) and slot.retired_at is None
    is_ours = profile.prewarms and not profile.pinned
    return is_out and is_ours and not (slot.was_dismissed or slot.has_expired)


def _weigh(turn: Turn, slot: Slot, candidates: list[Slot]) -> _Guess | None:
    """A victim would have to leave when the request came, so it harms only one that comes first."""
    room = turn.room_for(slot)
    evictions = room.evictions()
    if evictions is None or not _are_unused(evictions):
        return None
    name = slot.profile.name
    # A guess saves nothing if a model that would throw it out again is asked for first.
    rivals = [s.profile.name for s in candidates if s is not slot and not room.can_share_with(s)]
    costs = dict.fromkeys(rivals, 0.0) | {
        victim.profile.name: victim.wake_seconds
        if how is Exit.PARK
        else victim.profile.load_seconds
        for victim, how in evictions.items()
    }
    own_cost = slot.wake_seconds if slot.has_process else slot.profile.load_seconds
    chance = saved = caused = moment = 0.0
    for model, seconds, share in turn.outlook.race(
        {name: 0, **costs}, HORIZON if slot.ttl is None else min(HORIZON, slot.ttl)
    ):
        if model == name:
            chance, moment = chance + share, moment + share * seconds
            saved += share * min(own_cost, seconds + 1)
        else:
            caused += share * costs[model]
    if chance < _MIN_CHANCE or saved < _MARGIN * caused:
        return None
    return _Guess(saved - caused, slot, f"{chance:.0%} likely, in about {moment / chance:.0f} s")


def _are_unused(evictions: Evictions) -> bool:
    return not any(victim.running or victim.dismissal for victim in evictions)
