"""Call a function at intervals, from a thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def calling_every(seconds: float, function: Callable[[], None]) -> Iterator[None]:
    """The first call comes after one interval, and none comes after the `with`."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            function()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
