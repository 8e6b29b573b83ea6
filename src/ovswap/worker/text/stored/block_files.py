"""Stored conversations: a file for each block of the KV cache, named by its identity.

A file is `OWNER/XX/PARENT-KEY.block`, where XX is how the parent's key begins. It holds a 4-byte
length, a MessagePack header, and then each part: one layer's keys or values, in the cache's own
layout. The header and each part are followed by their CRC-32. Version 1 is in `segments`.

A whole block is found by its name. For one that matches only in part, `OWNER/XX/PARENT.recent`
lists the keys of the parent's newest children, so no work grows with the size of the store.
"""

import contextlib
import itertools
import os
import struct
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import cachetools
import msgspec

from ovswap.protocol.loading import Storage
from ovswap.system import host
from ovswap.system.private_files import make_private_folder, mark_used
from ovswap.worker.cache_files.disk_budget import DISK_BUDGET
from ovswap.worker.cache_files.writing import atomic_write, discard
from ovswap.worker.text.decoding.cache import CacheScope, common_length
from ovswap.worker.text.stored import recent
from ovswap.worker.text.stored.identity import Key, key_of, root_key

FORMAT_VERSION = 3
MIN_STORED = 128
"""A conversation with fewer tokens is prefilled about as quickly."""
MAX_OPEN_FILES = 128

_NO_OWNER = "anyone"
_WORD = struct.Struct("<I")
_MAX_HEADER = 1 << 16
_MAX_SCANNED_NAMES = 512
_LATEST_OWNERS = f"latest{recent.SUFFIX}"
_REMEMBERED_HEADERS = 2048


class Damaged(Exception):
    pass


class _Header(msgspec.Struct, frozen=True):
    version: int
    parent: Key
    tokens: list[int]
    part_sizes: list[int]


class NewBlock(NamedTuple):
    scope: CacheScope
    parent: Key
    tokens: list[int]
    part_sizes: list[int]
    number: int | None
    """How its cache knows it. None if that no longer has all of it, so it can only be renewed."""
    replaces_shorter: bool = True
    """A file with only its first tokens is then of no more use."""


@dataclass(frozen=True)
class StoredBlock:
    file: Path
    header: _Header

    def read(self, which: Iterable[int] | None = None) -> list[bytes]:
        """Its parts, or those in these places. Raises Damaged, having removed the file."""
        sizes, parts = self.header.part_sizes, []
        try:
            with self.file.open("rb", buffering=0) as file:
                if _read_header(file) != self.header:
                    raise ValueError("it has been replaced")
                starts = list(itertools.accumulate(sizes, initial=file.tell()))
                for at in range(len(sizes)) if which is None else which:
                    file.seek(starts[at] + at * _WORD.size)
                    parts.append(read_checked(file, sizes[at]))
        except (OSError, ValueError, struct.error) as error:
            _remove_with_descendants(self.file)
            raise Damaged(f"{self.file.name}: {error}") from error
        return parts

    def read_or_report(self, which: Iterable[int] | None = None) -> list[bytes] | None:
        try:
            return self.read(which)
        except Damaged as error:
            message = f"Part of a conversation will be read again: {error}"
            print(message, file=sys.stderr, flush=True)
            return None

    def touch(self) -> None:
        mark_used(self.file)
        mark_used(_list_of_children(self.file.parent.parent, self.header.parent.hex()))


class BlockFiles:
    """One model's stored blocks. The front prunes them, and other workers may add to them."""

    def __init__(self, storage: Storage | None, layout: str) -> None:
        """Blocks are found only by a cache with the same `layout`."""
        self._folder = Path(storage.conversations) if storage and storage.conversations else None
        self._layout = layout
        self._known = cachetools.LRUCache[Path, StoredBlock](_REMEMBERED_HEADERS)

    @property
    def is_on(self) -> bool:
        return self._folder is not None

    def root(self, scope: CacheScope) -> Key:
        model = self._folder.name if self._folder else ""  # A digest of its files and settings.
        return root_key(model, self._layout, scope.owner, scope.first_position)

    def find(
        self, scope: CacheScope, parent: Key, tokens: list[int]
    ) -> tuple[StoredBlock, int] | None:
        """The block after `parent` that begins with the most of these tokens, and how many."""
        file = self._file(scope, parent, tokens)
        if file.exists() and (exact := self._open(file)):
            return exact, len(tokens)
        children = self._children(scope, parent)
        matches = [(each, common_length(each.header.tokens, tokens)) for each in children]
        matches.sort(key=lambda match: -match[1])
        return next((match for match in matches if match[1] and match[0].file.exists()), None)

    def listed(self, scope: CacheScope, parent: Key) -> list[StoredBlock]:
        """The newest few blocks after `parent`."""
        folder, name = self._owner_folder(scope), parent.hex()
        keys = recent.read_recent(_list_of_children(folder, name)) or []
        files = (_block_file(folder, name, key) for key in keys)
        return [block for file in files if file.exists() and (block := self._open(file))]

    def latest(self) -> tuple[CacheScope, list[int]]:
        """The conversation that was last used. It has no tokens if none is stored."""
        owners = recent.read_recent(self._folder / _LATEST_OWNERS) if self._folder else None
        if not owners:
            return CacheScope(""), []
        scope, tokens = CacheScope("" if owners[0] == _NO_OWNER else owners[0]), list[int]()
        parent = self.root(scope)
        while newest := next(self._children(scope, parent), None):
            tokens += newest.header.tokens
            parent = key_of(parent, newest.header.tokens)
        return scope, tokens

    def write(
        self, blocks: list[NewBlock], parts_of: Callable[[list[int]], Iterable[list[memoryview]]]
    ) -> None:
        """Store those that are new. The last given is the last that a full store will drop.

        `parts_of` takes blocks' numbers, and gives the first part of each, then the second, and so
        on. A failure is logged, since it costs only time.
        """
        assert self._folder
        files = {self._file(each.scope, each.parent, each.tokens): each for each in blocks}
        absent = {file: each for file, each in files.items() if not mark_used(file)}
        new = {file: each for file, each in absent.items() if each.number is not None}
        numbers = [each.number for each in absent.values() if each.number is not None]
        size = sum(map(_max_bytes_of, new.values())) + recent.MAX_BYTES * (len(files) + 1)
        try:
            with DISK_BUDGET.reserve(size, for_conversation=True) as is_granted:
                if not is_granted:
                    return
                if new:
                    make_private_folder(self._folder)  # The store may have been cleared.
                    _write_files(new, parts_of(numbers))
                for file, block in files.items():
                    self._list_first(file, block, is_new=file in new)
                    mark_used(file)
                owners = self._folder / _LATEST_OWNERS
                latest_owner = self._owner_folder(blocks[-1].scope).name
                recent.put_first(owners, latest_owner, (recent.read_recent(owners) or [])[:1])
        except OSError as error:
            print(f"A conversation could not be stored: {error}", file=sys.stderr, flush=True)

    def _list_first(self, file: Path, block: NewBlock, *, is_new: bool) -> None:
        """Make it its parent's newest child, in place of itself before it was filled this far."""
        folder, parent = self._owner_folder(block.scope), block.parent.hex()
        listing = _list_of_children(folder, parent)
        keys = recent.read_recent(listing) or []
        for key in list(keys) if is_new and block.replaces_shorter else ():
            if sibling := self._open(_block_file(folder, parent, key)):
                tokens = sibling.header.tokens
                if len(tokens) < len(block.tokens) and block.tokens[: len(tokens)] == tokens:
                    discard(sibling.file)
                    keys.remove(key)
        recent.put_first(listing, _key_in_name(file), keys)

    def _owner_folder(self, scope: CacheScope) -> Path:
        assert self._folder
        return self._folder / (scope.owner or _NO_OWNER)

    def _file(self, scope: CacheScope, parent: Key, tokens: list[int]) -> Path:
        return _block_file(self._owner_folder(scope), parent.hex(), key_of(parent, tokens).hex())

    def _children(self, scope: CacheScope, parent: Key) -> Iterator[StoredBlock]:
        return filter(None, map(self._open, _child_files(self._owner_folder(scope), parent.hex())))

    def _open(self, file: Path) -> StoredBlock | None:
        if file not in self._known:
            try:
                with file.open("rb") as content:
                    header = _read_header(content)
                if header.version > FORMAT_VERSION:
                    return None  # A later release's.
                key = key_of(header.parent, header.tokens)
                if file.stem != f"{header.parent.hex()}-{key.hex()}":
                    raise ValueError("another block's file")
            except FileNotFoundError:
                return None
            except (OSError, ValueError, struct.error):
                _remove_with_descendants(file)
                return None
            self._known[file] = StoredBlock(file, header)
        return self._known[file]


def _block_file(owner_folder: Path, parent: str, key: str) -> Path:
    return owner_folder.joinpath(parent[:2], f"{parent}-{key}.block")


def _list_of_children(owner_folder: Path, parent: str) -> Path:
    return owner_folder.joinpath(parent[:2], f"{parent}{recent.SUFFIX}")


def _key_in_name(file: Path) -> str:
    return file.stem.partition("-")[2]


def _child_files(owner_folder: Path, parent: str) -> list[Path]:
    """The newest few, of which some may be gone."""
    listing = _list_of_children(owner_folder, parent)
    if (keys := recent.read_recent(listing)) is not None:
        return [_block_file(owner_folder, parent, key) for key in keys]
    # Earlier releases wrote no lists. This finds their blocks in all but a crowded folder.
    with contextlib.suppress(OSError), os.scandir(listing.parent) as entries:
        names = (entry.name for entry in itertools.islice(entries, _MAX_SCANNED_NAMES))
        children = [name for name in names if name.startswith(parent) and name.endswith(".block")]
        return [listing.with_name(name) for name in children[: recent.MAX_NAMES]]
    return []


def _max_bytes_of(block: NewBlock) -> int:
    """A header's numbers take up to five bytes each, and a part's checksum four."""
    return sum(block.part_sizes) + 9 * len(block.part_sizes) + 5 * len(block.tokens) + 128


def _write_files(blocks: dict[Path, NewBlock], parts: Iterable[list[memoryview]]) -> None:
    with contextlib.ExitStack() as stack:
        outputs = []
        for file, block in blocks.items():
            for folder in file.parent.parent, file.parent:
                folder.mkdir(mode=host.PRIVATE_SUBFOLDER_MODE, exist_ok=True)
            output = stack.enter_context(stack.enter_context(atomic_write(file)).open("wb"))
            header = _Header(FORMAT_VERSION, block.parent, block.tokens, block.part_sizes)
            encoded = msgspec.msgpack.encode(header)
            output.write(_WORD.pack(len(encoded)) + encoded + _WORD.pack(zlib.crc32(encoded)))
            outputs.append(output)
        for part_of_each in parts:
            for output, part in zip(outputs, part_of_each, strict=True):
                output.writelines((part, _WORD.pack(zlib.crc32(part))))


def _read_header(file: IO[bytes]) -> _Header:
    (length,) = _WORD.unpack(file.read(_WORD.size))
    return msgspec.msgpack.decode(read_checked(file, min(length, _MAX_HEADER)), type=_Header)


def read_checked(file: IO[bytes], size: int) -> bytes:
    content = file.read(size)
    if file.read(_WORD.size) != _WORD.pack(zlib.crc32(content)):
        raise ValueError("wrong checksum")
    return content


def _remove_with_descendants(damaged: Path) -> None:
    """The blocks after it are about to be computed again, and may well be damaged too."""
    files = [damaged]
    while files:
        if (file := files.pop()).exists():
            discard(file)
            if not file.exists():
                files += _child_files(file.parent.parent, _key_in_name(file))
