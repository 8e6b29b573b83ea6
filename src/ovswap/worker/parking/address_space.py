"""Ask the kernel and the allocator what this process's memory holds right now.

Nothing here makes a large allocation, because that would change the answer.
"""

import sys

assert sys.platform == "linux"

import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ovswap.worker.parking import libc
from ovswap.worker.parking.base import ParkingError
from ovswap.worker.parking.libc import PAGE
from ovswap.worker.parking.spans import Span, joined, size_of

_WINDOW = 8192 * PAGE
_PRESENT, _SWAPPED = 0b100, 0b010  # The top bits of a pagemap entry; the third means file-backed.
_IS_MMAPPED = 2
_ARENA_BYTES = 64 << 20


class Mapping(NamedTuple):
    start: int
    end: int
    mode: bytes
    offset: int
    device: bytes
    inode: int
    name: bytes


class AllocatorMismatch(ParkingError):
    """The allocations found are not the ones that glibc counts."""


def mappings(name_endings: tuple[bytes, ...] = (b"",)) -> list[Mapping]:
    endings = tuple(ending + b"\n" for ending in name_endings)
    found = []
    with open("/proc/self/maps", "rb") as listing:
        for line in (line for line in listing if line.endswith(endings)):
            addresses, mode, offset, device, inode, *name = line.rstrip().split(None, 5)
            start, end = addresses.split(b"-")
            file = int(offset, 16), device, int(inode), b"".join(name)
            found.append(Mapping(int(start, 16), int(end, 16), mode, *file))
    return found


def _is_in_arena(address: int, region: Span) -> bool:
    """Whether it is in a thread's malloc arena: an aligned heap that starts with `heap_info`."""
    heap = address - address % _ARENA_BYTES
    if heap < region.start:
        return False
    arena, _, size, usable = libc.view(heap, heap + 32).cast("Q")
    is_heap = (
        0 < arena % _ARENA_BYTES < 256 and size <= usable <= _ARENA_BYTES and not usable % PAGE
    )
    return is_heap and address < heap + usable


class AddressSpace:
    """Finds large allocations and changed pages, by glibc's headers and /proc/self/pagemap."""

    def __init__(self) -> None:
        self._pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)

    def allocations(self, regions: list[Span]) -> list[Span]:
        """The allocations within these regions that glibc gave a mapping of their own."""
        found = []
        for region in joined(regions):  # One allocation can lie in several mappings.
            at = region.start
            while at < region.end and (allocation := self._next_allocation(at, region)):
                found.append(allocation)
                at = allocation.end
        seen = len(found), size_of(found)
        if seen == (counted := libc.mapped_allocations()):
            return found
        # Data can look like a header. If there is one too many, none of its size is trusted.
        excess = seen[1] - counted[1] if seen[0] == counted[0] + 1 else None
        trusted = [each for each in found if each.end - each.start != excess]
        if len(trusted) == len(found):
            raise AllocatorMismatch(f"found (blocks, bytes) {seen} where glibc counts {counted}")
        return trusted

    def private_spans(self, span: Span) -> list[Span]:
        """The pages that exist only in this process: neither untouched nor backed by a file."""
        spans: list[Span] = []
        for start, private in self._windows(span):
            if private.any():
                edges = np.flatnonzero(np.diff(private, prepend=False, append=False))
                addresses = (edges * PAGE + start).tolist()
                spans += map(Span, addresses[::2], addresses[1::2])
        return joined(spans)

    def is_present(self, address: int) -> bool:
        entry = os.pread(self._pagemap, 8, address // PAGE * 8)
        return bool(int.from_bytes(entry, sys.byteorder) >> 61 & _PRESENT)

    def _next_allocation(self, at: int, region: Span) -> Span | None:
        end = region.end
        # Allocations mostly lie side by side, so look at one page before scanning many.
        for span in Span(at, at + PAGE), Span(at + PAGE, end):
            for start, private in self._windows(span):
                pages = np.flatnonzero(private)
                words = np.frombuffer(libc.view(start, start + len(private) * PAGE), np.uint64)
                headers = words.reshape(-1, PAGE // 8)
                plausible = (headers[pages, 0] == 0) & (headers[pages, 1] % PAGE == _IS_MMAPPED)
                for page in pages[plausible].tolist():
                    address = start + page * PAGE
                    length = int(headers[page, 1]) - _IS_MMAPPED
                    if 0 < length <= end - address and not _is_in_arena(address, region):
                        return Span(address, address + length)
        return None

    def _windows(self, span: Span) -> Iterator[tuple[int, NDArray[np.bool_]]]:
        for start in range(span.start, span.end, _WINDOW):
            size = min(_WINDOW, span.end - start) // PAGE * 8
            entries = os.pread(self._pagemap, size, start // PAGE * 8)
            if len(entries) != size:
                raise ParkingError("the kernel's page map is incomplete")
            state = np.frombuffer(entries, np.uint64) >> np.uint64(61)
            yield start, (state == _PRESENT) | (state == _SWAPPED)
