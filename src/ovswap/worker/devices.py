import contextlib
import functools

import openvino as ov


@functools.cache
def core() -> ov.Core:
    return ov.Core()


def open_device(name: str) -> None:
    """Load a device's plugin and driver, which is slow, while this worker is still a spare."""
    with contextlib.suppress(RuntimeError):  # A load will report it.
        core().get_property(name, "FULL_DEVICE_NAME")
