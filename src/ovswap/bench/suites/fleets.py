"""The scheduler's waits in simulated fleets, beside LRU's and those of knowing the future."""

import itertools
import statistics
from collections.abc import Iterator

from ovswap.bench.figures import Figure
from ovswap.bench.suites import traces
from ovswap.bench.suites.setting import Setting, announce
from ovswap.bench.suites.simulator import with_foresight, with_lru, with_scheduler

_SEEDS = "first", "second", "third"
"""The scheduler's constants were chosen on others."""


def fleets(setting: Setting) -> Iterator[Figure]:
    requests = setting.count(10_000)
    for name, make in (
        ("Cycles", traces.cycles),
        ("Pipelines", traces.pipelines),
        ("Daily rhythms", traces.daily_rhythms),
    ):
        yield from _compare(name, [make(requests, seed) for seed in _SEEDS], 0.5)
    for models, turns in itertools.product((20, 100, 500), (1, 6)):
        fleet = traces.zipf(models, turns, requests)
        yield from _compare(f"Zipf, {models} models, {turns} a visit", [fleet], 1)
    if setting.trace:
        fleet = traces.recorded(setting.trace, requests, _SEEDS[0])
        yield from _compare("Recorded requests", [fleet], None)


def _compare(case: str, samples: list[traces.Fleet], target: float | None) -> Iterator[Figure]:
    announce(f"simulated fleets: {case}")
    waits = {
        "unloading": [with_scheduler(each, parking=False) for each in samples],
        "parking": [with_scheduler(each, parking=True) for each in samples],
        "knowing the future": [with_foresight(each) for each in samples],
    }
    lru = [statistics.fmean(with_lru(each)) for each in samples]
    for (name, runs), own_target in zip(waits.items(), (target, target, None), strict=True):
        means = list(map(statistics.fmean, runs))
        yield Figure(f"{case}: mean wait, {name}", "s", means, "cost", own_target, "LRU", lru)
