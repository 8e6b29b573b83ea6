"""The table of suites."""

from collections.abc import Callable, Iterator

from ovswap.bench.figures import Figure
from ovswap.bench.setting import Setting
from ovswap.bench.suites.adapters import adapters
from ovswap.bench.suites.ahead import ahead
from ovswap.bench.suites.chats import hybrids, vision
from ovswap.bench.suites.classifiers import classifiers
from ovswap.bench.suites.conversations import conversations, full_store
from ovswap.bench.suites.experts import experts
from ovswap.bench.suites.fleets import fleets
from ovswap.bench.suites.generation import generation
from ovswap.bench.suites.gguf import gguf
from ovswap.bench.suites.library import library
from ovswap.bench.suites.limits import limits
from ovswap.bench.suites.many_models import idle, repository, store
from ovswap.bench.suites.perplexity import perplexity
from ovswap.bench.suites.reloading import reloading
from ovswap.bench.suites.retrieval import retrieval
from ovswap.bench.suites.shortage import shortage
from ovswap.bench.suites.switching import switching
from ovswap.bench.suites.tensors import tensors
from ovswap.bench.suites.unloading import unloading

SUITES: dict[str, Callable[[Setting], Iterator[Figure]]] = {
    "switching": switching,
    "shortage": shortage,
    "ahead": ahead,
    "generation": generation,
    "perplexity": perplexity,
    "reloading": reloading,
    "retrieval": retrieval,
    "unloading": unloading,
    "conversations": conversations,
    "full-store": full_store,
    "hybrids": hybrids,
    "vision": vision,
    "gguf": gguf,
    "experts": experts,
    "library": library,
    "adapters": adapters,
    "store": store,
    "idle": idle,
    "tensors": tensors,
    "classifiers": classifiers,
    "repository": repository,
    "fleets": fleets,
    "limits": limits,
}
