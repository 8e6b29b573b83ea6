"""Check a reply against its JSON Schema, by jsonschema-rs."""

import functools
import json
from typing import Any, NoReturn

import jsonschema_rs

_VALIDATORS = (
    jsonschema_rs.Draft202012Validator,
    jsonschema_rs.Draft7Validator,
    jsonschema_rs.Draft4Validator,
)
"""Generators seldom name their draft, so a schema is read by the newest in which it is valid."""
_LONGEST_QUOTE = 200


class SchemaError(Exception):
    """The message is for the client. It never quotes the reply."""


def check_json(schema: str, text: str | None) -> None:
    validator = _validator(schema)
    if text is None:
        return
    try:
        validator.validate(json.loads(text, parse_constant=_refuse))
    except jsonschema_rs.ValidationError as error:
        path = max(_paths(error), key=len)
        keyword = next((part for part in reversed(path) if isinstance(part, str)), "false")
        raise SchemaError(
            f"the model wrote JSON that breaks {keyword[:_LONGEST_QUOTE]!r} "
            f"(at {_pointer(path)} in the schema)"
        ) from None
    except (ValueError, RecursionError):
        raise SchemaError(
            "the model did not write whole JSON; a stop string may have cut it"
        ) from None


@functools.lru_cache(maxsize=8)
def _validator(schema: str) -> Any:
    definition, problems = json.loads(schema), []
    for validator in _VALIDATORS:
        try:
            return validator(definition, validate_formats=False, offline=True)
        except jsonschema_rs.ValidationError as error:
            problems.append(
                f"{error.message[:_LONGEST_QUOTE]} (at {_pointer(error.instance_path)})"
            )
        except ValueError as error:
            problems.append(str(error)[:_LONGEST_QUOTE])
    raise SchemaError(f"the schema is not valid: {problems[0]}")


def _paths(error: jsonschema_rs.ValidationError) -> list[list[str | int]]:
    """Of a union's complaints, the deepest is about the form that the model meant."""
    branches = getattr(error.kind, "context", [])
    if not all(branches):  # It fitted too many of a `oneOf`.
        branches = []
    inner = [path for branch in branches for each in branch for path in _paths(each)]
    return [error.evaluation_path, *inner]


def _pointer(path: list[str | int]) -> str:
    return "/".join(["#", *map(str, path)])[:_LONGEST_QUOTE]


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")
