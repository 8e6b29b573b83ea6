"""Logprobs, with their tokens as text."""

import math
from dataclasses import dataclass
from typing import Any

from ovswap.chat.tokenizer import Tokenizer
from ovswap.protocol.text import Logprob, Sampling

_MIN_LOGPROB = -9999.0
"""JSON has no infinity."""


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    id: int
    content: bytes
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    top: tuple["TokenLogprob", ...] = ()
    """The likeliest tokens in its place."""
    is_hidden: bool = False
    """It counts as generated, but the reply's text leaves it out, as it does an end token."""

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")

    def as_json(self) -> dict[str, Any]:
        """As OpenAI's chats, llama.cpp and Ollama all write it."""
        top = [each._own_fields() for each in self.top]
        return {**self._own_fields(), "top_logprobs": top}

    def _own_fields(self) -> dict[str, Any]:
        content = list(self.content)
        return {"id": self.id, "token": self.text, "logprob": self.logprob, "bytes": content}


def token_logprob(
    tokenizer: Tokenizer,
    token: int,
    reported: Logprob,
    sampling: Sampling,
    *,
    is_hidden: bool = False,
) -> TokenLogprob:
    def fields(token: int, logprob: float) -> tuple[int, bytes, float]:
        logprob = max(logprob, _MIN_LOGPROB) if math.isfinite(logprob) else _MIN_LOGPROB
        return token, tokenizer.token_bytes(token), logprob

    # GenAI reports the chosen token alone, which need not be the likeliest.
    is_likeliest = sampling.is_greedy or reported.logprob >= math.log(0.5)
    known = reported.top or ([(token, reported.logprob)] if is_likeliest else [])
    top = tuple(TokenLogprob(*fields(*each)) for each in known[: sampling.top_logprobs])
    return TokenLogprob(*fields(token, reported.logprob), top, is_hidden)
