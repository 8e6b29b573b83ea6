"""Switches between two copies of the first model, with memory for only one."""

import contextlib
import re
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from ovswap.bench.baselines import baseline, has_native, native_switch
from ovswap.bench.figures import GB, Figure
from ovswap.bench.machine_speeds import disk_speed
from ovswap.bench.memory_cap import MemoryCap, memory_cap
from ovswap.bench.server import Server, serving
from ovswap.bench.setting import Setting, announce
from ovswap.bench.suites.ahead import COPIES, waits_after_learning
from ovswap.bench.workloads import fresh_prompt
from ovswap.config.quantities import format_size
from ovswap.errors import OvswapError
from ovswap.store.inspection import inspect_model
from ovswap.system import host

_PAUSE_SECONDS = 3
_PROCESSES_BYTES = 610 << 20
"""The front, the spare, the parked remainder, and the resident worker's own needs."""


def shortage(setting: Setting) -> Iterator[Figure]:
    weight_bytes = inspect_model(setting.first).weight_bytes
    limit = weight_bytes * 115 // 100 + _PROCESSES_BYTES
    copies = setting.first, shutil.copytree(setting.first, setting.scratch / "copy")
    count = setting.count(100)
    try:
        with memory_cap(limit) as cap:
            announce(f"{count} switches in {format_size(limit)}")
            with _serving(setting, copies, cap, limit, ahead=False) as server:
                ours, disk_reads, lost = _alternate(server, cap, count)
                causes = _warnings_in_log(server)
            announce("turns with pauses in the same memory")
            with _serving(setting, copies, cap, limit, ahead=True) as server:
                paused = waits_after_learning(server, setting.rounds, _PAUSE_SECONDS)
            with _serving(setting, copies, cap, limit, ahead=False) as server:
                stayed = _without_switching(server, 2 * setting.rounds)
            native = _native(setting, copies, cap) if has_native() else []
        speeds = [disk_speed(copies[1] / "openvino_model.bin") / GB for _ in range(setting.rounds)]
    finally:
        shutil.rmtree(copies[1])
    note = f"A cgroup capped memory at {limit >> 20} MiB."
    if not cap:
        note = "No cgroup could be made, so parked pages and native's files were evicted instead."
    note += f" A switch read {format_size(disk_reads)} from the disk."
    if disk_reads < weight_bytes // (4 if cap else 2):
        note += " That is too little: memory was not really short, so this is not the headline."
    yield Figure("Switch when memory is short", "s", ours, "faster", 6, "native", native, note)
    yield Figure("Switch when memory is short", "s", ours, "cost", None, "no switch", stayed)
    yield Figure("The disk's speed", "GB/s", speeds, "limit", None)
    yield Figure(f"Workers lost in {count} such switches", "", [lost], "limit", 0, note=causes)
    yield Figure("Taking turns when memory is short", "s", paused, "cost", 1.2, "no switch", stayed)


def _serving(
    setting: Setting, copies: tuple[Path, Path], cap: MemoryCap | None, limit: int, *, ahead: bool
) -> contextlib.AbstractContextManager[Server]:
    _evict(*copies)  # Pages that are already cached would count against somebody else.
    models = {name: {"path": folder} for name, folder in zip(COPIES, copies, strict=True)}
    config = {"maxResident": 1, "memoryBudget": limit * 9 // 10, "loadAhead": ahead}
    environment = {} if cap else {"OVSWAP_PAGE_OUT_PARKED": "1"}
    on_start = cap.admit if cap else None
    return serving({**config, "models": models}, setting.scratch, environment, on_start)


def _alternate(server: Server, cap: MemoryCap | None, count: int) -> tuple[list[float], float, int]:
    """Each switch's seconds, the median bytes that one read from disk, and the workers lost."""
    seconds, disk_reads = [], []
    for name in 2 * COPIES:
        server.generate(name, fresh_prompt())
    pids = {name: status["pid"] for name, status in server.models().items()}
    for number in range(count):
        before = _bytes_read(server)
        seconds.append(server.first_token(COPIES[number % 2], fresh_prompt()))
        disk_reads.append(_bytes_read(server) - before)
    lost = sum(not s["pid"] or s["pid"] != pids[name] for name, s in server.models().items())
    return seconds, statistics.median(disk_reads), max(lost, cap.kills() if cap else 0)


def _warnings_in_log(server: Server) -> str:
    lines = server.log.read_text(encoding="utf-8", errors="replace").splitlines()
    return " ".join(each for each in lines if re.search("WARNING|ERROR|unload", each))


def _without_switching(server: Server, count: int) -> list[float]:
    seconds = []
    for _ in range(count + 2):  # The first loads it, and the second follows its first spill.
        seconds.append(server.first_token(COPIES[0], fresh_prompt()))
        time.sleep(_PAUSE_SECONDS)
    return seconds[2:]


def _native(setting: Setting, copies: tuple[Path, Path], cap: MemoryCap | None) -> list[float]:
    announce("native switches in the same memory")
    cache = setting.scratch / "native-cache"
    seconds = []
    with baseline("native", setting.scratch) as native:
        for folder in copies:
            native_switch(native, folder, fresh_prompt(), setting.scratch)
        native.run("release")
        _evict(cache, *copies)
        if cap:
            cap.admit(native.process.pid)
        for number in range(setting.rounds + 1):
            if not cap:
                native.run("release")
                _evict(cache, *copies)
            times = native_switch(native, copies[number % 2], fresh_prompt(), setting.scratch)
            seconds.append(times["first_token"])
    return seconds[1:]


def _bytes_read(server: Server) -> int:
    workers = psutil.Process(server.process.pid).children()
    return sum(worker.io_counters().read_bytes for worker in workers)


def _evict(*folders: Path) -> None:
    try:
        for file in (file for folder in folders for file in folder.rglob("*") if file.is_file()):
            host.drop_from_page_cache(file)
    except OSError as error:
        raise OvswapError(f"files cannot be evicted from memory here: {error}") from error
