"""Get a context as far into a prompt as is quicker than reading it."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ovswap.protocol import Storage
from ovswap.worker.stateful.context import Context
from ovswap.worker.stateful.segments import Damaged, Segments, common_length, length_of
from ovswap.worker.storage import claim, make_room

SHORTEST_STORED = 128
_SHORTEST_CUT = 64
_FEWEST_NEW_TOKENS = 16
_BYTES_PER_SECOND = 400e6


class Conversations:
    def __init__(self, context: Context, storage: Storage | None) -> None:
        self._context = context
        self._storage = storage
        self._owner = ""
        self._stores: dict[str, Segments] = {}
        self._saved_length = 0
        self._token_bytes = 0
        self._seconds_per_token = 0.0

    def prepare(self) -> None:
        """Call once, after the warm-up."""
        with self._or_recompute():
            if self._context.is_editable:
                self._token_bytes = sum(
                    2 * heads * size for _, heads, size in self._context.layout()
                )
                self._seconds_per_token = self._token_bytes / _BYTES_PER_SECOND
            if self._storage and self._storage.conversations:
                claim(Path(self._storage.conversations))
        self._context.clear()

    @property
    def is_unsaved(self) -> bool:
        length = len(self._context.tokens)
        has_news = length >= max(SHORTEST_STORED, self._saved_length + _FEWEST_NEW_TOKENS)
        return has_news and self._store() is not None

    def resume(self, prompt: list[int], owner: str) -> int:
        """How many of the prompt's tokens the context now holds. The last is always left over."""
        context, wanted = self._context, prompt[:-1]
        shared = common_length(context.tokens, wanted) if owner == self._owner else 0
        held = len(context.tokens)
        if held - shared >= SHORTEST_STORED // 2 and self.is_unsaved:
            self.save()  # This conversation is about to be evicted by another.
        self._owner = owner
        with self._or_recompute():
            store = self._store()
            chain = store.longest_prefix(wanted) if store else []
            stored, reading, moving = (
                length_of(chain),
                context.seconds_per_token,
                self._seconds_per_token,
            )
            by_keeping = shared * reading - (shared < held) * held * moving
            # Cutting rounds the state once more, which a short prefix is not worth.
            if shared < held and not (context.is_editable and shared >= _SHORTEST_CUT):
                by_keeping = 0
            if store and stored * (reading - moving) > max(by_keeping, 0):
                began = time.perf_counter()
                context.fill(
                    wanted[:stored], lambda at, into: store.read(chain, at, into), np.float16
                )
                if stored >= SHORTEST_STORED:
                    self._seconds_per_token = (time.perf_counter() - began) / stored
                store.touch(chain)
            elif by_keeping <= 0:
                context.clear()
            elif shared < held:
                context.cut_to(shared)
            self._saved_length = stored
        return len(context.tokens)

    def save(self) -> None:
        store, tokens = self._store(), self._context.tokens
        assert store is not None and self._storage is not None
        with self._or_recompute():
            chain = store.longest_prefix(tokens)
            store.touch(chain)
            start = length_of(chain)
            if start < len(tokens) and make_room(
                self._storage, (len(tokens) - start + 1) * self._token_bytes
            ):
                claim(store.folder.parent)  # The store may have been cleared.
                store.write(
                    chain, tokens[start:], self._context.layout(), self._context.slices(start)
                )
        self._saved_length = len(self._context.tokens)

    def _store(self) -> Segments | None:
        if not (self._storage and self._storage.conversations and self._context.is_editable):
            return None
        folder = Path(self._storage.conversations, self._owner or "anyone")
        return self._stores.setdefault(self._owner, Segments(folder))

    @contextlib.contextmanager
    def _or_recompute(self) -> Iterator[None]:
        try:
            yield
        except (Damaged, OSError, RuntimeError, FloatingPointError) as error:
            print(f"The conversation will be read again: {error}", file=sys.stderr, flush=True)
            self._context.is_editable &= isinstance(error, Damaged | OSError)
            self._context.clear()
            self._saved_length = 0
