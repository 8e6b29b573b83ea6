"""A stored response as a file: a line of JSON that lists its sections, and then those sections.

A reader takes only the sections that it needs, so a reference to a short reply does not cost
reading the pictures that prompted it.
"""

import errno
import os
import shutil
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO

import msgspec

from ovswap.system.private_files import make_private_folder, mark_used, replacing

FORMAT_VERSION = 1

Sections = Mapping[str, bytes]

_MAX_HEADER_BYTES = 4096
_MIN_FREE_BYTES = 256 << 20


class UnreadableResponse(Exception):
    """Its message follows the response's name, as in "resp_1 is damaged"."""


class _Versioned(msgspec.Struct):
    version: int


class _Section(msgspec.Struct):
    size: int
    crc32: int


class _Header(_Versioned):
    name: str
    """Whose response it is, and which. A file that was copied to another place answers nobody."""
    sections: dict[str, _Section]
    """In the order in which they follow."""


def encode(name: str, sections: Sections) -> bytes:
    listed = {key: _Section(len(each), zlib.crc32(each)) for key, each in sections.items()}
    header = msgspec.json.encode(_Header(FORMAT_VERSION, name, listed))
    return b"".join((header, b"\n", *sections.values()))


def decode(file: IO[bytes], name: str, wanted: Iterable[str]) -> Sections:
    damaged, line = UnreadableResponse("is damaged"), file.readline(_MAX_HEADER_BYTES)
    try:
        if (version := msgspec.json.decode(line, type=_Versioned).version) != FORMAT_VERSION:
            raise UnreadableResponse(f"has format {version}, which this ovswap cannot read")
        header = msgspec.json.decode(line, type=_Header)
    except (ValueError, RecursionError):
        raise damaged from None
    starts, end = {}, len(line)
    for key, section in header.sections.items():
        if section.size < 0:
            raise damaged
        starts[key], end = end, end + section.size
    if header.name != name or end != file.seek(0, os.SEEK_END):
        raise damaged
    sections = {}
    for key in wanted:
        if key not in starts:
            raise damaged
        file.seek(starts[key])
        sections[key] = file.read(header.sections[key].size)
        if zlib.crc32(sections[key]) != header.sections[key].crc32:
            raise damaged
    return sections


def write(file: Path, content: bytes) -> None:
    """Atomically, and for its owner alone. Raises OSError if that would nearly fill the disk."""
    root = file.parents[2]
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if shutil.disk_usage(root).free < len(content) + _MIN_FREE_BYTES:
        raise OSError(errno.ENOSPC, f"the disk has less than {_MIN_FREE_BYTES >> 20} MiB free")
    try:
        _write_in_private_folder(file, content)
    except FileNotFoundError:  # Pruning has just removed a folder that was empty.
        _write_in_private_folder(file, content)


def _write_in_private_folder(file: Path, content: bytes) -> None:
    make_private_folder(file.parent)
    with replacing(file) as temporary:
        temporary.write_bytes(content)
        mark_used(temporary)
