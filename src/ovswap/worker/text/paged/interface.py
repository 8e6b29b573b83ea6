"""What the paged cache needs from a model, so that the cache itself is free of OpenVINO."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from ovswap.worker.text.decoding.cache import Logits
from ovswap.worker.text.vision.prompt_pictures import PromptPictures


class Span(NamedTuple):
    """Tokens to compute, whose keys and values go into these blocks after the first `start`."""

    blocks: list[int]
    start: int
    tokens: list[int]
    num_logits: int
    first_position: int = 0
    sliding_blocks: Sequence[int] = ()
    """The same blocks' numbers in the sliding layers."""
    rows: Sequence[int] = ()
    """The recurrent state to read, and then the one to write, or one to write for each token."""
    pictures: PromptPictures | None = None
    num_decoded: int = 0
    """How many of the last tokens belong to decoding, and must round as in steps of their own."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Pages(Protocol):
    """Numbered places in some layers' tensors: KV blocks, or the rows of recurrent states."""

    count: int
    """The page with this number exists too. It is scratch, and nothing is kept in it."""
    part_sizes: list[int]
    """The bytes that a page has in each tensor."""

    def clear(self, page: int) -> None: ...

    def copy(self, source: int, target: int) -> None: ...

    def read(self, pages: list[int]) -> Iterator[list[memoryview]]:
        """The first part of each page, then the second, and so on."""

    def write(self, page: int, parts: list[bytes]) -> None: ...

    def erase(self, page: int) -> None:
        """Fill it with zeros now. On a GPU, `clear` does nothing and `write` may wait."""

    def flush(self, first_used: Sequence[int] = ()) -> None:
        """Finish the writes that wait, and zero any of these pages that was never written."""


class SlidingLayers(NamedTuple):
    pages: Pages
    window: int
    """The most tokens that any of them looks back."""
    parts: list[int]
    """The places of their tensors among those of all layers, as in a block's file."""
    longest_step: int
    """The most tokens that a sequence runs at once."""


class BlockModel(Protocol):
    block_tokens: int

    @property
    def blocks(self) -> Pages:
        """Of the layers that keep every token."""

    @property
    def sliding(self) -> SlidingLayers | None: ...

    @property
    def states(self) -> Pages | None: ...

    def run(self, spans: list[Span]) -> Logits: ...
