"""Predict which models will be asked for and when, from history and clients' last requests."""

import bisect
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ovswap.scheduler.usage_history import PAUSES, UsageHistory

HORIZON = PAUSES[-1]

_STAY_PRIOR = 0.8
"""Each context also counts as this many cases of staying on the same model."""
_MAX_DEPTH = 4
_MIN_PROBABILITY = 0.04
_REQUEST_SECONDS = 1
_MAX_CLIENTS = 64


class PredictedRequest(NamedTuple):
    """A request that a client may make, and those that may follow it."""

    model: str
    seconds: float
    """From now."""
    probability: float
    """Of the whole sequence of requests that ends in this one."""
    following: "Tree"


Tree = list[PredictedRequest]


@dataclass
class _Client:
    path: tuple[str, ...]
    """Its last two models."""
    requests: Counter[str] = field(default_factory=Counter)
    """Those under way, by model."""
    idle_since: float = 0
    tree: Tree | None = None
    predicted_at: float = 0
    expires_at: float = 0


class Prediction:
    """The requests that are expected at one moment: clients' sequences, plus base rates."""

    def __init__(self, history: UsageHistory, date: float, trees: list[tuple[Tree, float]]) -> None:
        """Each tree is one client's next requests, with the seconds to take off their times."""
        self._base_rates = history.base_rates
        self._date = date
        self._trees = trees
        self._first_uses: dict[str, list[tuple[float, float]]] = {}
        for tree, age in trees:
            self._add_first_uses(tree, age, ())

    def demand(self, model: str) -> float:
        """About one over the seconds until it is next asked for."""
        predicted = self._first_uses.get(model, ())
        return self._rate(model) + sum(share / (seconds + 5) for seconds, share in predicted)

    def probability(self, model: str) -> float:
        """That it is asked for within the horizon."""
        predicted = sum(probability for _, probability in self._first_uses.get(model, ()))
        return 1 - max(0, 1 - predicted) * math.exp(-self._rate(model) * HORIZON)

    def likely_in_sequence(self, probability: float) -> set[str]:
        """The models that a client goes on to, at any time, with at least this probability."""
        return {
            model
            for model in self._first_uses
            if self.probability_in_sequence(model, math.inf) >= probability
        }

    def probability_in_sequence(self, model: str, seconds: float) -> float:
        """That a client goes on to it within `seconds`. Base rates are left out."""
        return min(1, sum(share for at, share in self._first_uses.get(model, ()) if at <= seconds))

    def first_requested(
        self, models: Collection[str], horizon: float
    ) -> Iterator[tuple[str, float, float]]:
        """The ways in which one of `models` can be asked for first: which, when, how likely."""
        rates = {model: self._rate(model) for model in models}
        uses: list[tuple[float, PredictedRequest | None]] = [
            (s.seconds - age, s) for tree, age in self._trees for s in _first(tree, models)
        ]
        left, before, total_rate = 1.0, 0.0, sum(rates.values())
        for seconds, node in [*sorted(uses, key=lambda use: use[0]), (horizon, None)]:
            seconds = min(max(0, seconds), horizon)
            by_base_rate = left * -math.expm1(-total_rate * (seconds - before))
            for model, rate in rates.items() if by_base_rate else ():
                yield model, (before + seconds) / 2, by_base_rate * rate / total_rate
            left, before = left - by_base_rate, seconds
            if node is None or seconds >= horizon:
                return
            probability = min(left, node.probability * math.exp(-total_rate * seconds))
            yield node.model, seconds, probability
            left -= probability

    def _rate(self, model: str) -> float:
        return self._base_rates[model].rate(self._date) if model in self._base_rates else 0

    def _add_first_uses(self, tree: Tree, age: float, earlier: tuple[str, ...]) -> None:
        for node in tree:
            if node.model not in earlier:
                use = max(0, node.seconds - age), node.probability
                self._first_uses.setdefault(node.model, []).append(use)
            self._add_first_uses(node.following, age, (*earlier, node.model))


class Predictor:
    """Records each client's moves from model to model, and predicts its next ones."""

    def __init__(self) -> None:
        self.history = UsageHistory()
        self.wall_clock_offset = 0.0
        """Added to the scheduler's monotonic clock, it gives the wall clock."""
        self.requests_seen = 0
        self._clients: dict[str, _Client] = {}

    def note_request(self, name: str, model: str, now: float) -> None:
        self._end_sessions(now)
        client = self._clients[name] = self._clients.pop(name, _Client(()))
        if not client.requests[model]:  # Concurrent requests count as one.
            self.requests_seen += 1
            predicted = 0.0
            if client.path:
                if transitions := self.history.after(name, client.path):
                    count = sum(transitions.by_model.get(model, ()))
                    predicted = count / (transitions.total + _STAY_PRIOR)
                pause = 0 if client.requests else now - client.idle_since
                self.history.note_transition(name, client.path, model, pause)
            self.history.note_unpredicted(model, 1 - predicted, now + self.wall_clock_offset)
            client.path, client.tree = (*client.path[-1:], model), None
        client.requests[model] += 1
        if len(self._clients) > _MAX_CLIENTS:
            del self._clients[next(iter(self._clients))]

    def note_release(self, name: str, model: str, now: float) -> None:
        if client := self._clients.get(name):
            client.requests -= Counter([model])
            client.idle_since, client.tree = now, None

    def forget(self) -> None:
        self.history = UsageHistory()
        self._clients.clear()

    def prediction(self, now: float, load_seconds_left: Mapping[str, float]) -> Prediction:
        """A client that waits for a load is expected to make its next requests that much later."""
        self._end_sessions(now)
        trees = []
        for name, client in self._clients.items():
            # Halfway to its expiry, the time that a tree gave for a request may have passed.
            if client.tree is None or now >= (client.predicted_at + client.expires_at) / 2:
                idle = 0 if client.requests else now - client.idle_since
                client.tree = self._predict(name, client.path, idle, 0, 1, _MAX_DEPTH)
                client.predicted_at, client.expires_at = now, math.inf
                if client.tree and not client.requests:
                    next_pause = PAUSES[bisect.bisect(PAUSES, idle)]
                    client.expires_at = client.idle_since + next_pause + 1e-3
            delay = max((load_seconds_left.get(model, 0) for model in client.requests), default=0)
            trees.append((client.tree, -delay if client.requests else now - client.predicted_at))
        return Prediction(self.history, now + self.wall_clock_offset, trees)

    @property
    def next_change(self) -> float:
        """When the last prediction expires, because a client's silence rules out a request."""
        return min((each.expires_at for each in self._clients.values()), default=math.inf)

    def _end_sessions(self, now: float) -> None:
        for name, client in list(self._clients.items()):
            if not client.requests and now - client.idle_since >= HORIZON:
                self.history.note_transition(name, client.path, None, HORIZON)
                del self._clients[name]

    def _predict(
        self, name: str, path: tuple[str, ...], idle: float, start: float, prior: float, depth: int
    ) -> Tree:
        """What may follow `path`, given that nothing has for `idle` seconds."""
        if not depth or not (transitions := self.history.after(name, path)):
            return []
        first = bisect.bisect(PAUSES, idle)
        # The middle of what is left of each bucket, which ends at twice its start.
        waits = [(max(idle, end / 2) + end) / 2 - idle for end in PAUSES[first:]]
        ruled_out = sum(sum(counts[:first]) for counts in transitions.by_model.values())
        scale = prior / (transitions.total - ruled_out + _STAY_PRIOR)
        options = {}
        for model, counts in transitions.by_model.items():
            if (count := sum(counts[first:])) * scale >= _MIN_PROBABILITY:
                options[model] = count, _median(waits, counts[first:])
        if options:
            count, wait = options.get(path[-1]) or (0, min(w for _, w in options.values()))
            options[path[-1]] = count + _STAY_PRIOR, wait
        tree = []
        for model, (count, wait) in options.items():
            at, own, next_path = start + wait, count * scale, (path[-1], model)
            following = self._predict(name, next_path, 0, at + _REQUEST_SECONDS, own, depth - 1)
            tree.append(PredictedRequest(model, at, own, following))
        return tree


def _first(tree: Tree, models: Collection[str]) -> Iterator[PredictedRequest]:
    for node in tree:
        yield from [node] if node.model in models else _first(node.following, models)


def _median(values: list[float], weights: list[float]) -> float:
    left = sum(weights) / 2
    pairs = zip(values, weights, strict=True)
    return next(value for value, weight in pairs if (left := left - weight) <= 0)
