"""`ovswap serve` with no arguments, on a store of ten copies of the second model."""

import os
import shutil
from collections.abc import Iterator

from ovswap.bench.figures import Figure
from ovswap.bench.server import free_port, started
from ovswap.bench.suites.setting import Setting, announce
from ovswap.store.inspection import inspect_model

_MODELS = 10


def store(setting: Setting) -> Iterator[Figure]:
    announce(f"a store of {_MODELS} models")
    home = setting.scratch / "store-home"
    first = shutil.copytree(setting.second, home / "models/copy/0")
    for number in range(1, _MODELS):
        shutil.copytree(first, first.with_name(str(number)), copy_function=os.link)
    budget = 2 * inspect_model(first).weight_bytes + (1 << 30)
    starts = []
    for _ in range(setting.rounds):
        port = free_port()
        arguments = ["serve", "--listen", str(port), "--memory-budget", f"{budget >> 20}MiB"]
        with started(arguments, port, setting.scratch, {"OVSWAP_HOME": str(home)}) as server:
            starts.append(server.start_seconds)
    shutil.rmtree(home)
    yield Figure(f"Time to /health with {_MODELS} stored models", "s", starts, "limit", 1.5)
