"""How fast this machine's memory and disk deliver a model's weights, which bounds any server."""

import mmap
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from ovswap.system import host

_DISK_STREAMS = 4
_READ_BYTES = 8 << 20


def memory_bandwidth(file: Path) -> float:
    """Bytes a second, as a thread on each core reads its share of the mapped file."""
    with file.open("rb") as content:
        mapping = mmap.mmap(content.fileno(), 0, access=mmap.ACCESS_READ)
    words = np.frombuffer(mapping, np.uint32, len(mapping) // 4)
    shares = np.array_split(words, psutil.cpu_count(logical=False) or 1)
    # The first pass maps the pages.
    passes = [_seconds(lambda at: shares[at].max(), len(shares)) for _ in range(6)][1:]
    return words.nbytes / float(np.median(passes))


def disk_speed(file: Path) -> float:
    """Bytes a second, in as many streams as a wake uses. Raises OSError."""
    host.drop_from_page_cache(file)
    size = file.stat().st_size

    def read(stream: int) -> None:
        buffer = bytearray(_READ_BYTES)
        with file.open("rb", buffering=0) as content:
            for offset in range(stream * _READ_BYTES, size, _DISK_STREAMS * _READ_BYTES):
                content.seek(offset)
                content.readinto(buffer)

    return size / _seconds(read, _DISK_STREAMS)


def _seconds(work: Callable[[int], object], count: int) -> float:
    with ThreadPoolExecutor(count) as threads:
        began = time.perf_counter()
        list(threads.map(work, range(count)))
        return time.perf_counter() - began
