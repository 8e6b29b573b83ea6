"""Which block of the KV cache holds which tokens, and which is to be reused next."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from ovswap.worker.text.decoding.cache import CacheScope, common_length
from ovswap.worker.text.stored.identity import Key

K = TypeVar("K")

_COMPARED_SIBLINGS = 64
"""How many of a parent's latest children are searched for one that matches in part."""


@dataclass(eq=False)
class Block:
    number: int
    scope: CacheScope
    parent: Key = b""
    tokens: list[int] = field(default_factory=list)
    """Only those that are wholly computed. They are added to, and never changed."""
    ref_count: int = 1


class BlockPool:
    """Allocates blocks, finds them by their tokens, and evicts the least recently used.

    A full block can have many users. One that is partly filled has at most one, its writer.
    """

    def __init__(self, size: int, before_evicting: Callable[[Block], None]) -> None:
        self._before_evicting = before_evicting
        self._empty = list(reversed(range(size)))
        self._idle: OrderedDict[Block, None] = OrderedDict()
        """Those with tokens and no user. The first was used longest ago."""
        self._children: dict[Key, dict[Block, None]] = {}
        """By their parent. The last was used most recently."""
        self._by_content: dict[tuple[Key, tuple[int, ...]], dict[Block, None]] = {}
        """Sequences that ran side by side can have filled several blocks alike."""

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    def find(self, parent: Key, tokens: list[int]) -> tuple[Block, int] | None:
        """The block after `parent` that begins with the most of these tokens, and how many."""
        if exact := self._by_content.get((parent, tuple(tokens))):
            return next(iter(exact)), len(tokens)
        siblings = itertools.islice(reversed(self._children.get(parent, {})), _COMPARED_SIBLINGS)
        matches = [(each, common_length(each.tokens, tokens)) for each in siblings]
        top = max(matches, key=lambda each: (each[1], -len(each[0].tokens)), default=None)
        return top if top and top[1] else None

    def allocate(self, scope: CacheScope) -> Block:
        if not self._empty:
            oldest = next(iter(self._idle))
            self._before_evicting(oldest)
            self.drop(oldest)
        return Block(self._empty.pop(), scope)

    def publish(self, block: Block, parent: Key, tokens: list[int]) -> None:
        """These further tokens of it have been computed."""
        self._unlist(block)
        block.parent = parent
        block.tokens += tokens
        self._list(block)

    def acquire(self, block: Block) -> None:
        block.ref_count += 1
        self._idle.pop(block, None)
        self._unlist(block)
        self._list(block)

    def release(self, block: Block) -> None:
        block.ref_count -= 1
        if not block.tokens:
            self._empty.append(block.number)
        elif not block.ref_count:
            self._idle[block] = None

    def idle_blocks_of(self, owner: str) -> list[Block]:
        return [block for block in self._idle if block.scope.owner == owner]

    def drop(self, block: Block) -> None:
        """Empty a block that has no user."""
        del self._idle[block]
        self._unlist(block)
        self._empty.append(block.number)

    def _list(self, block: Block) -> None:
        self._children.setdefault(block.parent, {})[block] = None
        self._by_content.setdefault((block.parent, tuple(block.tokens)), {})[block] = None

    def _unlist(self, block: Block) -> None:
        if block.tokens:
            _remove(self._children, block.parent, block)
            _remove(self._by_content, (block.parent, tuple(block.tokens)), block)


def _remove(groups: dict[K, dict[Block, None]], key: K, block: Block) -> None:
    del groups[key][block]
    if not groups[key]:
        del groups[key]
