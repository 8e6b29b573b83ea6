"""The paged engine's KV cache: prefix caching by blocks, with the disk as a lower tier."""

import functools
import itertools
from collections.abc import Callable

from ovswap.worker.text.decoding.cache import BatchEntry, CacheScope, KVCache, Logits
from ovswap.worker.text.paged.blocks import Block, BlockPool
from ovswap.worker.text.paged.interface import BlockModel, Span
from ovswap.worker.text.paged.states import RecurrentStates
from ovswap.worker.text.paged.table import BlockTable
from ovswap.worker.text.paged.values import BlockValues, SlidingValues
from ovswap.worker.text.stored.block_files import (
    MAX_OPEN_FILES,
    MIN_STORED,
    BlockFiles,
    NewBlock,
    StoredBlock,
)
from ovswap.worker.text.stored.identity import chain_of, key_of

_BYTES_PER_SAVE = 64 << 20
"""A new request waits for the save that is under way."""

Migrate = Callable[[BlockTable, list[int], BlockValues], int]
"""Fills a table from an older format, and gives how many of these tokens it then has."""


class PagedCache(KVCache[BlockTable]):
    """Gives each sequence its KV blocks, and shares them between sequences with a common prefix.

    A block that is not in memory is looked for on disk.
    """

    def __init__(
        self,
        model: BlockModel,
        files: BlockFiles,
        migrate: Migrate | None = None,
        min_stored: int = MIN_STORED,
    ) -> None:
        self._model = model
        self._files = files
        self._migrate = migrate
        self._min_stored = min_stored
        self._size = model.block_tokens
        self._open_tables = 0
        self.reset()

    def reset(self) -> None:
        """Start with nothing in memory, as the model does. No sequence may be open."""
        model = self._model
        self._pool = BlockPool(model.blocks.count, self._before_evicting)
        self._unsaved: dict[Block, None] = {}
        self._values = BlockValues(model)
        if model.sliding:
            self._values = SlidingValues(model, model.sliding, self._save_if_unsaved)
        self._states = model.states and RecurrentStates(model.states, self._files, self._size)

    def open(self, scope: CacheScope, reusable: list[int], length: int) -> BlockTable | None:
        uses_disk = self._is_stored(scope, 2 * len(reusable))
        if self._states:
            return self._open_at_checkpoint(self._states, scope, reusable, length, uses_disk)
        table = self._open_blocks(scope, reusable, length, uses_disk=uses_disk)
        if table and uses_disk and self._migrate:
            migrated = self._migrate(table, reusable, self._values)
            self._publish(table, reusable[len(table.tokens) : migrated])
            self._advance(table)
        return table

    def reserve(self, handle: BlockTable, length: int) -> bool:
        if (missing := self._missing_blocks(handle, length)) > self._pool.num_free:
            return False
        for _ in range(missing):
            self._values.clear(self._append_block(handle))
        return self._values.hold(handle, length)

    @property
    def max_draft_tokens(self) -> int:
        return self._states.max_draft_tokens if self._states else super().max_draft_tokens

    def reserve_drafts(self, handle: BlockTable, count: int) -> int:
        count = super().reserve_drafts(handle, count)
        return self._states.reserve_drafts(handle, count) if self._states else count

    def run(self, batch: list[BatchEntry[BlockTable]]) -> Logits:
        return self._model.run(list(map(self._span, batch)))

    def commit(self, handle: BlockTable, tokens: list[int]) -> None:
        self._publish(handle, tokens)
        self._advance(handle)
        if self._states:
            self._states.commit(handle, len(tokens))

    def close(self, handle: BlockTable) -> None:
        if is_stored := self._is_stored(handle.scope, len(handle.tokens)):
            # All of them, since a file may have expired, and saving one again only renews it.
            for block in filter(lambda each: each.tokens, reversed(handle.blocks)):
                self._unsaved.pop(block, None)
                self._unsaved[block] = None
        if self._states:
            self._states.close(handle, is_stored=is_stored)
        self._close_blocks(handle)

    def forget(self, scope: CacheScope, tokens: list[int]) -> None:
        *_, (parent, last) = chain_of(self._files.root(scope), tokens, self._size)
        block, _ = self._pool.find(parent, last) or (None, 0)
        if block and not block.ref_count and block.tokens == last and len(last) < self._size:
            self._drop(block)
        if self._states:
            self._states.forget(parent, last)

    def forget_owner(self, owner: str) -> None:
        for block in self._pool.idle_blocks_of(owner):
            self._drop(block)
        if self._states:
            self._states.forget_owner(owner)

    def restore_latest(self) -> None:
        """Restoring ahead is not a use, so its files expire as before."""
        scope, tokens = self._files.latest()
        table = BlockTable(scope, [], self._files.root(scope))
        while self._pool.num_free and self._take_next_block(table, tokens, uses_disk=True):
            pass
        if self._values.has_room(len(table.tokens), 0):
            self._complete_window(table, uses_disk=True)
        if self._states and self._states.has_room:
            self._states.fetch_longest(scope, table.tokens, uses_disk=True)
        self._release(table)

    @property
    def is_unsaved(self) -> bool:
        return bool(self._unsaved or (self._states and self._states.is_unsaved))

    def save(self) -> None:
        if self._unsaved:
            self._save_blocks()
        elif self._states:
            self._states.save()

    def _is_stored(self, scope: CacheScope, length: int) -> bool:
        return self._files.is_on and scope.is_stored and length >= self._min_stored

    def _open_blocks(
        self, scope: CacheScope, reusable: list[int], length: int, *, uses_disk: bool
    ) -> BlockTable | None:
        table = BlockTable(scope, [], self._files.root(scope))
        while block := self._whole_block(table, reusable):
            self._share(table, block)
        # A block of growth for each of the others, so that a newcomer is not sent straight back.
        fits = self._missing_blocks(table, length) + self._open_tables <= self._pool.num_free
        if fits and self._values.has_room(length, self._open_tables):
            while self._take_next_block(table, reusable, uses_disk=uses_disk):
                pass
            self._complete_window(table, uses_disk=uses_disk)
            if self.reserve(table, length):
                self._open_tables += 1
                return table
        self._release(table)
        return None

    def _open_at_checkpoint(
        self,
        states: RecurrentStates,
        scope: CacheScope,
        reusable: list[int],
        length: int,
        uses_disk: bool,
    ) -> BlockTable | None:
        """The longest prefix that has both its blocks and a recurrent state."""
        if not states.has_room:
            return None
        usable = branch_point = self._known_length(scope, reusable, uses_disk=uses_disk)
        while True:
            usable = states.fetch_longest(scope, reusable[:usable], uses_disk=uses_disk)
            table = self._open_blocks(scope, reusable[:usable], length, uses_disk=uses_disk)
            if table is None:
                return None
            if len(table.tokens) == usable:
                states.open(table)
                table.branch_point = branch_point
                return table
            usable = len(table.tokens)  # A file was damaged.
            self._close_blocks(table)

    def _known_length(self, scope: CacheScope, tokens: list[int], *, uses_disk: bool) -> int:
        known = 0
        for parent, own in chain_of(self._files.root(scope), tokens, self._size):
            _, count = self._pool.find(parent, own) or (None, 0)
            if uses_disk and count < len(own) and (stored := self._files.find(scope, parent, own)):
                count = max(count, stored[1])
            known += count
            if count < self._size:
                break
        return known

    def _complete_window(self, table: BlockTable, *, uses_disk: bool) -> None:
        """Cut the table back to where the sliding layers can go on from."""
        find = functools.partial(self._stored_copy, uses_disk=uses_disk)
        while (at := self._values.hold_window(table, find)) is not None:
            table.parent = table.blocks[at].parent
            del table.tokens[at * self._size :]
            while len(table.blocks) > at:
                self._pool.release(block := table.blocks.pop())
                if not (block.ref_count or self._values.is_whole(block)):
                    self._drop(block)  # Or it would be found instead of the one that replaces it.

    def _stored_copy(self, block: Block, *, uses_disk: bool) -> StoredBlock | None:
        found = self._files.find(block.scope, block.parent, block.tokens) if uses_disk else None
        return found[0] if found and found[1] == len(block.tokens) else None

    def _span(self, entry: BatchEntry[BlockTable]) -> Span:
        table = entry.handle
        return Span(
            table.numbers,
            len(table.tokens),
            entry.tokens,
            entry.num_logits,
            table.scope.first_position,
            self._values.sliding_numbers(table),
            self._states.rows_for_step(table) if self._states else (),
            entry.pictures,
            entry.num_decoded,
        )

    def _publish(self, table: BlockTable, tokens: list[int]) -> None:
        while tokens:
            block = table.blocks[len(table.tokens) // self._size]
            free_slots = self._size - len(block.tokens)
            own, tokens = tokens[:free_slots], tokens[free_slots:]
            self._pool.publish(block, table.parent, own)
            table.tokens += own
            if len(own) == free_slots:
                table.parent = key_of(table.parent, block.tokens)

    def _advance(self, table: BlockTable) -> None:
        """A block that has left the window may lose its sliding layers before the table closes."""
        is_stored = self._is_stored(table.scope, len(table.tokens))
        left = self._values.advance(table, is_stored=is_stored)
        if is_stored:
            self._unsaved |= dict.fromkeys(left)

    def _save_blocks(self) -> None:
        values, sizes = self._values, self._values.part_sizes
        count = max(1, min(_BYTES_PER_SAVE // sum(sizes), MAX_OPEN_FILES))
        batch = list(itertools.islice(self._unsaved, count))
        for block in batch:
            del self._unsaved[block]
        blocks = [
            NewBlock(b.scope, b.parent, list(b.tokens), sizes, at if values.is_whole(b) else None)
            for at, b in enumerate(batch)
        ]
        self._files.write(blocks, lambda places: values.read([batch[at] for at in places]))

    def _save_if_unsaved(self, block: Block) -> None:
        if block in self._unsaved:
            self._unsaved = {block: None} | self._unsaved
            self._save_blocks()

    def _before_evicting(self, block: Block) -> None:
        self._save_if_unsaved(block)
        self._values.drop(block)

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
            return count == self._size
        # Writing into it would change another sequence's tokens.
        self._pool.acquire(block)
        if self._pool.num_free:
            self._values.copy(block, self._append_block(table))
            self._publish(table, wanted[:count])
        self._pool.release(block)
        return False

    def _restore(self, table: BlockTable, wanted: list[int], num_in_memory: int) -> int:
        stored, count = self._files.find(table.scope, table.parent, wanted) or (None, 0)
        if stored is None or count <= num_in_memory:
            return 0
        if (parts := stored.read_or_report(self._values.full_parts)) is None:
            return 0
        self._values.write(self._append_block(table), parts)
        self._publish(table, wanted[:count])
        return count

    def _share(self, table: BlockTable, block: Block) -> None:
        self._pool.acquire(block)
        table.blocks.append(block)
        table.tokens += block.tokens
        if len(block.tokens) == self._size:
            table.parent = key_of(table.parent, block.tokens)

    def _append_block(self, table: BlockTable) -> Block:
        table.blocks.append(self._pool.allocate(table.scope))
        return table.blocks[-1]

    def _missing_blocks(self, table: BlockTable, length: int) -> int:
        return -(-length // self._size) - len(table.blocks)

    def _drop(self, block: Block) -> None:
        self._unsaved.pop(block, None)
        self._values.drop(block)
        self._pool.drop(block)

    def _close_blocks(self, table: BlockTable) -> None:
        self._open_tables -= 1
        self._release(table)

    def _release(self, table: BlockTable) -> None:
        self._values.release(table)
        for block in reversed(table.blocks):  # So that the end is evicted before the beginning.
            if not block.tokens:
                self._values.drop(block)  # It may hold rejected draft tokens.
            self._pool.release(block)
