"""The table of suites."""

from collections.abc import Callable, Iterator

from ovswap.bench.figures import Figure
from ovswap.bench.overhead import overhead
from ovswap.bench.reloading import reloading
from ovswap.bench.retrieval import retrieval
from ovswap.bench.setting import Setting
from ovswap.bench.shortage import shortage
from ovswap.bench.switching import switching

SUITES: dict[str, Callable[[Setting], Iterator[Figure]]] = {
    "switching": switching,
    "shortage": shortage,
    "overhead": overhead,
    "reloading": reloading,
    "retrieval": retrieval,
}
