"""Write to the cache folders, so that files appear whole and the front hears of each."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ovswap.model_files.tokenizer_files import tokenizer_folder
from ovswap.protocol.loading import Load, Storage
from ovswap.protocol.storage import UNFINISHED
from ovswap.system import host, links
from ovswap.worker.disk_room import DISK_ROOM


def through_view(order: Load) -> Load:
    """Where an open file would block its folder's removal, load through links to it."""
    if not (host.OPEN_FILES_BLOCK_RENAMES and order.storage):
        return order
    path = Path(order.path)
    folder = path.parent if order.task == "tensors" else tokenizer_folder(path)
    view = links.linked_view(folder, Path(order.storage.view))
    return msgspec.structs.replace(order, path=str(view / path.relative_to(folder)))


def make_private(folder: Path) -> None:
    """Make a model's folder within the cache, for its owner alone."""
    folder.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for each in folder.parent, folder:
        each.mkdir(mode=host.PRIVATE_SUBFOLDER_MODE, exist_ok=True)


@contextlib.contextmanager
def published(file: Path) -> Iterator[Path]:
    """Gives a name to write to. The file appears, whole, only if the block ends well."""
    draft = file.with_name(f"{file.name}.{os.getpid()}{UNFINISHED}")
    try:
        draft.touch(mode=0o600)
        yield draft
        os.replace(draft, file)
        DISK_ROOM.note_change(file)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def mark_used(file: Path) -> bool:
    """Whether it exists. It is given a finer time than the system's own stamp would be."""
    with contextlib.suppress(OSError):
        os.utime(file, ns=(now := time.time_ns(), now))
        return True
    return False


def discard(file: Path) -> None:
    """Remove a file that is damaged, or that a newer one includes."""
    with contextlib.suppress(OSError):
        file.unlink()
        DISK_ROOM.note_change(file)


@contextlib.contextmanager
def pipeline_cache(storage: Storage) -> Iterator[str | None]:
    """A CACHE_DIR for the length of a load, or None if there is no room for one.

    OpenVINO writes its blobs in place, so a first load gets a folder that is published once it has
    succeeded. The front counts what is there when the load ends.
    """
    folder = Path(storage.compiled, "pipeline")
    with contextlib.ExitStack() as stack:
        lent = None
        with contextlib.suppress(OSError):  # Without a cache, loads are only slower.
            if blobs := list(folder.glob("*")):
                for blob in blobs:
                    os.utime(blob)
                lent = folder
            elif stack.enter_context(DISK_ROOM.reserved(storage.blob_bytes)):
                make_private(folder.parent)
                (draft := folder.with_name(f"{os.getpid()}{UNFINISHED}")).mkdir(exist_ok=True)
                lent = draft
        try:
            yield str(lent) if lent else None
        except BaseException:
            if lent:
                shutil.rmtree(lent, ignore_errors=True)  # The cache may be what failed.
            raise
        if lent and lent != folder:
            with contextlib.suppress(OSError):
                shutil.rmtree(folder, ignore_errors=True)
                lent.rename(folder)
                for blob in folder.iterdir():
                    DISK_ROOM.note_change(blob)
