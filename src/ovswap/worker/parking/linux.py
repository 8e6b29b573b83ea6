"""Park by moving large allocations into a file that is mapped at the same addresses."""

import sys

assert sys.platform == "linux"

import gc
import mmap
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ovswap.worker.parking import libc
from ovswap.worker.parking.address_space import AddressSpace, AllocatorMismatch, mappings
from ovswap.worker.parking.base import REMAPPING, ParkingError
from ovswap.worker.parking.libc import PAGE
from ovswap.worker.parking.prefetch import Prefetcher
from ovswap.worker.parking.spans import Span, joined, overlap, pieces, size_of
from ovswap.worker.parking.spill_file import SpillFile

SLICE_BYTES = 64 << 20
_MMAP_THRESHOLD = 128 << 10
_BRIDGED_GAP = 8 * PAGE  # Writing a few clean pages is cheaper than one more mapping.
_CHUNK_BYTES = 8 << 20
_MIN_FREE_DISK_BYTES = 256 << 20
_MISMATCH_RETRIES = 5


class LinuxParking:
    """Spills in slices, so that a request can interrupt. Its constructor runs a self-test."""

    def __init__(self, folder: Path) -> None:
        if not libc.HAS_MALLINFO2:
            raise ParkingError("parking needs glibc 2.33 or later")
        libc.set_mmap_threshold(_MMAP_THRESHOLD)
        self._folder = folder
        self._mismatches = 0
        self._prefetcher = Prefetcher()
        self._spilled: list[Span] = []
        self._weights: list[Span] = []
        """The first spill's spans that are still in use. Later spills add mostly KV blocks."""
        sample = np.arange(1 << 17, dtype=np.uint64)
        with _spill_guard():
            self._memory = AddressSpace()
            self._file = SpillFile(folder, near=sample.ctypes.data)
            # The interpreter's own tables stay put: it may write to them in the midst of a spill.
            _, found = self._scan()
            self._excluded = {s for s in found if not s.start <= sample.ctypes.data < s.end}
        self._self_test(sample)
        self._weights = []

    def disk_bytes(self) -> int:
        return self._file.disk_bytes()

    def spill_slice(self, disk_limit: int) -> bool:
        self._prefetcher.finish()
        try:
            with REMAPPING, _spill_guard():
                done = self._spill_slice(disk_limit)
        except AllocatorMismatch:
            # A thread may still have been freeing what the last request used.
            self._mismatches += 1
            if self._mismatches > _MISMATCH_RETRIES:
                self._mismatches = 0
                raise
            time.sleep(0.01 * self._mismatches)
            return False
        self._mismatches = 0
        return done

    def park(self, mapped_weights: list[Span], *, is_memory_needed: bool) -> None:
        libc.trim_heap()
        # Otherwise the kernel, short of memory, drops the waking model's new pages before these.
        # It slows the next wake by a few milliseconds, so it is not done with memory to spare.
        if is_memory_needed:
            for span in *joined(self._spilled, PAGE), *mapped_weights:
                libc.advise(*span, libc.MADV_COLD)
        if os.environ.get("OVSWAP_PAGE_OUT_PARKED"):  # How a benchmark imitates a shortage.
            for span in *self._spilled, *mapped_weights:
                libc.advise(*span, libc.MADV_PAGEOUT)
            os.posix_fadvise(self._file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def wake(self, mapped_weights: list[Span], *, everything: bool = False) -> None:
        spilled = joined(self._spilled if everything else self._weights, PAGE)
        # Mappings are handed out downwards, so this is the order in which the layers run.
        wanted = [pieces(spilled, _CHUNK_BYTES)[::-1], pieces(mapped_weights, _CHUNK_BYTES)]
        # Going through pages that never left would take CPU time from the first token.
        if missing := [each for part in wanted if not self._is_present(part) for each in part]:
            self._prefetcher.start(missing)

    def _is_present(self, chunks: list[Span]) -> bool:
        return all(self._memory.is_present((start + end) // 2) for start, end in chunks)

    def prefetch_ended_at(self) -> float | None:
        return self._prefetcher.ended_at()

    def _scan(self) -> tuple[list[Span], list[Span]]:
        """Where the file is mapped, and where the large allocations are."""
        current = mappings()
        mapped = self._file.mapped_spans(current)
        anonymous = [Span(m.start, m.end) for m in current if m.mode == b"rw-p" and not m.name]
        return mapped, self._memory.allocations(sorted(anonymous + mapped))

    def _spill_slice(self, disk_limit: int) -> bool:
        # Memory is freed and its addresses reused between slices, so look again each time.
        mapped, allocations = self._scan()
        chosen, done = self._choose_slice(allocations)
        self._file.release_unmapped(mapped)
        after = joined(sorted(mapped + chosen))
        self._check_disk_space(size_of(after), size_of(after) - size_of(mapped), disk_limit)
        if chosen:
            self._file.write_and_remap(chosen)
        # Weights are read in huge pages. For KV blocks, that would read all their neighbours.
        if not self._weights:
            for span in chosen:
                libc.advise(*span, mmap.MADV_HUGEPAGE)
        self._spilled = after
        if done:
            self._weights = overlap(self._weights or after, after)
        return done

    def _choose_slice(self, allocations: list[Span]) -> tuple[list[Span], bool]:
        chosen: list[Span] = []
        remaining = SLICE_BYTES
        for allocation in allocations:
            if allocation in self._excluded or not self._file.covers(allocation):
                continue
            # The header's page stays anonymous: glibc writes to it, and mremap cannot move or grow
            # an allocation that lies in two kinds of mapping, so realloc copies it instead.
            changed = self._memory.private_spans(Span(allocation.start + PAGE, allocation.end))
            for span in joined(changed, _BRIDGED_GAP):
                chosen.append(Span(span.start, min(span.end, span.start + remaining)))
                remaining -= chosen[-1].end - span.start
                if not remaining:
                    return chosen, False
        return chosen, True

    def _check_disk_space(self, total: int, growth: int, disk_limit: int) -> None:
        if total > disk_limit:
            raise ParkingError(f"it needs more than the {disk_limit >> 20} MiB left of diskBudget")
        if growth and shutil.disk_usage(self._folder).free - growth < _MIN_FREE_DISK_BYTES:
            raise ParkingError(f"the disk that holds {self._folder} is nearly full")

    def _self_test(self, sample: np.ndarray[tuple[int], np.dtype[np.uint64]]) -> None:
        """Spill, change, spill again and read back from the disk."""
        first_whole_page = -(-sample.ctypes.data // PAGE) * PAGE
        inside = Span(first_whole_page, first_whole_page + sample.nbytes // 2)
        for _ in range(2):
            sample[::1000] += 1
            expected = hash(sample.tobytes())
            if not self._memory.private_spans(inside):
                raise ParkingError("the kernel's page map does not show changed pages")
            while not self.spill_slice(disk_limit=sys.maxsize):
                pass
            os.posix_fadvise(self._file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            if self._memory.private_spans(inside):
                raise ParkingError("large allocations do not come from glibc's allocator")
            if hash(sample.tobytes()) != expected:
                raise ParkingError("spilled memory did not read back unchanged")


@contextmanager
def _spill_guard() -> Iterator[None]:
    """Keep the interpreter from freeing memory, and turn an OSError into a ParkingError."""
    gc.disable()  # A finalizer could free memory between finding it and mapping over it.
    # A name pushed out of this cache can be freed, which writes to the table of interned strings.
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    try:
        yield
    except OSError as error:
        raise ParkingError(f"the spill file failed: {error}") from error
    finally:
        gc.enable()
