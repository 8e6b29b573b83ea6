"""What a check of a model found, kept beside its compiled blob so that the check runs once."""

import contextlib
import os
from pathlib import Path
from typing import TypeVar

import msgspec

from ovswap.system.private_files import make_private_folder
from ovswap.worker.cache_files.writing import atomic_write


class Versioned(msgspec.Struct, frozen=True):
    version: int


V = TypeVar("V", bound=Versioned)


def read_result(file: Path | None, kind: type[V], version: int) -> V | None:
    result = None
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if file:
            result = msgspec.json.decode(file.read_bytes(), type=kind)
            os.utime(file)
    return result if result and result.version == version else None


def write_result(file: Path | None, result: Versioned) -> None:
    with contextlib.suppress(OSError):  # Then the next worker checks again.
        if file:
            make_private_folder(file.parent)
            with atomic_write(file) as unfinished:
                unfinished.write_bytes(msgspec.json.encode(result))
