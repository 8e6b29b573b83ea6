"""The job for embedders and rerankers. The front tokenizes, so their workers read no text."""

from array import array
from collections.abc import Iterable

import msgspec

from ovswap.protocol.base import Job, Outcome
from ovswap.protocol.loading import Pooling


class TokenRow(msgspec.Struct, frozen=True, array_like=True):
    """One input with its special tokens. It is packed, since a job can have millions of tokens."""

    ids: bytes
    """32-bit integers, in this machine's byte order."""
    types: bytes
    """A byte for each token."""

    @classmethod
    def of(cls, ids: Iterable[int], token_type: int = 0) -> "TokenRow":
        packed = array("i", ids)
        return cls(packed.tobytes(), bytes([token_type]) * len(packed))

    def __len__(self) -> int:
        return len(self.types)

    def __add__(self, other: "TokenRow") -> "TokenRow":
        return TokenRow(self.ids + other.ids, self.types + other.types)

    def __getitem__(self, span: slice) -> "TokenRow":
        start, stop, _ = span.indices(len(self))
        return TokenRow(self.ids[4 * start : 4 * stop], self.types[start:stop])


class Encode(Job, frozen=True, kw_only=True):
    """Answered by `Encoded`: for each row, an embedder's vector or a reranker's one score."""

    rows: list[TokenRow]
    pooling: Pooling | None = None
    """None takes the vector that the model's own graph has pooled."""
    unpooled_tokens: int = 0
    """How many tokens at the start of each row the pooling leaves out."""
    answers: tuple[int, ...] = ()
    """For a language model that reranks: the tokens for no and yes, or for yes alone."""


class Encoded(Outcome, frozen=True, kw_only=True):
    rows: list[list[float]]
