"""Join the labels of single tokens into entities, with the strategies of transformers' pipeline."""

import itertools
import re
import statistics
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec

Aggregation = Literal["none", "simple", "first", "max"]

_PREFIXED = re.compile(r"([BIESLU])-(.+)", re.DOTALL)
_OPENS, _CLOSES = ("B", "S", "U"), ("E", "S", "L", "U")
"""Of the IOB, IOBES and BILOU schemes' prefixes."""
_OUTSIDE = "O"
_SPACE = re.compile(r"\s")


class Tagged(NamedTuple):
    """A token, or several that have been joined."""

    start: int
    end: int
    word: int | None
    label: str
    score: float


class Entity(msgspec.Struct):
    label: str
    score: float
    word: str
    start: int
    end: int


def find_entities(text: str, tokens: list[Tagged], aggregation: Aggregation) -> list[Entity]:
    if aggregation in ("first", "max"):
        tokens = list(_whole_words(text, tokens, by_first=aggregation == "first"))
    entities = []
    for each in tokens if aggregation == "none" else map(_joined, _runs(tokens)):
        covered = text[each.start : each.end]
        # Some tokenizers count the space before a word as part of it.
        start, word = each.end - len(covered.lstrip()), covered.strip()
        if each.label != _OUTSIDE and word:
            entities.append(Entity(each.label, each.score, word, start, start + len(word)))
    return entities


def _whole_words(text: str, tokens: list[Tagged], *, by_first: bool) -> Iterator[Tagged]:
    words = [tokens[:1]]
    for last, token in itertools.pairwise(tokens):
        # Some tokenizers, such as Llama's and Gemma's, take a whole text for one word.
        if token.word != last.word or _SPACE.search(text, last.end, token.start + 1):
            words.append([])
        words[-1].append(token)
    for pieces in words:
        chosen = pieces[0] if by_first else max(pieces, key=lambda piece: piece.score)
        yield chosen._replace(start=pieces[0].start, end=pieces[-1].end)


def _runs(tokens: list[Tagged]) -> list[list[Tagged]]:
    runs: list[list[Tagged]] = []
    open_kind = None
    for token in tokens:
        prefix, kind = _split(token.label)
        if kind != open_kind or prefix in _OPENS:
            runs.append([])
        runs[-1].append(token)
        open_kind = None if prefix in _CLOSES else kind
    return runs


def _joined(run: list[Tagged]) -> Tagged:
    score = statistics.fmean(token.score for token in run)
    return run[0]._replace(end=run[-1].end, label=_split(run[0].label)[1], score=score)


def _split(label: str) -> tuple[str, str]:
    found = _PREFIXED.fullmatch(label)
    return (found[1], found[2]) if found else ("I", label)
