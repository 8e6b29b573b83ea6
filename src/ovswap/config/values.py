"""A parsed document whose values remember where they were written."""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ovswap.config.quantities import parse_seconds, parse_size
from ovswap.config.text_files import resolve_path
from ovswap.errors import ConfigError
from ovswap.protocol.base import Property

T = TypeVar("T")
_NEAR_SPELLING = 0.75
"""The similarity of a four-letter word to itself with two letters swapped."""
Scalar = str | int | float | bool | None

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Value:
    """A node of a config document. Its conversions raise errors that name its file and line."""

    content: "Scalar | list[Value] | dict[str, Value]"
    file: Path
    key: str = ""
    line: int | None = None
    spelling: str | None = None
    """A scalar as it was written, since 1.10 and 007 are good names."""

    @property
    def place(self) -> str:
        line = f", line {self.line}" if self.line else ""
        return f"{self.file}{line}" + (f", {self.key}" if self.key else "")

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.place}: {message}")

    def text(self) -> str:
        if isinstance(self.content, list | dict):
            raise self.error("expected one value, not a list or a mapping")
        if self.content is None:
            return ""
        if isinstance(self.content, str):
            return self.content
        return self.spelling or str(self.content).lower()

    def flag(self) -> bool:
        if (flag := _FLAGS.get(self.text().strip().lower())) is None:
            raise self.error(f"expected true or false, not {self.text()!r}")
        return flag

    def integer(self, minimum: int = 0) -> int:
        try:
            number = int(self.text().strip().removesuffix(".0"))
        except ValueError:
            raise self.error(f"expected a whole number, not {self.text()!r}") from None
        if number < minimum:
            raise self.error(f"must be at least {minimum}, not {number}")
        return number

    def count(self) -> int:
        return self.integer(minimum=1)

    def number(self) -> float:
        return self.parsed(float)

    def seconds(self) -> float:
        return self.parsed(parse_seconds)

    def size(self) -> int:
        return self.parsed(parse_size)

    def path(self) -> Path:
        return resolve_path(self.text(), self.file.parent)

    def choice(self, options: Iterable[T]) -> T:
        named = {str(option).lower(): option for option in options}
        if self.text().strip().lower() not in named:
            raise self.error(f"{self.text()!r} is not one of {', '.join(named)}")
        return named[self.text().strip().lower()]

    def parsed(self, parse: Callable[[str], T]) -> T:
        try:
            return parse(self.text())
        except ValueError as error:
            raise self.error(str(error)) from None

    def elements(self) -> list["Value"]:
        if isinstance(self.content, dict):
            raise self.error("expected a list, not a mapping")
        if isinstance(self.content, list):
            return self.content
        return [] if self.content is None else [self]

    def entries(self) -> dict[str, "Value"]:
        if self.content is not None and not isinstance(self.content, dict):
            raise self.error("expected a mapping of keys to values")
        return self.content or {}

    def plain(self) -> Any:
        if isinstance(self.content, dict):
            return self.plain_entries()
        if isinstance(self.content, list):
            return [value.plain() for value in self.content]
        return self.content

    def plain_entries(self) -> dict[str, Any]:
        return {key: value.plain() for key, value in self.entries().items()}

    def properties(self) -> dict[str, Property]:
        return {
            key: entry.content if isinstance(entry.content, int | float) else entry.text()
            for key, entry in self.entries().items()
        }


def wrap(content: Any, file: Path, key: str = "", line: int | None = None) -> Value:
    """A `Value` for content that was parsed without its positions."""
    if isinstance(content, dict):
        prefix = f"{key}." if key else ""
        content = {name: wrap(each, file, prefix + name, line) for name, each in content.items()}
    elif isinstance(content, list):
        content = [wrap(each, file, f"{key}[{at}]", line) for at, each in enumerate(content)]
    return Value(content, file, key, line)


class Section:
    """A mapping that notes which keys were asked for, so that the rest can be reported."""

    def __init__(self, value: Value, warnings: list[str]) -> None:
        self.value = value
        self.warnings = warnings
        self._entries = value.entries()
        self._known: set[str] = set()

    def get(self, key: str) -> Value | None:
        self._known.add(key)
        value = self._entries.get(key)
        return None if value is None or value.content is None else value

    def read(self, key: str, convert: Callable[[Value], T], default: T) -> T:
        value = self.get(key)
        return default if value is None else convert(value)

    def optional(self, key: str, convert: Callable[[Value], T]) -> T | None:
        return self.read(key, convert, None)

    def entries(self, key: str) -> dict[str, Value]:
        return self.optional(key, Value.entries) or {}

    def elements(self, key: str) -> list[Value]:
        return self.optional(key, Value.elements) or []

    def texts(self, key: str) -> tuple[str, ...]:
        return tuple(element.text() for element in self.elements(key))

    def require(self, key: str) -> Value:
        if (value := self.get(key)) is None:
            unknown = self._entries.keys() - self._known
            near = difflib.get_close_matches(key, unknown, n=1, cutoff=_NEAR_SPELLING)
            hint = f" (is {near[0]!r} a misspelling of it?)" if near else ""
            raise self.value.error(f"{key!r} is missing{hint}")
        return value

    def section(self, key: str) -> "Section":
        return Section(self.get(key) or replace(self.value, content=None), self.warnings)

    def ignore(self, *keys: str) -> None:
        """Accept these keys, saying that they do nothing."""
        for value in filter(None, map(self.get, keys)):
            self.warnings.append(f"{value.place}: has no effect")

    def warn_of_unknown_keys(self, default_hint: str = "") -> None:
        for key, value in self._entries.items():
            if key not in self._known:
                hint = suggestion(key, self._known) or default_hint
                self.warnings.append(f"{value.place}: unknown key{hint}")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A hint to append to a message, if a known name is spelt almost like the word."""
    folded = {name.lower(): name for name in sorted(known)}
    near = difflib.get_close_matches(word.lower()[:100], folded, n=1, cutoff=_NEAR_SPELLING)
    return f"; did you mean {folded[near[0]]!r}?" if near else ""


def merge_similar_warnings(warnings: Iterable[str]) -> list[str]:
    """A warning about the same key in several entries is given once, at its first place."""
    groups = defaultdict[str, list[str]](list)
    for warning in warnings:
        groups[re.sub(r".*?, line \d+, (?:[^:]*\.)?", "", warning)].append(warning)
    return [f"{a} (and {len(rest)} more like it)" if rest else a for a, *rest in groups.values()]
