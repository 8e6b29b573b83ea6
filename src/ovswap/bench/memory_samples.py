"""Watch processes' memory from a thread."""

import contextlib
import threading
from collections.abc import Iterator

from ovswap.system import host


@contextlib.contextmanager
def memory_samples(*pids: int, every: float = 0.05) -> Iterator[list[int]]:
    """The processes' private memory together, from the start of the `with` to its end."""
    samples, done = [sum(map(host.private_bytes, pids))], threading.Event()

    def sample() -> None:
        while not done.wait(every):
            samples.append(sum(map(host.private_bytes, pids)))

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()
