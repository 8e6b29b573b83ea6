"""What a server with a large store costs while nobody asks it anything."""

import shutil
import time
from collections.abc import Iterator

import psutil

from ovswap.bench.figures import Figure
from ovswap.bench.server import free_port, started
from ovswap.bench.suites.setting import Setting, announce
from ovswap.bench.suites.tensors import build_samples

_MODELS = 2000
_SETTLING_SECONDS = 8
_MEASURED_SECONDS = 60


def idle(setting: Setting) -> Iterator[Figure]:
    count, home = setting.count(_MODELS), setting.scratch / "idle"
    announce(f"an idle server with {count} stored models")
    build_samples("small", home / "models/org", count)
    port = free_port()
    arguments = ["serve", "--listen", str(port)]
    with started(arguments, port, setting.scratch, {"OVSWAP_HOME": str(home)}) as server:
        server.call("/v1/models/org/small-0:predict", {"instances": [[0] * 128]})
        time.sleep(_SETTLING_SECONDS)
        front = psutil.Process(server.process.pid)
        before, began = _cpu_seconds(front), time.perf_counter()
        time.sleep(setting.count(_MEASURED_SECONDS))
        share = (_cpu_seconds(front) - before) / (time.perf_counter() - began)
    shutil.rmtree(home)
    yield Figure(f"Idle with {count} stored models", "% of a core", [100 * share], "limit", 0.5)


def _cpu_seconds(front: psutil.Process) -> float:
    """With its children's, those that have ended included."""
    return sum(sum(each.cpu_times()[:4]) for each in (front, *front.children(recursive=True)))
