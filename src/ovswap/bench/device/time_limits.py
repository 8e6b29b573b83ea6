"""Share the run's time among its steps, and end whatever a step has left running."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

import psutil

from ovswap.errors import OvswapError

_ENDING_SECONDS = 10
_MAX_SHARES = 2.5
"""A slow step may take this many even shares, so that one that hangs leaves time for the rest."""


def time_for_step(seconds_left: float, steps_left: int) -> tuple[float, float]:
    """The seconds after which it should begin no more rounds, and those after which it is ended."""
    share = seconds_left / steps_left
    return share, min(_MAX_SHARES * share, seconds_left * (1 if steps_left == 1 else 0.7))


def run_within(seconds: float, step: Callable[[], None]) -> None:
    """Raises what the step raises, or OvswapError if it overruns. No child process outlasts it.

    It runs in a thread, since a driver can block a call for ever, and on Windows Ctrl-C does not
    interrupt a read. Once its processes have gone, the thread's next call to them fails.
    """
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            step()
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    deadline = time.monotonic() + seconds
    try:
        threading.Thread(target=run, daemon=True).start()
        while not outcome.done():
            if time.monotonic() > deadline:
                raise OvswapError(f"it hung or was too slow, and was ended after {seconds:.0f} s")
            time.sleep(0.1)
    finally:
        deadline = time.monotonic() + _ENDING_SECONDS
        while not outcome.done() and time.monotonic() < deadline:
            kill_descendants()
            time.sleep(0.1)
        kill_descendants()
    outcome.result()


def kill_descendants() -> None:
    """Waits for them, since on Windows their files cannot be deleted until they have gone."""
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _ENDING_SECONDS
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
