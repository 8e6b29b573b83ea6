"""Park by emptying the working set.

As it needs memory, Windows then moves private pages to its page file, and drops mapped weights.
"""

import sys

assert sys.platform == "win32"

import ctypes
from ctypes import c_size_t, c_void_p, wintypes

from ovswap.worker.parking.base import ParkingError
from ovswap.worker.parking.spans import Span

_THIS_PROCESS = wintypes.HANDLE(-1)
_PRIVATE_DATA = 0x1000, 0x20000, 0x04  # MEM_COMMIT, MEM_PRIVATE and PAGE_READWRITE.
_MIN_PREFETCH_BYTES = 128 << 10

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.VirtualQuery.restype = c_size_t


class _Region(ctypes.Structure):
    _fields_ = (
        ("start", c_size_t),
        ("allocation_start", c_size_t),
        ("allocation_protection", wintypes.DWORD),
        ("size", c_size_t),
        ("state", wintypes.DWORD),
        ("protection", wintypes.DWORD),
        ("kind", wintypes.DWORD),
    )


class WindowsParking:
    def spill_slice(self, disk_limit: int) -> bool:
        return True

    def park(self, mapped_weights: list[Span], *, is_memory_needed: bool) -> None:
        if not _kernel32.K32EmptyWorkingSet(_THIS_PROCESS):
            raise ParkingError(str(ctypes.WinError(ctypes.get_last_error())))

    def wake(self, mapped_weights: list[Span], *, everything: bool = False) -> None:
        ranges = [each for start, end in mapped_weights for each in (start, end - start)]
        region, address = _Region(), 0
        while _kernel32.VirtualQuery(
            c_void_p(address), ctypes.byref(region), c_size_t(ctypes.sizeof(region))
        ):
            is_data = (region.state, region.kind, region.protection) == _PRIVATE_DATA
            if is_data and region.size >= _MIN_PREFETCH_BYTES:
                ranges += region.start, region.size
            address = region.start + region.size
        entries = (c_size_t * len(ranges))(*ranges)
        _kernel32.PrefetchVirtualMemory(_THIS_PROCESS, c_size_t(len(ranges) // 2), entries, 0)

    def prefetch_ended_at(self) -> float | None:
        return 0  # Windows does not say when its prefetch ends.

    def disk_bytes(self) -> int:
        return 0
