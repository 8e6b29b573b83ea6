"""Constrained decoding, by llguidance."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from ovswap.model_files.tokenizer_definition import read_tokenizer_definition
from ovswap.protocol.constraints import Constraint, Unenforceable
from ovswap.worker.engines.base import BadJob
from ovswap.worker.text.decoding.lark import check, new_matcher


class GrammarMatcher:
    """Follows one reply through its grammar, and says which tokens may come next."""

    def __init__(
        self, matcher: LLMatcher, tokenizer: LLTokenizer, stop_tokens: tuple[int, ...]
    ) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._stop_tokens = stop_tokens

    def allowed(self, size: int, *, defers_end: bool = False) -> NDArray[np.bool_]:
        """With `defers_end`, the reply may end only where the grammar has nothing more."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        with _as_bad_job():
            check(self._matcher)
            allowed = np.unpackbits(bits, count=size, bitorder="little").astype(np.bool_)
            own_end = self._tokenizer.eos_token
            stops = [token for token in self._stop_tokens or (own_end,) if token < size]
            allowed[own_end : own_end + 1] = allowed[stops] = False
            if self._matcher.is_accepting() and not (defers_end and allowed.any()):
                allowed[stops] = True
            if not allowed.any():
                raise Unenforceable("it needs a token that would stop the reply")
        return allowed

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def allowed_prefix(self, tokens: list[int]) -> list[int]:
        size = self._tokenizer.vocab_size
        known = list(itertools.takewhile(lambda token: token < size, tokens))
        return known[: self._matcher.validate_tokens(known)]

    def fork(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy(), self._tokenizer, self._stop_tokens)


class Grammars:
    """Makes one model's matchers. Indexing its vocabulary pauses every reply, so it is done once:
    llguidance knows only the model's own end token, and each matcher adds its request's."""

    def __init__(self, folder: str, end_token: int | None) -> None:
        definition = read_tokenizer_definition(Path(folder))
        self.end_token = end_token
        try:
            self._tokenizer = LLTokenizer(definition, eos_token=end_token)
        except ValueError:  # The model's files name an end token that its tokenizer lacks.
            self._tokenizer = LLTokenizer(definition)
        self._latest: tuple[Constraint, LLMatcher] | None = None
        """All the choices of a request have the same constraint."""

    def matcher(self, constraint: Constraint, stop_tokens: tuple[int, ...]) -> GrammarMatcher:
        if not self._latest or self._latest[0] != constraint:
            with _as_bad_job():
                self._latest = constraint, new_matcher(self._tokenizer, constraint)
        return GrammarMatcher(self._latest[1].deep_copy(), self._tokenizer, stop_tokens)


@contextlib.contextmanager
def _as_bad_job() -> Iterator[None]:
    try:
        yield
    except Unenforceable as error:
        raise BadJob(str(error)) from None
