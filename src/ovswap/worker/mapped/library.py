"""Load the native extension, or say why it cannot be used and what to do."""

import ctypes
import functools
import importlib.resources
import os
import platform
import sys

import openvino as ov
from openvino.utils.node_factory import NodeFactory

from ovswap.worker.devices import core

_VARIABLE = "OVSWAP_KERNELS"
_FILE = "ovswap_kernels.dll" if sys.platform == "win32" else "ovswap_kernels.so"
_COMPILER = "Visual Studio's C++ build tools" if sys.platform == "win32" else "g++ 11 or later"


class KernelsUnavailable(Exception):
    pass


@functools.cache
def load_kernels() -> str:
    """Gives the name of the instruction set that was chosen. Raises KernelsUnavailable."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        raise KernelsUnavailable(f"they are for x86-64 processors, not {platform.machine()}")
    try:
        library = ctypes.CDLL(_library_file())
        library.ovswap_built_for.restype = library.ovswap_choose_kernel.restype = ctypes.c_char_p
        if not ov.get_version().startswith(built_for := library.ovswap_built_for().decode()):
            raise OSError(f"it was built for OpenVINO {built_for}, not {ov.get_version()}")
        core().add_extension(_library_file())
    except (OSError, AttributeError, RuntimeError) as error:
        raise KernelsUnavailable(
            f"their library does not load ({error}); install ovswap again, with the release of "
            "OpenVINO that it asks for"
        ) from None
    wanted = os.environ.get(_VARIABLE, "")
    if chosen := library.ovswap_choose_kernel(os.fsencode(wanted)):
        return str(chosen.decode())
    if wanted:
        raise KernelsUnavailable(f"this processor cannot run {wanted!r}; unset {_VARIABLE}")
    raise KernelsUnavailable("they need a processor with AVX2")


@functools.cache
def node_factory() -> NodeFactory:
    load_kernels()
    factory = NodeFactory()
    factory.add_extension(_library_file())
    return factory


def _library_file() -> str:
    try:
        return str(importlib.resources.files("ovswap_kernels") / _FILE)
    except ModuleNotFoundError:
        raise KernelsUnavailable(
            f"they were not built when ovswap was installed; install {_COMPILER}, and then "
            "ovswap again, with pip's --no-cache-dir --force-reinstall --verbose"
        ) from None
