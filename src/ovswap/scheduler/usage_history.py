"""What has been learned about the use of models. It holds names, counts and times, no prompts."""

import bisect
import math
from dataclasses import dataclass, field

PAUSES = tuple(2.0**power for power in range(-2, 11))
"""The upper bounds of a histogram of pauses, in seconds. A longer pause ends a session."""
ANYONE = ""

_DECAY = 0.95
_MAX_SUCCESSORS = 8
_MAX_CONTEXTS = 2048
_MAX_MODELS = 2048
_MIN_SAMPLES = 2.5

_DAY, _PERIODS = 86400, 24
_PERIOD = _DAY / _PERIODS
_SHORT, _MEDIUM, _WEEK = 30, 3600, 7 * _DAY
_SHORT_SHARE, _MEDIUM_SHARE, _DAILY_SHARE = 0.3, 0.3, 0.8


@dataclass
class TransitionCounts:
    """Which models followed one context, as counts that decay. The field names are stored."""

    total: float = 0
    """Includes the times that nothing followed."""
    by_model: dict[str, list[float]] = field(default_factory=dict)
    """For each of `PAUSES`."""

    def add(self, model: str | None, pause: float) -> None:
        self.total = self.total * _DECAY + 1
        for counts in self.by_model.values():
            counts[:] = [count * _DECAY for count in counts]
        if model is not None:
            if model not in self.by_model and len(self.by_model) >= _MAX_SUCCESSORS:
                del self.by_model[min(self.by_model, key=lambda each: sum(self.by_model[each]))]
            counts = self.by_model.setdefault(model, [0.0] * len(PAUSES))
            counts[bisect.bisect_left(PAUSES, pause)] += 1


@dataclass
class BaseRate:
    """The rate of a model's unpredicted requests, at three time scales. Field names are stored."""

    first_at: float
    last_at: float
    moment: float = 0
    a_while: float = 0
    by_period: list[float] = field(default_factory=lambda: [0.0] * _PERIODS)
    """By the hour of the day, over about a week."""

    def add(self, weight: float, now: float) -> None:
        age, self.last_at = max(0, now - self.last_at), now
        self.moment = self.moment * math.exp(-age / _SHORT) + weight
        self.a_while = self.a_while * math.exp(-age / _MEDIUM) + weight
        decay = math.exp(-age / _WEEK)
        self.by_period = [count * decay for count in self.by_period]
        period, share = divmod(now / _PERIOD, 1)
        self.by_period[int(period) % _PERIODS] += weight * (1 - share)
        self.by_period[int(period + 1) % _PERIODS] += weight * share

    def rate(self, now: float) -> float:
        """How many more to expect in a second."""
        age = max(0, now - self.last_at)
        period, share = divmod(now / _PERIOD, 1)
        at_this_hour = self.by_period[int(period) % _PERIODS] * (1 - share)
        at_this_hour += self.by_period[int(period + 1) % _PERIODS] * share
        days = max(1, _WEEK / _DAY * -math.expm1(-max(0, now - self.first_at) / _WEEK))
        return (
            _SHORT_SHARE * self.moment * math.exp(-age / _SHORT) / _SHORT
            + _MEDIUM_SHARE * self.a_while * math.exp(-age / _MEDIUM) / _MEDIUM
            + _DAILY_SHARE * at_this_hour * math.exp(-age / _WEEK) / days / _PERIOD
        )


@dataclass
class UsageHistory:
    """What predictions are made from. Times are the wall clock's, so they outlast a restart."""

    transitions: dict[tuple[str, ...], TransitionCounts] = field(default_factory=dict)
    """By a client, or `ANYONE`, and its last one or two models. The stalest comes first."""
    base_rates: dict[str, BaseRate] = field(default_factory=dict)

    def after(self, client: str, path: tuple[str, ...]) -> TransitionCounts | None:
        """What followed the most specific context that has been seen often enough."""
        found = None
        for context in _contexts(client, path):
            found = self.transitions.get(context, found)
            if found and found.total >= _MIN_SAMPLES:
                break
        return found

    def note_transition(
        self, client: str, path: tuple[str, ...], model: str | None, pause: float
    ) -> None:
        for context in _contexts(client, path):
            self.transitions[context] = self.transitions.pop(context, TransitionCounts())
            self.transitions[context].add(model, pause)
        while len(self.transitions) > _MAX_CONTEXTS:
            del self.transitions[next(iter(self.transitions))]

    def note_unpredicted(self, model: str, weight: float, now: float) -> None:
        self.base_rates[model] = self.base_rates.pop(model, BaseRate(now, now))
        self.base_rates[model].add(weight, now)
        if len(self.base_rates) > _MAX_MODELS:
            del self.base_rates[next(iter(self.base_rates))]

    def is_valid(self) -> bool:
        """Whether counts that were read from a file can be computed with."""
        rows = [(c, len(PAUSES)) for s in self.transitions.values() for c in s.by_model.values()]
        for each in self.base_rates.values():
            rows += [(each.by_period, _PERIODS), ([each.moment, each.a_while], 2)]
            rows.append(([each.first_at, each.last_at], 2))
        in_range = all(len(row) == size and 0 <= min(row) <= max(row) < 1e12 for row, size in rows)
        return in_range and all(
            sum(map(sum, each.by_model.values())) <= each.total + 1e-6 <= 1 / (1 - _DECAY) + 1
            for each in self.transitions.values()
        )


def _contexts(client: str, path: tuple[str, ...]) -> list[tuple[str, ...]]:
    both = ((who, *path[-length:]) for who in (client, ANYONE) for length in (2, 1))
    return list(dict.fromkeys(both))
