"""The little that calls need to know of a tool's JSON schema."""

from typing import Any

from ovswap.chat.json_schemas import Schema

_DEFINITIONS = ("$defs", "definitions")
_TYPE_NAMES: dict[type, str] = {str: "string", type(None): "null"}
_MAX_DEPTH = 4


def parameter_schema(tool: Schema, name: str) -> dict[str, Any] | None:
    """One parameter's schema, with the definitions that it may refer to."""
    own = _mapping(tool.get("properties")).get(name)
    if own is None:
        return None
    return {**{key: tool[key] for key in _DEFINITIONS if key in tool}, **_mapping(own)}


def alternatives(schema: Schema) -> list[Schema]:
    """The plain schemas that a value may match, with unions and references resolved."""
    definitions = {
        f"#/{key}/{name}": each
        for key in _DEFINITIONS
        for name, each in _mapping(schema.get(key)).items()
    }
    found = [schema]
    for _ in range(_MAX_DEPTH):
        found = [part for each in found for part in _resolved(each, definitions)][:64]
    return found


def allowed_values(schema: Schema) -> list[Any]:
    """Empty unless the schema lists them."""
    return [schema["const"]] if "const" in schema else _list(schema.get("enum"))


def types_of(schema: Schema) -> set[str]:
    """Empty if it states none."""
    types = set()
    for each in alternatives(schema):
        stated = each.get("type", [])
        types |= {str(name) for name in (stated if isinstance(stated, list) else [stated])}
        types |= {_TYPE_NAMES.get(type(value), "other") for value in allowed_values(each)}
    return types


def _resolved(schema: Schema, definitions: Schema) -> list[Schema]:
    if "$ref" in schema:
        return [_mapping(definitions.get(str(schema["$ref"])))]
    parts = [part for key in ("anyOf", "oneOf", "allOf") for part in _list(schema.get(key))]
    return [_mapping(part) for part in parts] if parts and "type" not in schema else [schema]


def _mapping(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
