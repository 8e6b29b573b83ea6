"""python scenarios.py NAME FOLDER SCALE. Each takes over its process's memory, so runs alone."""

import ctypes
import errno
import mmap
import os
import random
import stat
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from ovswap.worker.parking import ParkingError, libc, linux, open_parking
from ovswap.worker.parking.address_space import AddressSpace, Span, mappings

MIB = 1 << 20
c = ctypes.CDLL(None)
c.malloc.restype = c.calloc.restype = c.realloc.restype = ctypes.c_void_p
c.realloc.argtypes = ctypes.c_void_p, ctypes.c_size_t
c.free.argtypes = (ctypes.c_void_p,)


def filled(size, byte=7):
    return ctypes.memset(c.malloc(size), byte, size)


def spill(limit=sys.maxsize):
    slices = 1
    while not parking.spill_slice(limit):
        slices += 1
    return slices


def evict():
    with mock.patch.dict(os.environ, OVSWAP_PAGE_OUT_PARKED="1"):
        parking.park([], is_memory_needed=True)


def private_bytes(address, size):
    start = address // libc.PAGE * libc.PAGE
    return sum(
        end - start for start, end in AddressSpace().private_spans(Span(start, start + size))
    )


def spill_descriptor():
    links = {int(n): Path("/proc/self/fd", n) for n in os.listdir("/proc/self/fd")}
    return next(
        n for n, link in links.items() if link.exists() and str(folder) in os.readlink(link)
    )


def resident_kib(address):
    lines = iter(Path("/proc/self/smaps").read_text().splitlines())
    for line in lines:
        start, _, end = line.split()[0].partition("-")
        if end and int(start, 16) <= address < int(end, 16):
            return int(next(each for each in lines if each.startswith("Rss:")).split()[1])
    raise LookupError(address)


def random_allocations_keep_their_contents():
    """Blocks shrink, grow, die and are reborn at the same address, even between slices."""
    linux.SLICE_BYTES = MIB
    for seed in range(3 * scale):
        dice, blocks = random.Random(seed), {}
        for _ in range(150):
            address = dice.choice(list(blocks)) if blocks else None
            size = dice.choice([200_000, 300_000, 600_000, 1_500_000])
            action = dice.choice(
                ["new", "free", "resize", "write", "write", "slice", "spill", "evict"]
            )
            if action == "new" or address is None:
                # Shared memory is no block, so the expected bytes never pass through the file.
                blocks[c.calloc(size, 1)] = mmap.mmap(-1, size)
            elif action == "free":
                c.free(address)
                del blocks[address]
            elif action == "resize":
                old, new = blocks.pop(address), mmap.mmap(-1, size)
                kept = min(size, len(old))
                new[:kept] = old[:kept]
                address = c.realloc(address, size)
                ctypes.memset(address + kept, 0, size - kept)
                blocks[address] = new
            elif action == "write":
                at = dice.randrange(len(blocks[address]))
                count = min(dice.choice([1, 5000, 400_000]), len(blocks[address]) - at)
                byte = dice.randrange(1, 256)
                ctypes.memset(address + at, byte, count)
                blocks[address][at : at + count] = bytes([byte]) * count
            elif action == "slice":
                parking.spill_slice(sys.maxsize)
            else:
                spill()
                if action == "evict":
                    evict()
            if dice.random() < 0.2:
                for each, expected in blocks.items():
                    assert zlib.crc32(libc.view(each, each + len(expected))) == zlib.crc32(expected)
        for each, expected in blocks.items():
            assert ctypes.string_at(each, len(expected)) == expected[:], seed
            c.free(each)


def a_spill_is_sliced_and_later_ones_write_only_changes():
    size = 3 * linux.SLICE_BYTES
    block = filled(size)
    assert spill() >= 3
    assert private_bytes(block, size) == libc.PAGE
    ctypes.memset(block + MIB, 9, 100)
    with mock.patch("os.pwrite", wraps=os.pwrite) as write:
        assert spill() == 1
    assert sum(len(call.args[1]) for call in write.call_args_list) < MIB
    evict()
    assert ctypes.string_at(block + MIB - 1, 2) == b"\7\11"


def one_false_header_is_left_alone():
    block = filled(4 * MIB)
    decoy = mmap.mmap(-1, MIB, flags=mmap.MAP_PRIVATE)
    decoy[:] = bytes(8) + (MIB // 2 + 2).to_bytes(8, "little") + b"\1" * (MIB - 16)
    spill()
    assert private_bytes(block, 4 * MIB) == libc.PAGE
    assert private_bytes(ctypes.addressof(ctypes.c_char.from_buffer(decoy)), MIB) == MIB


def false_headers_in_a_threads_arena_are_passed_over():
    block = filled(4 * MIB)
    with ThreadPoolExecutor() as threads:
        start = threads.submit(filled, 16 * libc.PAGE).result()
    for page in range(1, 9):
        address = start - start % libc.PAGE + page * libc.PAGE
        ctypes.memmove(address, bytes(8) + (libc.PAGE + 2).to_bytes(8, "little"), 16)
    spill()
    assert private_bytes(block, 4 * MIB) == libc.PAGE


def more_false_headers_are_retried_then_refused():
    block = filled(4 * MIB)
    decoy = mmap.mmap(-1, MIB, flags=mmap.MAP_PRIVATE)
    for start in 8, MIB // 2 + 8:
        decoy[start : start + 8] = (MIB // 2 + 2).to_bytes(8, "little")
    assert not parking.spill_slice(sys.maxsize)
    with pytest.raises(ParkingError, match="glibc counts"):
        spill()
    assert private_bytes(block, 4 * MIB) == 4 * MIB
    decoy.close()
    spill()
    assert private_bytes(block, 4 * MIB) == libc.PAGE


def a_failed_write_or_sync_leaves_memory_private_and_writable():
    block = filled(4 * MIB)
    for call in "os.pwrite", "os.fdatasync":
        full = OSError(errno.ENOSPC, "No space left on device")
        with mock.patch(call, side_effect=full), pytest.raises(ParkingError, match="No space"):
            spill()
        assert private_bytes(block, 4 * MIB) == 4 * MIB
        assert ctypes.string_at(block, 4 * MIB) == b"\7" * 4 * MIB
        ctypes.memset(block, 7, 4 * MIB)


def memory_is_read_only_while_it_is_written_out():
    middle, modes = filled(4 * MIB) + MIB, []
    look = lambda _: modes.extend(m.mode for m in mappings() if m.start <= middle < m.end)  # noqa: E731
    with mock.patch("os.fdatasync", look):
        spill()
    assert modes == [b"r--p"]


def freed_blocks_give_their_disk_space_back():
    kept, freed = filled(8 * MIB), filled(32 * MIB)
    spill()
    assert parking.disk_bytes() >= 39 * MIB
    c.free(freed)
    spill()
    assert 7 * MIB < parking.disk_bytes() < 10 * MIB
    evict()
    assert ctypes.string_at(kept, 8 * MIB) == b"\7" * 8 * MIB


def the_disk_limit_is_kept():
    filled(32 * MIB)
    with pytest.raises(ParkingError, match="diskBudget"):
        spill(limit=8 * MIB)
    assert parking.disk_bytes() <= 8 * MIB


def only_pages_that_hold_data_are_stored_and_prefetched():
    block = c.calloc(256 * MIB, 1)
    ctypes.memset(block, 7, 16 * MIB)
    spill()
    assert parking.disk_bytes() < 22 * MIB
    evict()
    assert resident_kib(block + MIB) < 4096
    parking.wake([])
    spill()  # This waits for the reading.
    assert resident_kib(block + MIB) > 15 * 1024
    assert resident_kib(block + 100 * MIB) < 4096


def the_file_is_private_and_has_no_name():
    status = os.fstat(spill_descriptor())
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    assert not os.listdir(folder)


def tmpfs_is_refused():
    with pytest.raises(ParkingError, match="tmpfs"):
        open_parking(Path("/dev/shm"))


def the_interpreter_can_work_during_a_spill():
    def busy(descriptor):
        for number in range(2000):
            getattr(int, sys.intern(f"name_{number}"), None)

    filled(4 * MIB)
    with mock.patch("os.fdatasync", busy):
        spill()
    assert parking.disk_bytes() > 3 * MIB


if __name__ == "__main__":
    folder, scale = Path(sys.argv[2]), int(sys.argv[3])
    parking = open_parking(folder)
    globals()[sys.argv[1]]()
