"""Turn a `Load` into a warm engine."""

import contextlib
import gc
import os
import time
import traceback
from pathlib import Path
from typing import Any

import msgspec

from ovswap.protocol import Load, Loaded, uses_compile_cache
from ovswap.system import host, links
from ovswap.worker.engines import build_engine
from ovswap.worker.engines.base import Engine
from ovswap.worker.storage import pipeline_cache


def load_engine(order: Load) -> tuple[Engine[Any], Loaded]:
    if host.OPEN_FILES_BLOCK_RENAMES and order.storage:
        view = links.linked_view(Path(order.path), Path(order.storage.view))
        order = msgspec.structs.replace(order, path=str(view))
    try:
        return _load(order)
    except Exception:
        if order.fallback is None:
            raise
        traceback.print_exc()
    gc.collect()
    return _load(msgspec.structs.replace(order, engine=order.fallback))


def _load(order: Load) -> tuple[Engine[Any], Loaded]:
    began = time.perf_counter()
    with contextlib.ExitStack() as stack:
        keeps_own_blob = order.task == "text" and order.engine == "stateful"
        if order.storage and uses_compile_cache(order) and not keeps_own_blob:
            folder = stack.enter_context(pipeline_cache(order.storage))
            cache = {"CACHE_DIR": folder} if folder else {}
            order = msgspec.structs.replace(order, properties={**order.properties, **cache})
        engine = build_engine(order)
        built = time.perf_counter()
        warms_up = not (order.job_follows and engine.is_proven)
        if warms_up:
            engine.warm_up(thorough=order.unhurried)
    phases = {"compile": built - began, "warm_up": time.perf_counter() - built}
    private_bytes = host.private_bytes(os.getpid()) if warms_up else None
    return engine, Loaded(private_bytes=private_bytes, phases=phases, engine=order.engine)
