"""A client's JSON Schema has two uses: a grammar steers the model by it, and the finished reply is
checked against it. A grammar cannot say all that a schema can, so only the check is exact."""

import re
from collections.abc import Callable, Mapping
from typing import Any

Schema = Mapping[str, Any]

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples", "dependentRequired", "dependencies")
_ANNOTATIONS = ("$schema", "$comment", "title", "description", "default", "examples", "deprecated")
_BEYOND_GRAMMARS = (
    *("uniqueItems", "contains", "not", "if", "propertyNames", "unevaluatedItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)
_IDLE: tuple[tuple[str, Any], ...] = (
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),  # zod's records. xgrammar would then allow any value.
    *(("required", True), ("required", False)),  # As the third draft had it, within a property.
)
_BEYOND_AUTOMATA = re.compile(r"\(\?<?[=!]|(?<!\\)\\[1-9bB]")
"""Looking ahead or behind, a reference to a group, or a word's boundary."""


def for_grammar(schema: Schema) -> Schema:
    """Without the patterns that both grammar libraries refuse."""
    return _filtered(for_checking(schema), lambda *each: not _is_hard_pattern(*each))


def for_checking(schema: Schema) -> Schema:
    """Without what says nothing of a value, which generators often get wrong."""

    def keeps(keyword: str, value: Any) -> bool:
        is_empty = value is None and keyword != "const"
        return not (keyword in _ANNOTATIONS or is_empty or (keyword, value) in _IDLE)

    return _filtered(schema, keeps)


def needs_more_than_a_grammar(schema: Schema) -> bool:
    def is_grammatical(keyword: str, value: Any) -> bool:
        return not (keyword in _BEYOND_GRAMMARS or _is_hard_pattern(keyword, value))

    schema = for_checking(schema)
    return _filtered(schema, is_grammatical) != schema


def _is_hard_pattern(keyword: str, value: Any) -> bool:
    return keyword == "pattern" and isinstance(value, str) and bool(_BEYOND_AUTOMATA.search(value))


def _filtered(schema: Schema, keeps: Callable[[str, Any], bool]) -> Schema:
    """With only the keywords that `keeps` accepts, in it and in every schema within it."""

    def within(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(within, value))
        return _filtered(value, keeps) if isinstance(value, dict) else value

    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if not keeps(keyword, value):
            continue
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: within(each) for name, each in value.items()}
        else:
            kept[keyword] = value if keyword in _DATA else within(value)
    return kept
