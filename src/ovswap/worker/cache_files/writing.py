"""Write to the cache folders, so that files appear whole and the front hears of each."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ovswap.model_files.tokenizer_files import tokenizer_folder
from ovswap.protocol.base import TENSOR_TASKS
from ovswap.protocol.loading import Load
from ovswap.system import host, links
from ovswap.system.private_files import replacing
from ovswap.worker.cache_files.disk_budget import DISK_BUDGET


def with_linked_view(order: Load) -> Load:
    """Point a load at hard links, where open files would keep their folder from being removed."""
    if not (host.OPEN_FILES_BLOCK_RENAMES and order.storage):
        return order
    path = Path(order.path)
    folder = path.parent if order.task in TENSOR_TASKS else tokenizer_folder(path)
    view = links.linked_view(folder, Path(order.storage.view))
    return msgspec.structs.replace(order, path=str(view / path.relative_to(folder)))


@contextlib.contextmanager
def atomic_write(file: Path) -> Iterator[Path]:
    """Write a file atomically: yields a temporary path, which is renamed unless the body raises."""
    with replacing(file) as temporary:
        yield temporary
    DISK_BUDGET.note_change(file)


def discard(file: Path) -> None:
    """Remove a file that is damaged, or that a newer one includes."""
    with contextlib.suppress(OSError):
        file.unlink()
        DISK_BUDGET.note_change(file)
