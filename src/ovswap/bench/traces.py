"""Made-up fleets of models, and the requests that they get."""

import csv
import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from ovswap.errors import ConfigError
from ovswap.scheduler.slot import ModelProfile

GIB = 1 << 30
_LOAD_SECONDS_PER_GIB = 6
_HOUR, _DAY = 3600, 86400


class Request(NamedTuple):
    arrival: float
    """For one that follows another, when it would come if nobody had to wait."""
    model: int
    seconds: float
    client: str = "anyone"
    pause: float | None = None
    """If given, it comes this long after its client's last request has ended."""


@dataclass(frozen=True)
class Fleet:
    profiles: list[ModelProfile]
    budget: int
    trace: list[Request]


def zipf(models: int, visit_length: int, requests: int, seed: str = "") -> Fleet:
    """Visits follow Zipf's law, and average `visit_length` requests. All are one client's."""
    rng = random.Random(f"{models} {visit_length}{seed}")
    sizes = _sizes(rng, models)
    popularity = list(itertools.accumulate(1 / (rank + 1) for rank in range(models)))
    trace, now = list[Request](), 0.0
    while len(trace) < requests:
        now += rng.expovariate(
            models / 200 / visit_length
        )  # Each model adds a request every 200 s.
        (model,), moment = rng.choices(range(models), cum_weights=popularity), now
        for _ in range(rng.randint(1, 2 * visit_length - 1)):
            trace.append(Request(moment, model, rng.uniform(0.5, 4)))
            moment += rng.uniform(5, 25)
    return _fleet(sizes, max(8, sum(sizes) / 4), trace)


def cycles(requests: int, seed: str) -> Fleet:
    """An agent goes round four models, with room for two. One step in ten is to any of them."""
    rng = random.Random(f"cycles {seed}")
    sizes, model, steps = [rng.uniform(1, 3) for _ in range(4)], 0, []
    for _ in range(requests):
        model = rng.randrange(4) if rng.random() < 0.1 else (model + 1) % 4
        steps.append((rng.uniform(10, 40), model, rng.uniform(2, 10)))
    return _fleet(sizes, sum(sorted(sizes)[-2:]), _one_after_another("agent", steps))


def pipelines(requests: int, seed: str) -> Fleet:
    """Six people each embed, rerank and chat, read the reply, and ask again up to eight times.

    They share three pipelines. The largest chat model fits beside half of the small ones."""
    rng = random.Random(f"pipelines {seed}")
    sizes = [rng.uniform(*each) for _ in range(3) for each in ((0.3, 0.6), (0.3, 1), (2, 4))]
    trace = list[Request]()
    for person in range(6):
        embed, rerank, chat = range(3 * (person % 3), 3 * (person % 3) + 3)
        steps: list[tuple[float, int, float]] = []
        while len(steps) < requests / 6:
            for question in range(rng.randint(1, 8)):
                pause = rng.uniform(10, 40) if question else rng.expovariate(1 / _HOUR)
                steps += [(pause, embed, 0.3), (0.1, rerank, 1), (0.1, chat, rng.uniform(2, 10))]
        trace += _one_after_another(str(person), steps)
    chats = sizes[2::3]
    return _fleet(sizes, max(chats) + (sum(sizes) - sum(chats)) / 2, trace)


def daily_rhythms(requests: int, seed: str) -> Fleet:
    """Each of 24 models is visited four times a day, around an hour of its own. A quarter fit."""
    rng = random.Random(f"daily {seed}")
    sizes, peaks = _sizes(rng, 24), [rng.uniform(0, _DAY) for _ in range(24)]
    trace, days = list[Request](), itertools.count(1)
    while len(trace) < requests:
        midnight = next(days) * _DAY
        for model, _ in itertools.product(range(24), range(4)):
            moment = midnight + rng.gauss(peaks[model], _HOUR)
            for _ in range(rng.randint(1, 5)):
                trace.append(Request(moment, model, rng.uniform(0.5, 4), str(model % 6)))
                moment += rng.uniform(5, 25)
    return _fleet(sizes, max(8, sum(sizes) / 4), trace)


def random_order(requests: int, seed: str) -> Fleet:
    """Two models that load in 2 s and do not fit together, in an order that cannot be predicted."""
    models = random.Random(f"random {seed}").choices(range(2), k=requests)
    return _fleet([1 / 6] * 2, 1 / 6, (Request(15 * n, each, 1) for n, each in enumerate(models)))


def recorded(file: Path, requests: int, seed: str) -> Fleet:
    """The start of Alibaba's GenTD26 `lora_request_trace.csv`. Only the sizes are made up."""
    models: dict[str, int] = {}
    with file.open(encoding="utf-8-sig", newline="") as lines:
        try:
            trace = sorted(
                Request(
                    datetime.fromisoformat(row["gmt_create"]).replace(tzinfo=UTC).timestamp(),
                    models.setdefault(row["checkpoint_model_version_id"], len(models)),
                    float(row["exec_time_seconds"]),
                    row["groupId"],
                )
                for row in csv.DictReader(lines)
                if row["predict_status"] == "SUCCEED"
            )
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"{file} is not a lora_request_trace.csv: {error!r}") from None
    sizes = _sizes(random.Random(f"recorded {seed}"), len(models))
    return _fleet(sizes, max(8, sum(sizes) / 4), trace[:requests])


def _sizes(rng: random.Random, count: int) -> list[float]:
    return [min(8, max(0.3, rng.lognormvariate(0, 0.8))) for _ in range(count)]


def _one_after_another(client: str, steps: Iterable[tuple[float, int, float]]) -> Iterator[Request]:
    """Each step is a pause, a model, and how long the request takes."""
    now = 0.0
    for pause, model, seconds in steps:
        yield Request(now + pause, model, seconds, client, pause if now else None)
        now += pause + seconds


def _fleet(sizes: list[float], budget: float, trace: Iterable[Request]) -> Fleet:
    profiles = [
        ModelProfile(
            name=str(number),
            resident_bytes=int(size * GIB),
            spill_bytes=int(size * GIB),
            load_seconds=1 + size * _LOAD_SECONDS_PER_GIB,
        )
        for number, size in enumerate(sizes)
    ]
    return Fleet(profiles, int(budget * GIB) + 1, sorted(trace, key=lambda each: each.arrival))
