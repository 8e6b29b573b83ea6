"""Read a parked model back with several streams, which a disk serves far faster than one."""

import sys

assert sys.platform == "linux"

import mmap
import threading
import time

from ovswap.worker.parking import libc
from ovswap.worker.parking.spans import Span

_STREAMS = 4


class Prefetcher:
    """Reads in the background, each thread within one system call, since a step holds the GIL.

    Where the kernel has no call that takes a list of ranges, `start` waits for the reading.
    """

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._ended_at = 0.0

    def start(self, chunks: list[Span]) -> None:
        self.finish()
        shares = [chunks[stream::_STREAMS] for stream in range(_STREAMS)]
        self._threads = [threading.Thread(target=self._read, args=(s,)) for s in shares if s]
        for thread in self._threads:
            thread.start()
        if not libc.can_populate_many():
            self.finish()

    def finish(self) -> None:
        while self._threads:
            self._threads.pop().join()

    def ended_at(self) -> float | None:
        return None if any(each.is_alive() for each in self._threads) else self._ended_at

    def _read(self, chunks: list[Span]) -> None:
        if not (libc.can_populate_many() and libc.populate_many(chunks)):
            for chunk in chunks:
                if not libc.advise(*chunk, libc.MADV_POPULATE_READ):  # Before Linux 5.14.
                    libc.advise(*chunk, mmap.MADV_WILLNEED)
        self._ended_at = time.monotonic()
