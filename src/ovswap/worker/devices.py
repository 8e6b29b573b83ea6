import contextlib
import functools

import openvino as ov


@functools.cache
def core() -> ov.Core:
    return ov.Core()


def open_device(name: str) -> None:
    """Loading a plugin and its driver is slow, and a spare worker has the time."""
    with contextlib.suppress(RuntimeError):  # A load will report it.
        core().get_property(name, "FULL_DEVICE_NAME")
