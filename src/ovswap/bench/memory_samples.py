"""Watch processes' memory from a thread."""

import contextlib
from collections.abc import Iterator

from ovswap.system import host
from ovswap.system.periodic import calling_every


@contextlib.contextmanager
def memory_samples(*pids: int, every: float = 0.05) -> Iterator[list[int]]:
    """The processes' private memory together, from the start of the `with` to its end."""
    samples: list[int] = []

    def sample() -> None:
        samples.append(sum(map(host.private_bytes, pids)))

    sample()
    with calling_every(every, sample):
        yield samples
