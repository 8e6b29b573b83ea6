"""The glibc calls that parking needs and Python does not wrap."""

import sys

assert sys.platform == "linux"

import array
import ctypes
import functools
import mmap
import os
from collections.abc import Sequence
from ctypes import c_int, c_long, c_size_t, c_void_p

PAGE = mmap.PAGESIZE
MADV_COLD, MADV_PAGEOUT, MADV_POPULATE_READ = 20, 21, 22

_M_MMAP_THRESHOLD = -3
_MAP_FIXED = 0x10
_PROCESS_MADVISE = 440
_READ_ONLY = 0x100
_PUNCH_HOLE_KEEPING_SIZE = 0x03


class _Mallinfo2(ctypes.Structure):
    _fields_ = (
        ("heap", c_size_t * 3),
        ("mapped_count", c_size_t),
        ("mapped_bytes", c_size_t),
        ("rest", c_size_t * 5),
    )


_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = c_long
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
_libc.mprotect.argtypes = _libc.madvise.argtypes = (c_void_p, c_size_t, c_int)
_libc.fallocate.argtypes = (c_int, c_int, c_long, c_long)

# A ctypes array would do, but making its type writes to the interpreter's own large tables,
# which may be write-protected at that moment.
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_ssize_t, c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)

HAS_MALLINFO2 = hasattr(_libc, "mallinfo2")
if HAS_MALLINFO2:
    _libc.mallinfo2.restype = _Mallinfo2


def _check(result: int) -> None:
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))


def set_mmap_threshold(size: int) -> None:
    """Give every allocation of this size or more a mapping of its own."""
    _libc.mallopt(_M_MMAP_THRESHOLD, size)


def mapped_allocations() -> tuple[int, int]:
    """How many allocations have a mapping of their own, and their total size."""
    statistics = _libc.mallinfo2()
    return statistics.mapped_count, statistics.mapped_bytes


def trim_heap() -> None:
    _libc.malloc_trim(0)


def view(start: int, end: int) -> memoryview:
    return _memory_view(start, end - start, _READ_ONLY)  # type: ignore[no-any-return]


def protect(start: int, end: int, *, writable: bool) -> None:
    access = mmap.PROT_READ | mmap.PROT_WRITE if writable else mmap.PROT_READ
    _check(_libc.mprotect(start, end - start, access))


def map_file_over(start: int, end: int, descriptor: int, offset: int) -> None:
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | _MAP_FIXED
    _check(_libc.mmap(start, end - start, access, flags, descriptor, offset))


def advise(start: int, end: int, advice: int) -> bool:
    """Advice is a hint, so a refusal is no error."""
    return bool(_libc.madvise(start, end - start, advice) == 0)


def populate_many(ranges: Sequence[tuple[int, int]]) -> bool:
    """Read all these ranges in, within one call."""
    vectors = array.array("Q", (each for start, end in ranges for each in (start, end - start)))
    address, length = vectors.buffer_info()
    arguments = _PROCESS_MADVISE, _own_pidfd(), address, length // 2, MADV_POPULATE_READ, 0
    return bool(_libc.syscall(*map(c_long, arguments)) == sum(vectors[1::2]))


@functools.cache
def can_populate_many() -> bool:
    """From Linux 6.13 on."""
    page = ctypes.addressof(ctypes.c_int.in_dll(_libc, "optind")) // PAGE * PAGE  # Any will do.
    try:
        return populate_many([(page, page + PAGE)])
    except (OSError, AttributeError):  # An old kernel, or a Python built against one.
        return False


@functools.cache
def _own_pidfd() -> int:
    return os.pidfd_open(os.getpid())


def punch_hole(descriptor: int, start: int, end: int) -> None:
    _check(_libc.fallocate(descriptor, _PUNCH_HOLE_KEEPING_SIZE, start, end - start))


def filesystem_type(descriptor: int) -> int:
    statistics = (c_long * 32)()  # struct statfs, which begins with the filesystem's type.
    _check(_libc.fstatfs(descriptor, statistics))
    return int(statistics[0]) & 0xFFFFFFFF
