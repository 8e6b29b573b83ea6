"""What the paged cache needs from a model, so that the cache itself is free of OpenVINO."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from ovswap.worker.text.decoding.cache import Logits


class Span(NamedTuple):
    """Tokens to compute, whose keys and values go into these blocks after the first `start`."""

    blocks: list[int]
    start: int
    tokens: list[int]
    num_logits: int
    first_position: int = 0

    def filled_blocks(self, block_tokens: int) -> list[int]:
        """Those that its tokens go into."""
        end = self.start + len(self.tokens)
        return self.blocks[self.start // block_tokens : -(-end // block_tokens)]


class BlockModel(Protocol):
    block_tokens: int
    block_count: int
    part_sizes: list[int]
    """The bytes that one block has in each layer's keys and values."""

    def run(self, spans: list[Span]) -> Logits: ...

    def clear(self, block: int) -> None: ...

    def copy(self, source: int, target: int) -> None: ...

    def read(self, blocks: list[int]) -> Iterator[list[memoryview]]:
        """The first part of each block, then the second, and so on."""

    def write(self, block: int, parts: list[bytes]) -> None: ...

    def erase(self, block: int) -> None:
        """Overwrite it now. On a GPU, `clear` does nothing and `write` may wait."""
