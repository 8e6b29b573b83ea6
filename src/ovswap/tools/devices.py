"""python -m ovswap.tools.devices: print OpenVINO's devices as JSON."""

import json

import openvino as ov


def describe(core: ov.Core, name: str) -> dict[str, object]:
    discrete = name.startswith("GPU") and "DISCRETE" in str(core.get_property(name, "DEVICE_TYPE"))
    return {
        "name": name,
        "description": str(core.get_property(name, "FULL_DEVICE_NAME")).strip(),
        "own_memory": core.get_property(name, "GPU_DEVICE_TOTAL_MEM_SIZE") if discrete else None,
    }


def main() -> None:
    core = ov.Core()
    print(json.dumps([describe(core, name) for name in core.available_devices]))


main()
