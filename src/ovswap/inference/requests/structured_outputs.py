"""The fields by which chats and completions ask for JSON, a pattern or a grammar."""

import json
import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from ovswap.chat.json_schemas import for_grammar
from ovswap.errors import BadRequest
from ovswap.inference.requests.sampling import SamplingFields
from ovswap.inference.requests.validation import Body
from ovswap.protocol.constraints import Constraint, Grammar, JsonValue, Pattern, one_of

MAX_CHOICES = 10_000
MAX_CHARACTERS = 1 << 20

Source = Annotated[str, Field(min_length=1, max_length=MAX_CHARACTERS)]

_LOOSE_FIELDS = (
    *((f"guided_{kind}", kind) for kind in ("choice", "regex", "json", "grammar")),
    ("grammar", "grammar"),
    ("json_schema", "json"),
    ("regex", "regex"),
    ("ebnf", "grammar"),
)
"""Older vLLM's, llama.cpp's and SGLang's top-level names for the kinds of `structured_outputs`."""
CONSTRAINT_FIELDS = ("response_format", "structured_outputs", *(name for name, _ in _LOOSE_FIELDS))
_LARK_RULE = re.compile(r"^[ \t]*[?!]?(\w+)[ \t]*:(?!:=)", re.MULTILINE)
_LARK_TEXT = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'([^'\n]*+)'|(//.*)""")


class StructuredOutputs(Body):
    """Give one of these."""

    unsupported = dict.fromkeys(("whitespace_pattern", "disable_additional_properties"), ())

    choice: Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICES)] | None = None
    regex: Source | None = None
    json_schema: pydantic.Json[dict[str, Any]] | dict[str, Any] | None = Field(None, alias="json")
    json_object: bool = False
    grammar: Source | None = None

    @pydantic.model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        kinds = self.choice, self.regex, self.json_schema, self.json_object or None, self.grammar
        if sum(kind is not None for kind in kinds) != 1:
            raise ValueError("give exactly one of choice, regex, json, json_object and grammar")
        if sum(map(len, self.choice or ())) > MAX_CHARACTERS:
            raise ValueError(f"the choices have more than {MAX_CHARACTERS:,} characters")
        return self

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        return {"type": "object"} if self.json_object else self.json_schema

    def mentions(self, mark: str) -> bool:
        sources = [*(self.choice or ()), self.regex or "", self.grammar or ""]
        return any(mark in source.replace("\\", "") for source in sources)

    def constraint(self) -> Constraint:
        if self.choice:
            return one_of(*self.choice)
        if self.regex:
            return Pattern(re.sub(r"\A\^|(?<!\\)\$\Z", "", self.regex))
        if self.grammar:
            return Grammar(self.grammar if "::=" in self.grammar else _lark_as_gbnf(self.grammar))
        return _json_value(self.answer_schema or {})


class NamedSchema(Body):
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @classmethod
    def translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """llama.cpp and the Responses dialect give the schema one level higher."""
        return {"json_schema": fields, **fields} if "schema" in fields else fields

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema is None:
            raise BadRequest("response_format.json_schema is missing", "response_format")
        schema = self.json_schema.definition if self.json_schema else {"type": "object"}
        return None if self.type == "text" else schema


class ConstrainedFields(SamplingFields):
    unsupported = {
        **SamplingFields.unsupported,
        **dict.fromkeys(("structural_tag", "guided_whitespace_pattern", "grammar_lazy"), ()),
    }

    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs | None = None

    @classmethod
    def translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        stated = {ours: fields[theirs] for theirs, ours in _LOOSE_FIELDS if theirs in fields}
        if kinds := {kind: value for kind, value in stated.items() if value != ""}:
            others = fields.get("structured_outputs", {})
            fields["structured_outputs"] = kinds | others if isinstance(others, dict) else others
        return super().translated(fields)

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        return (self.structured_outputs or self.response_format).answer_schema

    def constraint(self) -> Constraint | None:
        schema = self.response_format.answer_schema
        as_json = None if schema is None else _json_value(schema)
        if as_json and self.structured_outputs:
            problem = "structured_outputs and response_format cannot both be met"
            raise BadRequest(problem, "structured_outputs")
        return self.structured_outputs.constraint() if self.structured_outputs else as_json


def _json_value(schema: dict[str, Any]) -> JsonValue:
    return JsonValue(json.dumps(for_grammar(schema)))


def _lark_as_gbnf(grammar: str) -> str:
    """Only the part of Lark that differs from GBNF in its punctuation, as in vLLM."""

    def punctuated(match: re.Match[str]) -> str:
        return "" if match[2] else match[0] if match[1] is None else json.dumps(match[1])

    names = _LARK_RULE.findall(grammar) or ["start"]
    first = "start" if "start" in names else names[0]
    rules = _LARK_RULE.sub(r"\1 ::=", _LARK_TEXT.sub(punctuated, grammar))
    return rules if "root" in names else f"root ::= {first}\n{rules}"
