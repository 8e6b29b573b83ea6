"""Delimiters: the fixed text that a model writes around its tool calls and its reasoning.

A delimiter is compared lexeme by lexeme (a tag, a word or a symbol), so that white space between
lexemes does not matter and no delimiter ends in the middle of a tag.
"""

import functools
import itertools
import re

# Placeholders for what varies in a delimiter. No template writes these private-use characters.
NAME, ID, INDEX = "\ue000", "\ue001", "\ue002"

TAG = re.compile(rf"<[^<>\s{NAME}-{INDEX}]+>|\[/?[A-Z][A-Z_ ]+\]")
_LEXEME = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


@functools.lru_cache(maxsize=1024)
def lexemes(delimiter: str) -> tuple[str, ...]:
    """Without the white space."""
    return tuple(filter(str.strip, _LEXEME.findall(delimiter)))


def common_prefix(first: str, second: str) -> str:
    return "".join(_common(_LEXEME.findall(first), _LEXEME.findall(second)))


def common_suffix(first: str, second: str) -> str:
    return "".join(_common(_LEXEME.findall(first)[::-1], _LEXEME.findall(second)[::-1])[::-1])


def filled(delimiter: str, name: str, index: int) -> str:
    """With the placeholders replaced, for a turn's call number `index`."""
    return delimiter.replace(ID, f"call{index:05}").replace(INDEX, str(index)).replace(NAME, name)


def _common(first: list[str], second: list[str]) -> list[str]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [lexeme for lexeme, _ in pairs]
