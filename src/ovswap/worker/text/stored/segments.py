"""Read conversations in format version 1: a tree of files, each for a run of tokens.

A file is a 4-byte length, a MessagePack header with its own checksum, and then each state's slice
as 16-bit floats, followed by that slice's checksum. It names the segment that it continues, and
where. What is restored from one is stored again as blocks, and the file is left to expire.

They were written without a self-test, so their values can be wrong in spite of their checksums.
"""

import bisect
import math
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

import cachetools
import msgspec
import numpy as np
from numpy.typing import NDArray

from ovswap.protocol.loading import Load
from ovswap.worker.cache_files.writing import discard
from ovswap.worker.text.decoding.cache import CacheScope, common_length
from ovswap.worker.text.stored.block_files import Damaged, read_checked

_WORD = struct.Struct("<I")
_MAX_HEADER = 16 << 20
_NEIGHBOURS = 4
_REMEMBERED_FOLDERS = 256

Halves = NDArray[np.float16]
"""Heads, tokens, head size."""


class Header(msgspec.Struct, frozen=True):
    version: int
    parent: str | None
    start: int
    tokens: list[int]
    states: list[tuple[str, int, int]]
    """Each one's name, heads and head size."""


class Segment(msgspec.Struct, frozen=True):
    file: Path
    header: Header
    data_offset: int


@dataclass(frozen=True)
class Chain:
    links: tuple[tuple[Segment, int], ...] = ()
    """Segments from the root on, with how many tokens of each are used."""

    @property
    def length(self) -> int:
        return sum(used for _, used in self.links)

    @property
    def states(self) -> list[tuple[str, int, int]]:
        return self.links[0][0].header.states

    def read(self, index: int, into: Halves) -> None:
        """Fill in one state. Raises Damaged, having removed the file."""
        for segment, used in self.links:
            header = segment.header
            shapes = [(heads, len(header.tokens), size) for _, heads, size in header.states]
            sizes = [2 * math.prod(shape) for shape in shapes]
            try:
                with segment.file.open("rb") as file:
                    file.seek(segment.data_offset + sum(sizes[:index]) + index * _WORD.size)
                    content = read_checked(file, sizes[index])
                values = np.frombuffer(content, np.float16).reshape(shapes[index])
                into[:, header.start : header.start + used] = values[:, :used]
            except (OSError, ValueError) as error:
                discard(segment.file)
                raise Damaged(f"{segment.file.name}: {error}") from error


_Children = dict[str | None, dict[int, list[Segment]]]
"""By their parent's name and where they leave it, and sorted by their tokens."""


class OlderConversations:
    """What release 0.1.0 stored for one model. Nothing adds to it, so it is listed once."""

    def __init__(self, order: Load, loses_window: bool = False) -> None:
        """If the graph's own masks lose a window, what was computed with them is not used."""
        self._folder = order.storage.conversations if order.storage and not loses_window else None
        self._num_trusted = _num_trusted_tokens(order)
        self._listed = cachetools.LRUCache[CacheScope, _Children](_REMEMBERED_FOLDERS)

    def longest_prefix(self, scope: CacheScope, tokens: list[int]) -> Chain:
        children = self._children(scope)
        longest, pending = Chain(), [Chain()]
        while pending:
            chain = pending.pop()
            longest, links = max(longest, chain, key=lambda each: each.length), chain.links
            parent = links[-1][0].file.name if links else None
            for start, siblings in children.get(parent, {}).items():
                for child in _nearest(siblings, tokens[start:]) if start <= chain.length else ():
                    own = self._usable_tokens(child.header)
                    used = common_length(own, tokens[start : start + len(own)])
                    if used and child.file.exists():
                        before = [(each, start - each.header.start) for each, _ in links[-1:]]
                        pending.append(Chain((*links[:-1], *before, (child, used))))
        return longest

    def _children(self, scope: CacheScope) -> _Children:
        if scope not in self._listed:
            children = self._listed[scope] = {}
            for segment in sorted(self._segments(scope), key=_tokens_of):
                by_start = children.setdefault(segment.header.parent, {})
                by_start.setdefault(segment.header.start, []).append(segment)
        return self._listed[scope]

    def _usable_tokens(self, header: Header) -> list[int]:
        return header.tokens[: max(0, self._num_trusted - header.start)]

    def _segments(self, scope: CacheScope) -> list[Segment]:
        if not self._folder or scope.first_position:  # None was stored under the long scaling.
            return []
        segments = []
        for file in Path(self._folder, scope.owner or "anyone").glob("*.kv"):
            try:
                segment = _open(file)
                if not self._usable_tokens(segment.header):
                    raise ValueError("its values may be wrong")
                segments.append(segment)
            except (OSError, ValueError, struct.error):
                discard(file)
        return segments


def _tokens_of(segment: Segment) -> list[int]:
    return segment.header.tokens


def _nearest(siblings: list[Segment], tokens: list[int]) -> list[Segment]:
    """In sorted order, those that share the longest prefix with the tokens are next to them."""
    at = bisect.bisect(siblings, tokens, key=_tokens_of)
    return siblings[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS]


def _num_trusted_tokens(order: Load) -> int:
    """How many of a conversation's first tokens are sure to be right in these files."""
    if order.device != "CPU":
        return 0  # Any of them may have been computed after a restore that was ignored.
    if order.short_rope_length:
        # A chunk that reached past the boundary was run under the long scaling.
        return max(0, order.short_rope_length - order.tuning.max_batched_tokens)
    return sys.maxsize


def _open(file: Path) -> Segment:
    with file.open("rb") as content:
        (length,) = _WORD.unpack(content.read(_WORD.size))
        encoded = read_checked(content, min(length, _MAX_HEADER))
        header = msgspec.msgpack.decode(encoded, type=Header)
        if header.version != 1:
            raise ValueError("another format")
        return Segment(file, header, content.tell())
