"""The devices and memory that models can use."""

import math
from dataclasses import dataclass

import msgspec
import psutil

from ovswap.errors import ModelUnavailable
from ovswap.runtime.probes import ProbeFailed, run_probe
from ovswap.scheduler.slot import HOST
from ovswap.system import host

_PROBE_SECONDS = 60
_VIRTUAL_DEVICES = ("AUTO", "HETERO", "MULTI", "BATCH")


class Device(msgspec.Struct, frozen=True):
    name: str
    description: str
    own_memory: int | None = None
    """None for a device that uses the host's memory."""


@dataclass(frozen=True)
class Machine:
    devices: tuple[Device, ...]
    parking_problem: str | None = None
    device_problem: str | None = None
    thread_limit: int | None = None

    def choose_device(self, wanted: str | None) -> str:
        names = [device.name for device in self.devices]
        if not wanted:
            gpus = [
                d for d in self.devices if d.name.startswith("GPU") and "Intel" in d.description
            ]
            return max(gpus, key=lambda gpu: gpu.own_memory or 0).name if gpus else "CPU"
        wanted = wanted.strip().upper()
        if wanted.startswith(_VIRTUAL_DEVICES) or wanted in names:
            return wanted
        for spelling in f"{wanted}.0", wanted.removesuffix(".0"):
            if spelling in names:
                return spelling
        raise ModelUnavailable(
            f"there is no device {wanted} here, only {', '.join(names)}; "
            f"start ovswap with --device {names[0]} to override every model's device"
        )

    def describe(self, device_name: str) -> str:
        return next((d.description for d in self.devices if d.name == device_name), device_name)

    def pool_of(self, device_name: str) -> str:
        has_own = any(device.name == device_name and device.own_memory for device in self.devices)
        return device_name if has_own else HOST

    def budgets(self, host_budget: int | None) -> dict[str, int]:
        own = {d.name: d.own_memory * 9 // 10 for d in self.devices if d.own_memory}
        return {HOST: host_budget or _default_host_budget(), **own}


async def list_devices() -> tuple[tuple[Device, ...], str | None]:
    """The devices, or the CPU alone and what went wrong."""
    only_cpu = (Device("CPU", "CPU"),)
    try:
        output = await run_probe("ovswap.tools.devices", _PROBE_SECONDS)
    except ProbeFailed as failure:
        return only_cpu, str(failure)
    return msgspec.json.decode(output.splitlines()[-1], type=tuple[Device, ...]) or only_cpu, None


def thread_limit() -> int | None:
    """OpenVINO sees which cores it may use, but not a container's quota of their time."""
    quota, process = host.container_cpus(), psutil.Process()
    if quota is None or quota >= len(process.cpu_affinity()):
        return None
    return math.ceil(quota)


def is_short_of_memory() -> bool:
    memory = psutil.virtual_memory()
    pools = [(memory.total, memory.available), *filter(None, [host.container_memory()])]
    return any(available < min(total // 20, 1 << 30) for total, available in pools)


def _default_host_budget() -> int:
    total: int = psutil.virtual_memory().total
    container = host.container_memory()
    return container[0] * 9 // 10 if container and container[0] < total else total * 6 // 10
