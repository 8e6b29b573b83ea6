"""The table of suites."""

from collections.abc import Callable, Iterator

from ovswap.bench.figures import Figure
from ovswap.bench.fleets import fleets
from ovswap.bench.limits import limits
from ovswap.bench.overhead import overhead
from ovswap.bench.reloading import reloading
from ovswap.bench.retrieval import retrieval
from ovswap.bench.setting import Setting
from ovswap.bench.shortage import shortage
from ovswap.bench.switching import switching
from ovswap.bench.tensors import repository, tensors
from ovswap.bench.unloading import conversations, unloading, unloads

SUITES: dict[str, Callable[[Setting], Iterator[Figure]]] = {
    "switching": switching,
    "shortage": shortage,
    "overhead": overhead,
    "reloading": reloading,
    "retrieval": retrieval,
    "unloading": unloading,
    "conversations": conversations,
    "unloads": unloads,
    "tensors": tensors,
    "repository": repository,
    "fleets": fleets,
    "limits": limits,
}
