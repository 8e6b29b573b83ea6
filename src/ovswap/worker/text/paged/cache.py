"""The paged engine's KV cache: prefix caching by blocks, with the disk as a lower tier."""

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from ovswap.worker.text.decoding.cache import BatchEntry, CacheHandle, CacheScope, KVCache, Logits
from ovswap.worker.text.paged.blocks import Block, BlockPool
from ovswap.worker.text.paged.interface import BlockModel, Span
from ovswap.worker.text.stored.block_files import (
    MAX_OPEN_FILES,
    MIN_STORED,
    BlockFiles,
    Damaged,
    NewBlock,
)
from ovswap.worker.text.stored.identity import Key, chain_of, key_of

_BYTES_PER_SAVE = 64 << 20
"""A new request waits for the save that is under way."""


@dataclass(eq=False)
class BlockTable(CacheHandle):
    parent: Key
    """The key of its last full block."""
    blocks: list[Block] = field(default_factory=list)

    @property
    def numbers(self) -> list[int]:
        return [block.number for block in self.blocks]


class PagedCache(KVCache[BlockTable]):
    """Gives each sequence its KV blocks, and shares them between sequences with a common prefix.

    A block that is not in memory is looked for on disk.
    """

    def __init__(
        self,
        model: BlockModel,
        files: BlockFiles,
        migrate: Callable[[BlockTable, list[int]], int] | None = None,
        min_stored: int = MIN_STORED,
    ) -> None:
        """`migrate` fills a table from an older format, and gives how many tokens it then has."""
        self._model = model
        self._files = files
        self._migrate = migrate
        self._min_stored = min_stored
        self._size = model.block_tokens
        self._pool = BlockPool(model.block_count, self._before_evicting)
        self._unsaved: dict[Block, None] = {}
        self._open_tables = 0

    def open(self, scope: CacheScope, reusable: list[int], length: int) -> BlockTable | None:
        table = BlockTable(scope, [], self._files.root(scope))
        while block := self._whole_block(table, reusable):
            self._share(table, block)
        # A block of growth for each of the others, so that a newcomer is not sent straight back.
        if self._missing_blocks(table, length) + self._open_tables > self._pool.num_free:
            self._release(table)
            return None
        self._open_tables += 1
        uses_disk = self._files.is_on and scope.is_stored and len(reusable) >= self._min_stored // 2
        while self._take_next_block(table, reusable, uses_disk=uses_disk):
            pass
        self.reserve(table, length)
        if uses_disk and self._migrate:
            self.commit(table, reusable[len(table.tokens) : self._migrate(table, reusable)])
        return table

    def reserve(self, handle: BlockTable, length: int) -> bool:
        if (missing := self._missing_blocks(handle, length)) > self._pool.num_free:
            return False
        for _ in range(missing):
            self._model.clear(self._append_block(handle))
        return True

    def run(self, batch: list[BatchEntry[BlockTable]]) -> Logits:
        spans = []
        for entry in batch:
            table, position = entry.handle, entry.handle.scope.first_position
            start = len(table.tokens)
            spans.append(Span(table.numbers, start, entry.tokens, entry.num_logits, position))
        return self._model.run(spans)

    def commit(self, handle: BlockTable, tokens: list[int]) -> None:
        while tokens:
            block = handle.blocks[len(handle.tokens) // self._size]
            free_slots = self._size - len(block.tokens)
            own, tokens = tokens[:free_slots], tokens[free_slots:]
            self._pool.publish(block, handle.parent, own)
            handle.tokens += own
            if len(own) == free_slots:
                handle.parent = key_of(handle.parent, block.tokens)

    def close(self, handle: BlockTable) -> None:
        self._open_tables -= 1
        if self._files.is_on and handle.scope.is_stored and len(handle.tokens) >= self._min_stored:
            # All of them, since a file may have expired, and saving one again only renews it.
            for block in filter(lambda each: each.tokens, reversed(handle.blocks)):
                self._unsaved.pop(block, None)
                self._unsaved[block] = None
        self._release(handle)

    def forget(self, scope: CacheScope, tokens: list[int]) -> None:
        *_, (parent, last) = chain_of(self._files.root(scope), tokens, self._size)
        block, _ = self._pool.find(parent, last) or (None, 0)
        if block and not block.ref_count and block.tokens == last and len(last) < self._size:
            self._drop(block)

    def forget_owner(self, owner: str) -> None:
        for block in self._pool.idle_blocks_of(owner):
            self._drop(block)

    def reset(self) -> None:
        """Forget what memory holds, since the model has dropped it. No sequence may be open."""
        self._pool = BlockPool(self._model.block_count, self._before_evicting)
        self._unsaved.clear()

    def restore_latest(self) -> None:
        """Restoring ahead is not a use, so its files expire as before."""
        scope, tokens = self._files.latest()
        table = BlockTable(scope, [], self._files.root(scope))
        while self._pool.num_free and self._take_next_block(table, tokens, uses_disk=True):
            pass
        self._release(table)

    @property
    def is_unsaved(self) -> bool:
        return bool(self._unsaved)

    def save(self) -> None:
        sizes = self._model.part_sizes
        count = max(1, min(_BYTES_PER_SAVE // sum(sizes), MAX_OPEN_FILES))
        batch = list(itertools.islice(self._unsaved, count))
        for block in batch:
            del self._unsaved[block]
        blocks = [NewBlock(b.scope, b.parent, list(b.tokens), sizes, b.number) for b in batch]
        self._files.write(blocks, self._model.read)

    def _before_evicting(self, block: Block) -> None:
        self._erase(block)
        if block in self._unsaved:
            self._unsaved = {block: None} | self._unsaved
            self.save()

    def _next_tokens(self, table: BlockTable, tokens: list[int]) -> list[int]:
        return tokens[len(table.tokens) : len(table.tokens) + self._size]

    def _whole_block(self, table: BlockTable, tokens: list[int]) -> Block | None:
        found = self._pool.find(table.parent, self._next_tokens(table, tokens))
        return found[0] if found and found[1] == self._size else None

    def _take_next_block(self, table: BlockTable, tokens: list[int], *, uses_disk: bool) -> bool:
        """Whether the table has gained a full block, so that another may follow."""
        if not (wanted := self._next_tokens(table, tokens)):
            return False
        block, count = self._pool.find(table.parent, wanted) or (None, 0)
        if uses_disk and count < len(wanted) and (restored := self._restore(table, wanted, count)):
            return restored == self._size
        if block is None:
            return False
        if count == len(block.tokens) and (count == self._size or not block.ref_count):
            self._share(table, block)
        else:  # Writing into it would change another sequence's tokens.
            self._model.copy(block.number, self._append_block(table))
            self.commit(table, wanted[:count])
        return count == self._size

    def _restore(self, table: BlockTable, wanted: list[int], num_in_memory: int) -> int:
        stored, count = self._files.find(table.scope, table.parent, wanted) or (None, 0)
        if stored is None or count <= num_in_memory:
            return 0
        try:
            parts = stored.read()
        except Damaged as error:
            print(
                f"Part of a conversation will be read again: {error}", file=sys.stderr, flush=True
            )
            return 0
        self._model.write(self._append_block(table), parts)
        self.commit(table, wanted[:count])
        return count

    def _share(self, table: BlockTable, block: Block) -> None:
        self._pool.acquire(block)
        table.blocks.append(block)
        table.tokens += block.tokens
        if len(block.tokens) == self._size:
            table.parent = key_of(table.parent, block.tokens)

    def _append_block(self, table: BlockTable) -> int:
        table.blocks.append(self._pool.allocate(table.scope))
        return table.blocks[-1].number

    def _missing_blocks(self, table: BlockTable, length: int) -> int:
        return -(-length // self._size) - len(table.blocks)

    def _drop(self, block: Block) -> None:
        self._unsaved.pop(block, None)
        self._erase(block)
        self._pool.drop(block)

    def _erase(self, block: Block) -> None:
        """Keep unstored values out of the spill file, and out of the next user's unfilled rows."""
        if block.scope.is_private:
            self._model.erase(block.number)
        elif not block.scope.is_stored:
            self._model.clear(block.number)

    def _release(self, table: BlockTable) -> None:
        for block in reversed(table.blocks):  # So that the end is evicted before the beginning.
            if not block.tokens:
                self._erase(block)  # It may hold rejected draft tokens.
            self._pool.release(block)
