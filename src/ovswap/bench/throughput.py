"""Keep a server busy with several clients, and run the KServe wrappers that are baselines."""

import contextlib
import importlib.util
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ovswap.bench.ports import free_port
from ovswap.bench.server import Server
from ovswap.system import children

SECONDS = 5

Client = Callable[[], None]


def throughput(clients: list[Client]) -> tuple[float, float]:
    """Answers a second, and the share of the machine's time that the clients left."""
    for ask in clients:
        ask()
    began, cpu_before = time.perf_counter(), time.process_time()

    def keep_asking(ask: Client) -> int:
        count = 0
        while time.perf_counter() - began < SECONDS:
            ask()
            count += 1
        return count

    with ThreadPoolExecutor(len(clients)) as threads:
        count = sum(threads.map(keep_asking, clients))
    seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_before
    return count / seconds, 1 - cpu_seconds / (seconds * (os.cpu_count() or 1))


@contextlib.contextmanager
def kserve_wrapper(
    program: str, model: object, scratch: Path, *, needs: tuple[str, ...] = ()
) -> Iterator[tuple[int, int] | None]:
    """Its REST and gRPC ports, or None without kserve and the other packages that it `needs`."""
    if not all(map(importlib.util.find_spec, ("kserve", *needs))):
        yield None
        return
    ports = free_port(), free_port()
    arguments = [str(model), "--http_port", str(ports[0]), "--grpc_port", str(ports[1])]
    log = scratch / "wrapper.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            children.command(f"ovswap.bench.programs.{program}", *arguments),
            stdout=output,
            stderr=output,
            env=children.environment(),
        )
    try:
        Server(process, ports[0], log).wait_until_listening(time.perf_counter(), "/v2/health/live")
        yield ports
    finally:
        process.kill()
        process.wait()
