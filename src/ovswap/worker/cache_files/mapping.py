"""Show OpenVINO a file through a read-only mapping."""

import ctypes
import mmap
from pathlib import Path

import numpy as np
import openvino as ov


class ReadOnlyMapping:
    """Unlike a copy-on-write mapping, it does not count against Windows' commit limit, and a
    driver that locks its pages makes no private copies of them. It must outlive its tensor."""

    def __init__(self, file: Path) -> None:
        with file.open("rb") as content:
            self._mapping = mmap.mmap(content.fileno(), 0, access=mmap.ACCESS_READ)
        self.size = len(self._mapping)
        # OpenVINO refuses an array that is marked read-only, so it gets one made from the address.
        address = np.frombuffer(self._mapping, np.uint8).ctypes.data
        unmarked = np.ctypeslib.as_array((ctypes.c_uint8 * self.size).from_address(address))
        self.tensor = ov.Tensor(unmarked, shared_memory=True)

    def close(self) -> None:
        del self.tensor
        self._mapping.close()
