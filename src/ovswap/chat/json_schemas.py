"""A client's JSON Schema has two uses: a grammar steers the model by it, and the finished reply is
checked against it. A grammar cannot say all that a schema can, so only the check is exact."""

import re
from collections.abc import Callable, Mapping
from typing import Any

Schema = Mapping[str, Any]

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples", "dependentRequired", "dependencies")
_ANNOTATIONS = ("$schema", "$comment", "title", "description", "default", "examples", "deprecated")
_NOT_IN_GRAMMARS = (
    *("uniqueItems", "contains", "not", "if", "propertyNames", "unevaluatedItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)
_NO_OPS: tuple[tuple[str, Any], ...] = (
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),  # zod's records. xgrammar would then allow any value.
    *(("required", True), ("required", False)),  # As the third draft had it, within a property.
)
_REFUSED_REGEX = re.compile(r"\(\?<?[=!]|(?<!\\)\\[1-9bB]")
"""Lookahead, lookbehind, backreferences and word boundaries."""


def for_grammar(schema: Schema) -> Schema:
    """Without the patterns that both grammar libraries refuse."""
    return _filtered(for_checking(schema), lambda *each: not _is_refused_regex(*each))


def for_checking(schema: Schema) -> Schema:
    """Without annotations and no-op keywords, which schema generators often get wrong."""

    def keeps(keyword: str, value: Any) -> bool:
        is_empty = value is None and keyword != "const"
        return not (keyword in _ANNOTATIONS or is_empty or (keyword, value) in _NO_OPS)

    return _filtered(schema, keeps)


def needs_more_than_a_grammar(schema: Schema) -> bool:
    def is_enforceable(keyword: str, value: Any) -> bool:
        return not (keyword in _NOT_IN_GRAMMARS or _is_refused_regex(keyword, value))

    schema = for_checking(schema)
    return _filtered(schema, is_enforceable) != schema


def _is_refused_regex(keyword: str, value: Any) -> bool:
    return keyword == "pattern" and isinstance(value, str) and bool(_REFUSED_REGEX.search(value))


def _filtered(schema: Schema, keeps: Callable[[str, Any], bool]) -> Schema:
    """With only the keywords that `keeps` accepts, in it and in every schema within it."""

    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(visit, value))
        return _filtered(value, keeps) if isinstance(value, dict) else value

    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if not keeps(keyword, value):
            continue
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: visit(each) for name, each in value.items()}
        else:
            kept[keyword] = value if keyword in _DATA else visit(value)
    return kept
