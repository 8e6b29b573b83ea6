"""python -m ovswap.programs.devices: print OpenVINO's devices as JSON."""

import contextlib
import json
from typing import Any

import openvino as ov
import openvino.opset13 as ops


def describe(core: ov.Core, name: str) -> dict[str, Any]:
    properties = list(core.get_property(name, "SUPPORTED_PROPERTIES"))
    description = str(core.get_property(name, "FULL_DEVICE_NAME")).strip()
    device: dict[str, Any] = {"name": name, "description": description, "properties": properties}
    if name == "CPU":
        device["precision"] = core.get_property(name, "INFERENCE_PRECISION_HINT").to_string()
    elif name.startswith("GPU"):
        is_discrete = "DISCRETE" in str(core.get_property(name, "DEVICE_TYPE"))
        memory = core.get_property(name, "GPU_DEVICE_TOTAL_MEM_SIZE")
        device["own_memory" if is_discrete else "shared_memory"] = memory
    with contextlib.suppress(RuntimeError):  # Not every plugin says.
        device["architecture"] = str(core.get_property(name, "DEVICE_ARCHITECTURE"))
    with contextlib.suppress(RuntimeError):  # A load will report what is wrong with the device.
        if name.startswith("NPU"):
            device["driver"] = str(core.get_property(name, "NPU_DRIVER_VERSION"))
        elif name.startswith("GPU") and "Intel" in description:
            device["driver"] = _gpu_driver(core, name)
    return device


def _gpu_driver(core: ov.Core, name: str) -> str:
    """The plugin names its driver only among what a compiled model needs in order to run."""
    value = ops.parameter([1], ov.Type.f32)
    compiled = core.compile_model(ov.Model([value.output(0)], [value]), name)
    return str(compiled.get_property("RUNTIME_REQUIREMENTS"))


def main() -> None:
    core = ov.Core()
    print(json.dumps([describe(core, name) for name in core.available_devices]))


main()
