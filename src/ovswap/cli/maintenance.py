"""The `doctor`, `prune` and `forget` commands."""

import asyncio
import json
from typing import Any

from ovswap.cli.options import JsonOption
from ovswap.config import home
from ovswap.config.quantities import format_size
from ovswap.runtime.cache_files.forgetting import forget_conversations
from ovswap.store import disk_use


def doctor(as_json: JsonOption = False) -> None:
    """Show the devices, the memory, whether the kernels and parking work, and the disk in use."""
    report = asyncio.run(_examine_machine())
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for name, description in report["devices"].items():
        print(f"Device {name}: {description}")
    if report["device_problem"]:
        print(f"OpenVINO could not list its devices: {report['device_problem']}")
    for pool, budget in report["budgets"].items():
        print(f"Memory pool {pool}: a default budget of {format_size(budget)}")
    print(f"CPU kernels: {report['kernels'] or 'not used, because ' + report['kernels_problem']}")
    print(f"Parking on the CPU: {report['parking_problem'] or 'works'}")
    print(f"Default device: {report['default_device']}. Engine: {report['engine']}")
    for kind, place in report["folders"].items():
        print(f"{kind[0].upper()}{kind[1:]}: {format_size(place['bytes'])} in {place['path']}")
    if report["folders"][disk_use.ORIGINALS]["bytes"]:
        print("ovswap does not need those originals. If nothing else does, see: hf cache rm --help")


def prune() -> None:
    """Delete unfinished pulls, converters, and conversions of GGUF files that are gone."""
    before = disk_use.disk_use()
    disk_use.prune()
    freed = (before[kind].size - use.size for kind, use in disk_use.disk_use().items())
    print(f"Freed {format_size(sum(max(0, size) for size in freed))}")


def forget() -> None:
    """Delete the stored conversations, which hold users' prompts, and the learned habits.

    Running servers forget them too, by replacing the workers that have seen prompts.
    """
    home.usage_history_file().unlink(missing_ok=True)
    size = forget_conversations(home.cache_folder())
    print(f"Deleted {format_size(size)} of stored conversations")


async def _examine_machine() -> dict[str, Any]:
    from ovswap.runtime.planning.machine import Machine, list_devices
    from ovswap.runtime.processes.worker import Worker

    worker = Worker()
    (devices, problem), started = await asyncio.gather(list_devices(), worker.started)
    worker.stop("it has answered")
    await worker.ended()
    machine = Machine(devices, started.parking_problem, problem)
    device = machine.choose_device(None).name
    engine = "sequential" if device == "NPU" else "paged"
    return {
        "devices": {each.name: each.description for each in devices},
        "device_problem": problem,
        "budgets": machine.budgets(None, [machine.choose_device(None)]),
        "kernels": started.kernels,
        "kernels_problem": started.kernels_problem,
        "parking_problem": started.parking_problem,
        "default_device": device,
        "engine": engine,
        "folders": {
            kind: {"path": str(path), "bytes": size}
            for kind, (path, size) in disk_use.disk_use().items()
        },
    }
