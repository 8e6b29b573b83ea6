"""The constraint under which a model can write nothing but calls, in its own syntax."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from ovswap.chat.json_schemas import for_grammar
from ovswap.chat.replies.delimiters import ID, INDEX, NAME
from ovswap.chat.replies.schemas import allowed_values, alternatives, parameter_schema, types_of
from ovswap.chat.replies.syntaxes import CallSyntax, LiteralPairs, Pairs
from ovswap.protocol.constraints import (
    Constraint,
    JsonValue,
    Pattern,
    Repeated,
    Until,
    one_of,
    series,
)

_PLACEHOLDERS = {ID: Pattern("[A-Za-z0-9]{9}"), INDEX: Pattern("[0-9]{1,3}")}
_MAX_FIRST_PAIRS = 8


def call_constraint(
    syntax: CallSyntax, tools: Mapping[str, Any], *, several: bool, stops: Collection[str]
) -> Constraint:
    """`tools` has each one's schema. `stops` are the tokens that end a reply."""
    ending = syntax.closing
    for stop in stops:  # An engine allows these only once the constraint has been met.
        ending = ending.partition(stop)[0]
    call = one_of(*(_call(syntax, name, for_grammar(schema)) for name, schema in tools.items()))
    if several and syntax.separator is not None:
        return series(syntax.opening, Repeated(call, syntax.separator, ending))
    return series(syntax.opening, call, ending)


def _call(syntax: CallSyntax, name: str, schema: Mapping[str, Any]) -> Constraint:
    def delimiter(text: str) -> Constraint:
        parts = re.split(f"([{ID}{INDEX}])", text.replace(NAME, name))
        return series(*(_PLACEHOLDERS.get(part, part) for part in parts))

    body = _pairs(syntax.pairs, schema) if syntax.pairs else _json({"type": "object", **schema})
    return series(delimiter(syntax.head), body, delimiter(syntax.tail))


def _pairs(pairs: Pairs, schema: Mapping[str, Any]) -> Constraint:
    """The required parameters, and then any of the others, each group in the schema's order."""
    properties, required = schema.get("properties"), schema.get("required")
    written = {
        key: series(pairs.before_key + key, _value(pairs, parameter_schema(schema, key) or {}))
        for key in (properties if isinstance(properties, dict) else ())
    }
    required = required if isinstance(required, list) else []
    needed = [written.pop(key) for key in list(written) if key in required]
    optional = list(written.values())

    def then_any_of(others: list[Constraint]) -> Constraint:
        return series(*(one_of("", series(pairs.separator, each)) for each in others))

    if needed or not pairs.separator:
        rest = (series(pairs.separator, each) for each in needed[1:])
        return series(*needed[:1], *rest, then_any_of(optional))
    # Whichever comes first has no separator. Past a few, a trailing one keeps the grammar small.
    if len(optional) > _MAX_FIRST_PAIRS:
        return series(*(one_of("", series(each, pairs.separator)) for each in optional))
    starts = (series(first, then_any_of(optional[at + 1 :])) for at, first in enumerate(optional))
    return one_of("", *starts)


def _value(pairs: Pairs, schema: Mapping[str, Any]) -> Constraint:
    is_text = types_of(schema) - {"null"} == {"string"}
    if isinstance(pairs, LiteralPairs):
        if is_text and len(pairs.quote) > 1:  # Any other string is read well as JSON.
            return series(pairs.after_key + pairs.quote, _text(schema, pairs.quote))
        return series(pairs.after_key, _json(schema))
    if is_text and pairs.escapes != "json":
        return series(pairs.around_string[0], _text(schema, pairs.around_string[1]))
    return series(pairs.around_other[0], _json(schema), pairs.around_other[1])


def _text(schema: Mapping[str, Any], closer: str) -> Constraint:
    """A string with no quotes or escapes, and then its closer."""
    options: list[Constraint] = []
    for each in alternatives(schema):
        if values := [value for value in allowed_values(each) if isinstance(value, str)]:
            options.append(series(one_of(*values), closer))
        elif re.fullmatch(r"\^.*\$", pattern := str(each.get("pattern"))):
            options.append(series(Pattern(pattern[1:-1]), closer))
        elif isinstance(max_length := each.get("maxLength"), int):
            others = f"[^{re.escape(closer.strip()[0])}]"
            options.append(series(Pattern(f"{others}{{0,{max_length}}}"), closer))
        elif each.get("type") != "null":
            options.append(series(Until(closer.strip()), closer[len(closer.rstrip()) :]))
    return one_of(*options)


def _json(schema: Mapping[str, Any]) -> Constraint:
    return JsonValue(json.dumps(schema))
