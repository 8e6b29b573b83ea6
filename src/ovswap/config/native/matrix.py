"""Expand a matrix's expressions into the sets of models that may run together."""

import re

from ovswap.config.values import Value, suggestion

MAX_COMBINATIONS = 10_000

_TOKEN = re.compile(r"[&|()]|[^\s&|()]+")

Combinations = list[frozenset[str]]


class Matrix:
    """A recursive-descent parser of `a & (b | +other_set)`, where `&` binds tighter than `|`."""

    def __init__(self, sets: dict[str, Value], variables: dict[str, str]) -> None:
        self._sets = sets
        self._variables = variables
        self._expanded: dict[str, Combinations] = {}
        self._expanding: set[str] = set()

    def combinations(self) -> Combinations:
        try:
            return list(dict.fromkeys(each for name in self._sets for each in self._set(name)))
        except RecursionError:
            raise next(iter(self._sets.values())).error("the sets nest too deeply") from None

    def _set(self, name: str) -> Combinations:
        if name not in self._expanded:
            expression = self._sets[name]
            if name in self._expanding:
                raise expression.error("the set includes itself")
            self._expanding.add(name)
            tokens = _TOKEN.findall(expression.text())[::-1]
            self._expanded[name] = self._or(tokens, expression)
            if tokens:
                raise expression.error(f"did not expect {tokens[-1]!r}")
        return self._expanded[name]

    def _or(self, tokens: list[str], expression: Value) -> Combinations:
        options = self._and(tokens, expression)
        while _take(tokens, "|"):
            options = options + self._and(tokens, expression)
            _check_size(len(options), expression)
        return options

    def _and(self, tokens: list[str], expression: Value) -> Combinations:
        options = self._term(tokens, expression)
        while _take(tokens, "&"):
            others = self._term(tokens, expression)
            _check_size(len(options) * len(others), expression)
            options = [left | right for left in options for right in others]
        return options

    def _term(self, tokens: list[str], expression: Value) -> Combinations:
        if _take(tokens, "("):
            inner = self._or(tokens, expression)
            if not _take(tokens, ")"):
                raise expression.error("a bracket is not closed")
            return inner
        if not tokens or tokens[-1] in "&|)":
            raise expression.error("a name is missing")
        name = tokens.pop()
        if not name.startswith("+"):
            return [frozenset({self._variables.get(name, name)})]
        if name[1:] not in self._sets:
            raise expression.error(f"there is no set {name[1:]}{suggestion(name[1:], self._sets)}")
        return self._set(name[1:])


def _take(tokens: list[str], wanted: str) -> bool:
    return tokens[-1:] == [wanted] and bool(tokens.pop())


def _check_size(count: int, expression: Value) -> None:
    if count > MAX_COMBINATIONS:
        raise expression.error(f"it has more than {MAX_COMBINATIONS:,} combinations")
