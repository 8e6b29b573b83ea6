"""Marks: the fixed text that a model writes around its calls and its reasoning.

A mark is compared piece by piece, where a piece is a tag, a word or a sign, so that white space
between pieces does not matter and no mark ends in the middle of a tag.
"""

import functools
import itertools
import re

# Stand-ins for what varies inside a mark. No template writes these private-use characters.
NAME, ID, INDEX = "\ue000", "\ue001", "\ue002"

TAG = re.compile(rf"<[^<>\s{NAME}-{INDEX}]+>|\[/?[A-Z][A-Z_ ]+\]")
_PIECE = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


@functools.lru_cache(maxsize=1024)
def pieces(mark: str) -> tuple[str, ...]:
    """Without the white space."""
    return tuple(filter(str.strip, _PIECE.findall(mark)))


def common_start(first: str, second: str) -> str:
    return "".join(_common(_PIECE.findall(first), _PIECE.findall(second)))


def common_end(first: str, second: str) -> str:
    return "".join(_common(_PIECE.findall(first)[::-1], _PIECE.findall(second)[::-1])[::-1])


def filled(mark: str, name: str, call_id: str = "ID", index: int | str = "INDEX") -> str:
    return mark.replace(ID, call_id).replace(INDEX, str(index)).replace(NAME, name)


def _common(first: list[str], second: list[str]) -> list[str]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [piece for piece, _ in pairs]
