"""Short lists of the names that were used last, which spare a search through a folder.

A list is a hint. Without it, stored conversations are still found, up to their last whole block.
"""

import contextlib
from pathlib import Path
from typing import Annotated

import msgspec

from ovswap.system.private_files import mark_used
from ovswap.worker.cache_files.writing import atomic_write

SUFFIX = ".recent"
MAX_NAMES = 8
MAX_BYTES = 512

_VERSION = 1


class _List(msgspec.Struct, frozen=True):
    version: int
    names: list[Annotated[str, msgspec.Meta(pattern=r"^[\w ]+$")]]


def read_recent(file: Path) -> list[str] | None:
    """The newest first. None if there is no such list, or it cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        stored = msgspec.msgpack.decode(file.read_bytes(), type=_List)
        if stored.version == _VERSION:
            return stored.names[:MAX_NAMES]
    return None


def put_first(file: Path, name: str, listed: list[str]) -> None:
    """Make `name` the newest, ahead of those of `listed`, which `read_recent` gave."""
    if listed[:1] != [name] or not mark_used(file):
        names = [name, *(each for each in listed if each != name)][:MAX_NAMES]
        with atomic_write(file) as unfinished:
            unfinished.write_bytes(msgspec.msgpack.encode(_List(_VERSION, names)))
