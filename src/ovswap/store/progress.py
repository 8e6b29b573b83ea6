"""Tell the user what long work is doing. A server that is pulling shows the last line."""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator

from ovswap.system.periodic import calling_every

Report = Callable[[str, int | None], None]
"""Takes what is being done now, and how many percent of that are done, if that is known."""

_SECONDS_BETWEEN_LINES = 5
_SECONDS_BETWEEN_PERCENTAGES = 1
_PERCENT_DONE = re.compile(r"(\d{1,3})% done\Z")
_TIME_AND_PERCENT = re.compile(r", after \d+ s(, \d+% done)?\Z")


def print_status(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def time_and_percent(seconds: float, percent: int | None) -> str:
    return f"after {seconds:.0f} s" + ("" if percent is None else f", {percent}% done")


def percent_in(line: str) -> int | None:
    return int(done[1]) if (done := _PERCENT_DONE.search(line)) else None


def step_in(line: str) -> str:
    """What a logged line says is being done, without its time and percentage."""
    return _TIME_AND_PERCENT.sub("", line).strip()


def progress_line() -> contextlib.AbstractContextManager[Report]:
    """A terminal gets one line, which is drawn again and again and goes at the end. A log gets a
    new line now and then."""
    return _redrawn_line() if sys.stderr.isatty() else _logged_lines()


@contextlib.contextmanager
def _redrawn_line() -> Iterator[Report]:
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    step = Column(no_wrap=True, overflow="ellipsis", ratio=1)
    with progress.Progress(
        progress.SpinnerColumn("line"),
        progress.TextColumn("{task.description}", markup=False, table_column=step),
        progress.BarColumn(20),
        progress.TextColumn("{task.fields[percent]:>4}"),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        expand=True,
        redirect_stdout=False,  # It may be a pipe that waits for the result.
    ) as line:
        task = line.add_task("", total=None, percent="")

        def report(step: str, percent: int | None) -> None:
            text = "".join(filter(str.isprintable, step))
            # A total that is reached stops the spinner and the clock, though more may follow.
            line.tasks[0].total = None if percent is None else 100.01
            shown = "" if percent is None else f"{percent}%"
            line.update(task, description=text, completed=percent or 0, percent=shown)

        yield report


@contextlib.contextmanager
def _logged_lines() -> Iterator[Report]:
    """A thread prints them, so that the last line is true also while the work is stalled."""
    began = printed_at = time.monotonic()
    printed_percent: int | None = None
    latest: tuple[str, int | None] = ("still working", None)

    def report(step: str, percent: int | None) -> None:
        nonlocal latest
        latest = step, percent

    def print_if_due() -> None:
        nonlocal printed_at, printed_percent
        (step, percent), now = latest, time.monotonic()
        if percent != printed_percent or now - printed_at >= _SECONDS_BETWEEN_LINES:
            print_status(f"  {step}, {time_and_percent(now - began, percent)}")
            printed_at, printed_percent = now, percent

    with calling_every(_SECONDS_BETWEEN_PERCENTAGES, print_if_due):
        yield report
