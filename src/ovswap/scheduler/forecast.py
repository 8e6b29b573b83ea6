"""Say which models will be asked for next, and when, from habits and each client's last step."""

import bisect
import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ovswap.scheduler.usage_history import PAUSES, UsageHistory

HORIZON = PAUSES[-1]

_STAY_PRIOR = 0.8
"""Each context also counts as this many cases of staying on the same model."""
_DEPTH = 4
_MIN_CHANCE = 0.04
_REQUEST_SECONDS = 1
_MAX_CLIENTS = 64


class Step(NamedTuple):
    """A request that a client may make, and those that may follow it."""

    model: str
    seconds: float
    """From now."""
    chance: float
    """Of the whole way to it."""
    following: list["Step"]


@dataclass
class _Client:
    path: tuple[str, ...]
    """Its last two models."""
    requests: Counter[str] = field(default_factory=Counter)
    """Those under way, by model."""
    idle_since: float = 0
    steps: list[Step] | None = None
    steps_made_at: float = 0
    steps_expire_at: float = 0


class Outlook:
    """The forecast as it stands at one moment."""

    def __init__(
        self, habits: UsageHistory, date: float, trees: list[tuple[list[Step], float]]
    ) -> None:
        """Each tree is one client's next steps, with the seconds since they were foreseen."""
        self._surprises = habits.surprises
        self._date = date
        self._trees = trees
        self._foreseen: dict[str, list[tuple[float, float]]] = {}
        for steps, age in trees:
            self._add_first_uses(steps, age, ())

    def demand(self, model: str) -> float:
        """About one over the seconds until it is next asked for."""
        foreseen = self._foreseen.get(model, ())
        return self._rate(model) + sum(chance / (seconds + 5) for seconds, chance in foreseen)

    def chance(self, model: str) -> float:
        """That it is asked for within the horizon."""
        foreseen = sum(chance for _, chance in self._foreseen.get(model, ()))
        return 1 - max(0, 1 - foreseen) * math.exp(-self._rate(model) * HORIZON)

    def race(self, models: Collection[str], horizon: float) -> Iterator[tuple[str, float, float]]:
        """The ways in which one of these can be asked for first: which, when, and how likely."""
        rates = {model: self._rate(model) for model in models}
        uses = [(s.seconds - age, s) for steps, age in self._trees for s in _first(steps, models)]
        left, before, total_rate = 1.0, 0.0, sum(rates.values())
        in_order: list[tuple[float, Step | None]] = [*sorted(uses, key=lambda use: use[0])]
        for seconds, step in [*in_order, (horizon, None)]:
            seconds = min(max(0, seconds), horizon)
            unforeseen = left * -math.expm1(-total_rate * (seconds - before))
            for model, rate in rates.items() if unforeseen else ():
                yield model, (before + seconds) / 2, unforeseen * rate / total_rate
            left, before = left - unforeseen, seconds
            if step is None or seconds >= horizon:
                return
            chance = min(left, step.chance * math.exp(-total_rate * seconds))
            yield step.model, seconds, chance
            left -= chance

    def _rate(self, model: str) -> float:
        return self._surprises[model].rate(self._date) if model in self._surprises else 0

    def _add_first_uses(self, steps: list[Step], age: float, earlier: tuple[str, ...]) -> None:
        for step in steps:
            if step.model not in earlier:
                use = max(0, step.seconds - age), step.chance
                self._foreseen.setdefault(step.model, []).append(use)
            self._add_first_uses(step.following, age, (*earlier, step.model))


class Forecast:
    """Follows each client from model to model, and learns from it."""

    def __init__(self) -> None:
        self.habits = UsageHistory()
        self.date_offset = 0.0
        """What turns the scheduler's clock into the calendar's."""
        self.requests_seen = 0
        self._clients: dict[str, _Client] = {}

    def began(self, name: str, model: str, now: float) -> None:
        self._end_sessions(now)
        client = self._clients[name] = self._clients.pop(name, _Client(()))
        if not client.requests[model]:  # Requests side by side are one step.
            self.requests_seen += 1
            foreseen = 0.0
            if client.path:
                if successors := self.habits.after(name, client.path):
                    foreseen = sum(successors.by_model.get(model, ())) / (
                        successors.total + _STAY_PRIOR
                    )
                pause = 0 if client.requests else now - client.idle_since
                self.habits.note_step(name, client.path, model, pause)
            self.habits.note_surprise(model, 1 - foreseen, now + self.date_offset)
            client.path, client.steps = (*client.path[-1:], model), None
        client.requests[model] += 1
        if len(self._clients) > _MAX_CLIENTS:
            del self._clients[next(iter(self._clients))]

    def ended(self, name: str, model: str, now: float) -> None:
        if client := self._clients.get(name):
            client.requests -= Counter([model])
            client.idle_since, client.steps = now, None

    def forget(self) -> None:
        self.habits = UsageHistory()
        self._clients.clear()

    def outlook(self, now: float) -> Outlook:
        self._end_sessions(now)
        trees = []
        for name, client in self._clients.items():
            if client.steps is None or now >= client.steps_expire_at:
                idle = 0 if client.requests else now - client.idle_since
                client.steps = self._steps(name, client.path, idle, 0, 1, _DEPTH)
                client.steps_made_at, client.steps_expire_at = now, math.inf
                if client.steps and not client.requests:
                    client.steps_expire_at = (
                        client.idle_since + PAUSES[bisect.bisect(PAUSES, idle)] + 1e-3
                    )
            trees.append((client.steps, 0 if client.requests else now - client.steps_made_at))
        return Outlook(self.habits, now + self.date_offset, trees)

    @property
    def next_change(self) -> float:
        """When the last outlook is outdated, because a client's silence rules something out."""
        return min((each.steps_expire_at for each in self._clients.values()), default=math.inf)

    def _end_sessions(self, now: float) -> None:
        for name, client in list(self._clients.items()):
            if not client.requests and now - client.idle_since >= HORIZON:
                self.habits.note_step(name, client.path, None, HORIZON)
                del self._clients[name]

    def _steps(
        self, name: str, path: tuple[str, ...], idle: float, start: float, chance: float, depth: int
    ) -> list[Step]:
        """What may follow `path`, given that nothing has for `idle` seconds."""
        if not depth or not (successors := self.habits.after(name, path)):
            return []
        first = bisect.bisect(PAUSES, idle)
        waits = [max(idle, 0.75 * end) - idle for end in PAUSES[first:]]
        ruled_out = sum(sum(counts[:first]) for counts in successors.by_model.values())
        scale = chance / (successors.total - ruled_out + _STAY_PRIOR)
        options = {}
        for model, counts in successors.by_model.items():
            if (count := sum(counts[first:])) * scale >= _MIN_CHANCE:
                options[model] = count, _median(waits, counts[first:])
        if options:
            count, wait = options.get(path[-1]) or (0, min(w for _, w in options.values()))
            options[path[-1]] = count + _STAY_PRIOR, wait
        steps = []
        for model, (count, wait) in options.items():
            at, own = start + wait, count * scale
            following = self._steps(
                name, (path[-1], model), 0, at + _REQUEST_SECONDS, own, depth - 1
            )
            steps.append(Step(model, at, own, following))
        return steps


def _first(steps: list[Step], models: Collection[str]) -> Iterator[Step]:
    for step in steps:
        yield from [step] if step.model in models else _first(step.following, models)


def _median(values: list[float], weights: list[float]) -> float:
    left = sum(weights) / 2
    return next(
        value for value, weight in zip(values, weights, strict=True) if (left := left - weight) <= 0
    )
