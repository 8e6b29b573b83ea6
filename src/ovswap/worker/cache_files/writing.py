"""Write to the cache folders, so that files appear whole and the front hears of each."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ovswap.model_files.tokenizer_files import tokenizer_folder
from ovswap.protocol.base import TENSOR_TASKS
from ovswap.protocol.loading import Load
from ovswap.protocol.storage import UNFINISHED
from ovswap.system import host, links
from ovswap.worker.cache_files.disk_budget import DISK_BUDGET


def with_linked_view(order: Load) -> Load:
    """Point a load at hard links, where open files would keep their folder from being removed."""
    if not (host.OPEN_FILES_BLOCK_RENAMES and order.storage):
        return order
    path = Path(order.path)
    folder = path.parent if order.task in TENSOR_TASKS else tokenizer_folder(path)
    view = links.linked_view(folder, Path(order.storage.view))
    return msgspec.structs.replace(order, path=str(view / path.relative_to(folder)))


def make_private_folder(folder: Path) -> None:
    """Make a model's folder within the cache, for its owner alone."""
    folder.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for each in folder.parent, folder:
        each.mkdir(mode=host.PRIVATE_SUBFOLDER_MODE, exist_ok=True)


@contextlib.contextmanager
def atomic_write(file: Path) -> Iterator[Path]:
    """Write a file atomically: yields a temporary path, which is renamed unless the body raises."""
    temporary = file.with_name(f"{file.name}.{os.getpid()}{UNFINISHED}")
    try:
        temporary.touch(mode=0o600)
        yield temporary
        os.replace(temporary, file)
        DISK_BUDGET.note_change(file)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def mark_used(file: Path) -> bool:
    """Set its time to now, more finely than a plain `utime` would. Returns whether it exists."""
    with contextlib.suppress(OSError):
        os.utime(file, ns=(now := time.time_ns(), now))
        return True
    return False


def discard(file: Path) -> None:
    """Remove a file that is damaged, or that a newer one includes."""
    with contextlib.suppress(OSError):
        file.unlink()
        DISK_BUDGET.note_change(file)
