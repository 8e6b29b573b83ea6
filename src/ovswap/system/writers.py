"""Find out whether another program is still writing a file.

Many downloaders and copiers set a file's size first. Until they finish, it reads as whole, with
zeros for what is missing.
"""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from ovswap.system import host

_WAIT_SECONDS = 1.0
_TAIL_BYTES = 64 << 10
_RECENT_SECONDS = 300


class StillBeingWritten(OSError):
    pass


def refuse_unfinished(files: Iterable[Path]) -> None:
    """Raises StillBeingWritten. A writer that is just about to finish is waited for."""
    deadline = time.monotonic() + _WAIT_SECONDS
    for file in files:
        while evidence := _evidence_of_writing(file):
            if time.monotonic() > deadline:
                raise StillBeingWritten(f"{file} is still being written: {evidence}")
            time.sleep(0.05)


def _evidence_of_writing(file: Path) -> str | None:
    with contextlib.suppress(OSError):  # Whoever reads it will report that.
        if is_open := host.has_writer(file):
            return "another program has it open for writing"
        if is_open is None and _is_new_and_ends_in_zeros(file):
            return "it was changed a moment ago, and its end is still blank"
    return None


def _is_new_and_ends_in_zeros(file: Path) -> bool:
    status = file.stat()
    if status.st_size < _TAIL_BYTES or abs(time.time() - status.st_mtime) > _RECENT_SECONDS:
        return False
    with file.open("rb") as content:
        content.seek(-_TAIL_BYTES, os.SEEK_END)
        return content.read() == bytes(_TAIL_BYTES)
