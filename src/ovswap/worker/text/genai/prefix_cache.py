"""What may be in GenAI's prefix cache, which cannot be inspected and mixes prompts up if misused.

The cache files each block of KV values under a hash of the tokens up to the block's end. In GenAI
2026.4, a new request takes over whatever blocks match its prompt, with these faults:

- A partly filled block is not copied before a prompt is read into it. Two prompts that extend the
  same one at the same time overwrite each other's tokens.
- A block is filed when its first token is computed. If reading stops inside it, by a cancel or a
  preemption, the rest keeps what an earlier request left there.
- A partly filled block keeps its old hash until its new owner has generated for a step.
- With speculation, blocks are filed under draft tokens, even if those are then rejected.
- A hybrid model's recurrent state is advanced in place, and keeps its old hash.
- Without `dynamic_split_fuse`, a prompt that ends in a shared block is given a copy that is never
  filled in.

`BatchedEngine` avoids the first three by when it starts and stops requests, and the rest by its
settings.
"""

import itertools
import math
from collections import OrderedDict

from ovswap.protocol.loading import Load

MAX_BLOCK = 32
SMALLEST_BLOCK = 16
MAX_ROOTS = 20_000
_MIN_CHUNK_TOKENS = 256
_CHUNKS_PER_STAGE = 4


def prefix_hashes(tokens: list[int]) -> list[int]:
    """Item N stands for the first N tokens."""
    return list(itertools.accumulate(tokens, lambda before, new: hash((before, new)), initial=0))


class Roots:
    """Tells which prompts could take over the same partly filled block.

    Such a block is the end of an earlier sequence, so both prompts must begin with the whole of
    that sequence's prompt. A prompt's root is the shortest earlier prompt that it begins with, and
    prompts with different roots, or none, can be read together.
    """

    def __init__(self) -> None:
        self._roots: set[int] = set()
        self._shortest_unrecorded = math.inf

    def of(self, hashes: list[int]) -> int | None:
        for length, prefix in enumerate(hashes):
            if prefix in self._roots or length >= self._shortest_unrecorded:
                return prefix
        return None

    def add(self, hashes: list[int]) -> None:
        """Nothing is forgotten, because GenAI does not say what it evicts."""
        if len(self._roots) < MAX_ROOTS:
            self._roots.add(hashes[-1])
        else:
            self._shortest_unrecorded = min(self._shortest_unrecorded, len(hashes) - 1)


class Stages:
    """Divides a long prompt into requests for ever longer prefixes of it.

    A request cannot be cancelled while it is being read, but the next stage need not be started.
    To skip the stages that are cached, this estimates what was prefilled lately. A mistake
    costs only time.
    """

    def __init__(self, order: Load) -> None:
        chunk = max(_MIN_CHUNK_TOKENS, order.tuning.max_batched_tokens)
        self.chunk = chunk - chunk % MAX_BLOCK  # So that a stage leaves only full blocks.
        self._capacity = 2 * order.kv_tokens // self.chunk
        self._read: OrderedDict[int, None] = OrderedDict()
        self.tokens = _CHUNKS_PER_STAGE * self.chunk

    def next(self, hashes: list[int]) -> range:
        """The positions that the next request is expected to read. It must end with them."""
        known = itertools.takewhile(self._read.__contains__, self._chunk_ends(hashes))
        start, length = self.chunk * len(list(known)), len(hashes) - 1
        end = start + self.tokens
        return range(start, end if end + self.chunk <= length else length)

    def note_prefilled(self, hashes: list[int]) -> None:
        for prefix in self._chunk_ends(hashes):
            self._read[prefix] = None
            self._read.move_to_end(prefix)
        while len(self._read) > self._capacity:
            self._read.popitem(last=False)

    def _chunk_ends(self, hashes: list[int]) -> list[int]:
        return hashes[self.chunk :: self.chunk]
