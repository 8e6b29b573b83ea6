"""The devices and memory that models can use."""

import contextlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import msgspec
import psutil

from ovswap.errors import ModelUnavailable
from ovswap.protocol.base import Property
from ovswap.runtime.processes.probes import ProbeFailed, run_probe
from ovswap.scheduler.slot import HOST
from ovswap.system import cgroup, host
from ovswap.system.memory import default_budget

_PROBE_SECONDS = 60
_COMMIT_MARGIN = 1 << 30


class Device(msgspec.Struct, frozen=True):
    name: str
    description: str
    own_memory: int | None = None
    """None for a device that uses the host's memory."""
    shared_memory: int | None = None
    """How much of the host's memory an integrated GPU's driver lets it use."""
    driver: str = ""
    """Changes with the driver's version."""
    precision: str = "f16"
    """What it computes in, unless it is told otherwise."""
    properties: frozenset[str] = frozenset()
    """The names of those that it accepts."""

    @property
    def kind(self) -> str:
        return self.name.partition(".")[0]

    @property
    def pool(self) -> str:
        return self.name if self.own_memory else HOST

    def precision_with(self, properties: Mapping[str, Property]) -> str:
        hint = str(properties.get("INFERENCE_PRECISION_HINT", "")).lower()
        if hint in ("f32", "f16", "bf16"):
            return hint
        return "f32" if properties.get("EXECUTION_MODE_HINT") == "ACCURACY" else self.precision


_UNKNOWN_CPU = Device("CPU", "CPU", precision="f32")


@dataclass(frozen=True)
class Machine:
    """What was found at the start: the devices, and whether workers can be parked."""

    devices: tuple[Device, ...]
    parking_problem: str | None = None
    device_problem: str | None = None
    thread_limit: int | None = None
    kernels: str | None = None
    """The instruction set of the native kernels, if they can be used."""

    @property
    def ranked_devices(self) -> list[Device]:
        """Those that get a model without being named, best first."""
        gpus = [d for d in self.devices if d.kind == "GPU" and "Intel" in d.description]
        gpus.sort(key=lambda gpu: gpu.own_memory or 0, reverse=True)
        return [*gpus, self.find_device("CPU") or _UNKNOWN_CPU]

    def find_device(self, name: str) -> Device | None:
        spellings = name, f"{name}.0", name.removesuffix(".0")
        return next((device for device in self.devices if device.name in spellings), None)

    def choose_device(self, name: str | None) -> Device:
        """The real device of this name, or else the best."""
        if not name:
            return self.ranked_devices[0]
        if device := self.find_device(name):
            return device
        names = [device.name for device in self.devices]
        raise ModelUnavailable(
            f"there is no device {name} here, only {', '.join(names)}; "
            f"start ovswap with --device {names[0]} to override every model's device"
        )

    def budgets(self, host_budget: int | None, in_use: Collection[Device] = ()) -> dict[str, int]:
        """Where an integrated GPU is the only device `in_use` that takes the host's memory, the
        default budget keeps all of its models together within its limit."""
        own = {d.name: d.own_memory * 9 // 10 for d in self.devices if d.own_memory}
        default = default_budget()
        limits = [device.shared_memory or default for device in in_use if device.pool == HOST]
        return {HOST: host_budget or min(default, max(limits, default=default)), **own}


async def list_devices() -> tuple[tuple[Device, ...], str | None]:
    """The devices, or the CPU alone and what went wrong."""
    only_cpu = (_UNKNOWN_CPU,)
    try:
        output = await run_probe("ovswap.programs.devices", _PROBE_SECONDS)
    except ProbeFailed as failure:
        return only_cpu, str(failure)
    for line in reversed(output.splitlines()):  # Drivers print there too.
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(line, type=tuple[Device, ...]) or only_cpu, None
    return only_cpu, "its list could not be read"


def thread_limit() -> int | None:
    """OpenVINO sees which cores it may use, but not a container's quota of their time."""
    quota, process = cgroup.cpu_quota(), psutil.Process()
    if quota is None or quota >= len(process.cpu_affinity()):
        return None
    return math.ceil(quota)


def is_short_of_memory() -> bool:
    return any(available < min(total // 20, 1 << 30) for total, available in _host_memory())


def has_spare_memory(size: int) -> bool:
    return all(available >= size for _, available in _host_memory())


def spare_commit() -> int:
    """What models may still commit, which is negative once the system's limit is near."""
    container = cgroup.limit_and_headroom()
    spare = host.spare_commit_bytes()
    return (min(spare, container[1]) if container else spare) - _COMMIT_MARGIN


def _host_memory() -> list[tuple[int, int]]:
    """The whole and what is available of it, for the machine and for a container."""
    memory = psutil.virtual_memory()
    return [(memory.total, memory.available), *filter(None, [cgroup.limit_and_headroom()])]
