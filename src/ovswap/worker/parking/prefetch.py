"""Read spilled memory back with several streams, which a disk serves far faster than one."""

import sys

assert sys.platform == "linux"

import mmap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from ovswap.worker.parking import libc
from ovswap.worker.parking.address_space import Span

_STREAMS = 4
_CHUNK_BYTES = 8 << 20


def prefetch(spans: list[Span]) -> None:
    """Waits for the reads: an engine's step holds the GIL, which would stall them."""
    chunks = [
        Span(start, min(span.end, start + _CHUNK_BYTES))
        for span in spans
        for start in range(span.start, span.end, _CHUNK_BYTES)
    ]
    pending = iter(chunks)
    with ThreadPoolExecutor(_STREAMS) as streams:
        for _ in range(_STREAMS):
            streams.submit(_read, pending)


def _read(chunks: Iterator[Span]) -> None:
    for chunk in chunks:
        if not libc.advise(*chunk, libc.MADV_POPULATE_READ):  # Before Linux 5.14.
            libc.advise(*chunk, mmap.MADV_WILLNEED)
