"""The interface between the decode loop and a KV cache, which `paged` and `stateful` implement."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ovswap.worker.text.vision.prompt_pictures import PromptPictures

Logits = NDArray[np.float32]


class CacheScope(NamedTuple):
    """Sequences share cached tokens only within one scope."""

    owner: str
    first_position: int = 0
    """Not zero under LongRoPE's long scaling."""
    is_stored: bool = True
    """Whether its conversations go to disk."""
    is_private: bool = False
    """Its client asked that nothing be kept, so its values are overwritten after use."""


@dataclass(eq=False)
class CacheHandle:
    """One sequence's place in the cache."""

    scope: CacheScope
    tokens: list[int]
    """Those whose keys and values the cache holds."""
    branch_point: int | None = field(default=None, kw_only=True)
    """Where its tokens leave those of earlier sequences, if the model has a recurrent state."""
    checkpoints: list[int] = field(default_factory=list, kw_only=True)
    """For its user to set. If a step ends at one of these lengths, that state is kept."""


H = TypeVar("H", bound=CacheHandle)


@dataclass(frozen=True)
class BatchEntry(Generic[H]):
    """One sequence's share of a step."""

    handle: H
    tokens: list[int]
    """They follow those that the handle holds."""
    num_logits: int
    """How many of the last of them need logits."""
    pictures: PromptPictures | None = None
    num_decoded: int = 0
    """How many of the last of them belong to decoding. More than one only after a preemption."""


class KVCache(ABC, Generic[H]):
    """A model with its KV cache. A sequence is opened, then run and committed, and then closed."""

    @abstractmethod
    def open(self, scope: CacheScope, reusable: list[int], length: int) -> H | None:
        """Allocate `length` tokens, or give None until other sequences have been closed.

        The handle holds the longest prefix of `reusable` that was found, in memory or on disk.
        """

    def reserve(self, handle: H, length: int) -> bool:
        """Let the sequence grow to this length. False if the cache is too full."""
        return True

    @property
    def max_draft_tokens(self) -> int:
        return sys.maxsize

    def reserve_drafts(self, handle: H, count: int) -> int:
        """Make room for draft tokens after the next one, and give for how many there is."""
        return count if self.reserve(handle, len(handle.tokens) + 1 + count) else 0

    @abstractmethod
    def run(self, batch: list[BatchEntry[H]]) -> Logits:
        """One forward pass. The logits that were asked for, in order, valid until the next."""

    @abstractmethod
    def commit(self, handle: H, tokens: list[int]) -> None:
        """Keep these first tokens of those that were just run. The rest were rejected drafts.

        After a step with draft tokens, it is called for the first token, and then for those
        that were accepted, even if none was.
        """

    def close(self, handle: H) -> None:
        """Its tokens stay cached until they are evicted."""

    def forget(self, scope: CacheScope, tokens: list[int]) -> None:
        """A hint that nothing will continue exactly these tokens."""

    @abstractmethod
    def forget_owner(self, owner: str) -> None:
        """Keep none of this owner's tokens in memory. All of its handles have been closed."""

    def restore_latest(self) -> None:
        """Bring the latest stored conversation into memory, if this cache can."""

    @property
    @abstractmethod
    def is_unsaved(self) -> bool: ...

    @abstractmethod
    def save(self) -> None:
        """Write some of what is unsaved to disk."""


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))
