"""What a server costs when it has many models."""

import os
import random
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil

from ovswap.bench.figures import MB, Figure
from ovswap.bench.ports import free_port
from ovswap.bench.samples import build_samples
from ovswap.bench.server import Server, started
from ovswap.bench.setting import Setting, announce
from ovswap.store.inspection import inspect_model
from ovswap.system import host

_STORE_MODELS, _IDLE_MODELS = 10, 2000
_SETTLING_SECONDS, _MEASURED_SECONDS = 8, 60
_CLIENTS = 4
_BUDGET = 400 << 20


def store(setting: Setting) -> Iterator[Figure]:
    """From `ovswap serve` to /health, on a store of copies of the second model."""
    announce(f"a store of {_STORE_MODELS} models")
    home = setting.scratch / "store-home"
    first = shutil.copytree(setting.second, home / "models/copy/0")
    for number in range(1, _STORE_MODELS):
        shutil.copytree(first, first.with_name(str(number)), copy_function=os.link)
    budget = 2 * inspect_model(first).weight_bytes + (1 << 30)
    starts = []
    for _ in range(setting.rounds):
        port = free_port()
        arguments = ["serve", "--listen", str(port), "--memory-budget", f"{budget >> 20}MiB"]
        with started(arguments, port, setting.scratch, {"OVSWAP_HOME": str(home)}) as server:
            starts.append(server.start_seconds)
    shutil.rmtree(home)
    yield Figure(f"Time to /health with {_STORE_MODELS} stored models", "s", starts, "limit", 1.5)


def idle(setting: Setting) -> Iterator[Figure]:
    """The CPU time that a server with a large store takes while it gets no requests."""
    count, home = setting.count(_IDLE_MODELS), setting.scratch / "idle"
    announce(f"an idle server with {count} stored models")
    build_samples("small", home / "models/org", count)
    port = free_port()
    arguments = ["serve", "--listen", str(port)]
    with started(arguments, port, setting.scratch, {"OVSWAP_HOME": str(home)}) as server:
        server.request("/v1/models/org/small-0:predict", {"instances": [[0] * 128]})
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


def repository(setting: Setting) -> Iterator[Figure]:
    """A folder of small tensor models, asked by Zipf's law, under a small memory budget."""
    count, requests, folder = 500, setting.count(10_000), setting.scratch / "repository"
    announce(f"a repository of {count} models")
    build_samples("small", folder, count)
    starts = []
    for remaining in reversed(range(setting.rounds)):
        port, began = free_port(), time.perf_counter()
        arguments = ["serve", str(folder), "--listen", str(port), "--memory-budget", f"{_BUDGET}B"]
        with started(arguments, port, setting.scratch) as server:
            server.request("/v2/health/ready")
            starts.append(time.perf_counter() - began)
            if not remaining:
                yield Figure(f"Ready with {count} models", "s", starts, "limit", 3)
                yield from _skewed_stream(server, count, requests)


def _skewed_stream(server: Server, count: int, requests: int) -> Iterator[Figure]:
    numbers = random.choices(range(count), [1 / (rank + 1) for rank in range(count)], k=requests)
    front, peaks = psutil.Process(server.process.pid), [0]

    def ask(number: int) -> tuple[float, bool]:
        began = time.perf_counter()
        reply = server.request(f"/v1/models/small-{number}:predict", {"instances": [[0] * 128]})
        return time.perf_counter() - began, reply["predictions"] != [[number] * 8]

    with ThreadPoolExecutor(_CLIENTS) as threads:
        began, results = time.perf_counter(), list[tuple[float, bool]]()
        for start in range(0, requests, 200):
            results += threads.map(ask, numbers[start : start + 200])
            peaks.append(max(host.private_bytes(each.pid) for each in front.children(True)))
        rate = requests / (time.perf_counter() - began)
    times = sorted(seconds * 1000 for seconds, _ in results)
    loads = server.log.read_text(encoding="utf-8").count(": loaded in")
    yield Figure(f"Wrong in {requests} requests", "", [sum(r[1] for r in results)], "limit", 0)
    yield Figure("The worker's peak memory", "MB", [max(peaks) / MB], "limit", _BUDGET / MB)
    yield Figure("Requests that caused a load", "%", [100 * loads / requests], "limit", None)
    yield Figure("Requests answered", "a second", [rate], "limit", None)
    yield Figure("Median answer", "ms", times, "limit", None)
    yield Figure("99th percentile", "ms", [times[len(times) * 99 // 100]], "limit", None)
