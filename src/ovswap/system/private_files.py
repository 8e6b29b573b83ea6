"""Write cache files that appear whole, and that only their owner can read."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from ovswap.system import host

UNFINISHED = ".unfinished"
"""The suffix of a file or folder that is still being written."""


def make_private_folder(folder: Path) -> None:
    """Make a folder two levels within the cache."""
    folder.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for each in folder.parent, folder:
        each.mkdir(mode=host.PRIVATE_SUBFOLDER_MODE, exist_ok=True)


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yields a temporary path, which takes the file's place unless the body raises."""
    temporary = file.with_name(f"{file.name}.{os.getpid()}{UNFINISHED}")
    try:
        temporary.touch(mode=0o600)
        yield temporary
        os.replace(temporary, file)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def mark_used(file: Path) -> bool:
    """Set its time to now, more finely than a plain `utime` would. Returns whether it exists."""
    with contextlib.suppress(OSError):
        os.utime(file, ns=(now := time.time_ns(), now))
        return True
    return False
