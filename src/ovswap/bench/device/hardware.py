"""Find the device, and describe it and the machine without anything that identifies them."""

import contextlib
import platform
import subprocess
from importlib.metadata import version
from typing import Any

import msgspec
import psutil

from ovswap.errors import OvswapError
from ovswap.protocol.zero_copy import is_xe2_or_later
from ovswap.runtime.planning.machine import Device, Machine
from ovswap.system import children, host


class ProbedDevice(Device, frozen=True):
    architecture: str = ""

    @property
    def why_no_zero_copy(self) -> str | None:
        if self.shared_memory and is_xe2_or_later(self.architecture):
            return None
        return "only an integrated GPU from Xe2 (Lunar Lake) on can import without a copy"

    def describe(self) -> dict[str, Any]:
        kinds = {"GPU": "discrete GPU" if self.own_memory else "integrated GPU"}
        return {
            "name": self.name,
            "description": self.description,
            "kind": kinds.get(self.kind, self.kind),
            "architecture": self.architecture,
            "memory_bytes": self.own_memory or self.shared_memory,
            "driver": self.driver or None,
        }


def probe_devices() -> tuple[ProbedDevice, ...]:
    command = children.command("ovswap.programs.devices")
    result = subprocess.run(command, env=children.environment(), capture_output=True, check=False)
    for line in reversed(result.stdout.splitlines()):  # Drivers print there too.
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(line, type=tuple[ProbedDevice, ...])
    last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise OvswapError(f"listing the devices {host.describe_exit(result.returncode)}: {last_line}")


def choose_device(devices: tuple[ProbedDevice, ...], name: str | None) -> ProbedDevice:
    """With no name, the one that a server would choose."""
    machine = Machine(devices)
    chosen = machine.find_device(name.upper()) if name else machine.ranked_devices[0]
    if not isinstance(chosen, ProbedDevice):
        present = ", ".join(device.name for device in devices) or "none"
        raise OvswapError(f"there is no device {name or 'CPU'} here; the devices are {present}")
    return chosen


def describe_machine() -> dict[str, Any]:
    memory, battery, commit_limit = psutil.virtual_memory(), None, None
    with contextlib.suppress(OSError, RuntimeError):  # Windows's counters can be turned off.
        battery = psutil.sensors_battery()
        commit_limit = memory.total + psutil.swap_memory().total
    return {
        **{package: version(package) for package in ("ovswap", "openvino", "openvino-genai")},
        "python": platform.python_version(),
        "system": platform.platform(),
        "cores": psutil.cpu_count(),
        "memory_bytes": memory.total,
        "available_memory_bytes": memory.available,
        "commit_limit_bytes": commit_limit,
        "is_on_battery": battery is not None and battery.power_plugged is False,
    }
