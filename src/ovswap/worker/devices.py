import contextlib
import functools

import openvino as ov

from ovswap.system import kernel_cache


@functools.cache
def core() -> ov.Core:
    return ov.Core()


def open_device(name: str) -> None:
    """Load a device's plugin and driver and make its context, while this worker is a spare."""
    with contextlib.suppress(RuntimeError):  # A load will report it.
        core().get_property(name, "FULL_DEVICE_NAME")
        if name != "CPU":
            kernel_cache.remove_limit()
            core().get_default_context(name)
