"""Prompt lookup: draft tokens are copied from what followed the same n-gram before."""

import bisect

import numpy as np

SEPARATOR = -1
"""Stands between texts, so that no match or draft runs from one into the next."""

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 24)
_PRIOR_RATES = (0.1, 0.25, 0.4, 0.5, 0.65, 0.75, 0.85, 0.93)
"""How often the next token is right after a match of each length, before any is measured."""
_PRIOR_WEIGHT = 4
_DECAY = 0.97


class PromptLookup:
    """Proposes one reply's draft tokens, and learns their acceptance rate by match length.

    It learns from every token, whether or not its draft was run, so a low rate costs no steps.
    """

    def __init__(self, earlier_replies: list[int], prompt: list[int]) -> None:
        self._text = np.array([SEPARATOR, *earlier_replies, SEPARATOR, *prompt], np.int32)
        self._length = len(self._text)
        self._hits = [0.0] * len(_MATCH_LENGTHS)
        self._tries = [0.0] * len(_MATCH_LENGTHS)
        self._source = self._matched = 0
        """Where drafts are copied from, and how many tokens before that match."""
        self._search()

    def propose(self, max_tokens: int) -> tuple[list[int], list[float]]:
        """The tokens, and for each the probability that it and all before it are right."""
        if not self._matched:
            return [], []
        known = self._text[self._source : min(self._length, self._source + max_tokens)]
        tokens = np.resize(known, max_tokens).tolist()  # A match that reaches the end repeats.
        tokens = tokens[: tokens.index(SEPARATOR)] if SEPARATOR in tokens else tokens
        rates = [self._hit_rate(self._matched + at) for at in range(len(tokens))]
        return tokens, np.cumprod(rates).tolist()

    def append(self, token: int) -> None:
        is_hit = bool(self._matched and self._text[self._source] == token)
        if self._matched:
            bucket = _bucket_of(self._matched)
            self._hits[bucket] = self._hits[bucket] * _DECAY + is_hit
            self._tries[bucket] = self._tries[bucket] * _DECAY + 1
        if self._length == len(self._text):
            self._text = np.resize(self._text, 2 * self._length)
        self._text[self._length] = token
        self._length += 1
        if is_hit:  # No match can be longer than the one that was longest a token ago.
            self._source, self._matched = self._source + 1, self._matched + 1
        else:
            self._search()

    def _search(self) -> None:
        """Find the longest match of the text's end, and the latest of equals."""
        text, self._matched = self._text[: self._length], 0
        ends = np.flatnonzero(text[:-1] == text[-1])
        while len(ends) and self._matched < _MATCH_LENGTHS[-1]:
            self._source, self._matched = int(ends[-1]) + 1, self._matched + 1
            if (before := text[-1 - self._matched]) == SEPARATOR:
                break
            ends = ends[text[ends - self._matched] == before]

    def _hit_rate(self, matched: int) -> float:
        bucket = _bucket_of(matched)
        expected_hits = _PRIOR_RATES[bucket] * _PRIOR_WEIGHT
        return (self._hits[bucket] + expected_hits) / (self._tries[bucket] + _PRIOR_WEIGHT)


def _bucket_of(matched: int) -> int:
    return bisect.bisect_right(_MATCH_LENGTHS, matched) - 1
