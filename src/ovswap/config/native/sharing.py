"""Decide which names share a worker, and tell each worker what its names need."""

from collections import defaultdict
from dataclasses import replace

import msgspec

from ovswap.config.spec import ServedName, WorkerSpec


def share_equal_workers(names: list[ServedName]) -> list[ServedName]:
    """Give names with equal worker specs the first one's worker, if the same models evict them."""
    workers = [each.worker for each in names if not (each.base or each.problem)]
    candidates = defaultdict[object, list[WorkerSpec]](list)
    shared = {}
    for worker in workers:
        if not worker.upstream:
            evictors = tuple(
                each.name for each in workers if worker.name in each.coexistence.conflicts_with
            )
            similar = candidates[worker.source, worker.path, evictors]
            similar.append(worker)
            shared[worker.name] = similar[similar.index(worker)]
    return [replace(each, worker=shared.get(each.worker.name, each.worker)) for each in names]


def fit_workers_to_names(names: list[ServedName]) -> list[ServedName]:
    users = defaultdict[str, list[ServedName]](list)
    for served in names:
        users[served.worker.name].append(served)
    workers = {each.name: _fitted(each.worker, users[each.name]) for each in names if not each.base}
    return [replace(each, worker=workers[each.worker.name]) for each in names]


def _fitted(worker: WorkerSpec, names: list[ServedName]) -> WorkerSpec:
    takes_adapters = any(each.adapter for each in names)
    return replace(
        worker,
        tuning=msgspec.structs.replace(worker.tuning, takes_adapters=takes_adapters),
        context_lengths=frozenset(each.context_length for each in names),
    )
