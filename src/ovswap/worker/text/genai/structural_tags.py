"""A constraint in the terms of xgrammar, which is what GenAI's pipelines use."""

import json
from typing import Any

import openvino_genai as genai

from ovswap.protocol.constraints import (
    Constraint,
    Exactly,
    Grammar,
    JsonValue,
    OneOf,
    Pattern,
    Repeated,
    Series,
    Until,
)
from ovswap.worker.text.genai.xgrammar_escapes import (
    safe_grammar,
    safe_pieces,
    safe_regex,
    safe_schema,
)

_FEW_OPTIONS = 100


def structured_output(constraint: Constraint) -> genai.StructuredOutputConfig:
    config = genai.StructuredOutputConfig()
    tag = {"type": "structural_tag", "format": _format(constraint)}
    config.structural_tags_config = json.dumps(tag, ensure_ascii=False)
    return config


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _format(constraint: Constraint) -> dict[str, Any]:
    match constraint:
        case Exactly(""):  # xgrammar refuses an empty string.
            return _format(Grammar('root ::= ""'))
        case Exactly(text):
            pieces = [{"type": "const_string", "value": each} for each in safe_pieces(text)]
            return {"type": "sequence", "elements": pieces}
        case Pattern(regex):
            return {"type": "regex", "pattern": safe_regex(regex)}
        case JsonValue(schema):
            return {"type": "json_schema", "json_schema": safe_schema(json.loads(schema))}
        case Grammar(gbnf):
            return {"type": "grammar", "grammar": safe_grammar(gbnf)}
        case Until(closer):
            return {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": closer}
        case Series(parts):
            return {"type": "sequence", "elements": list(map(_format, parts))}
        case OneOf(parts):
            texts = [part.text for part in parts if isinstance(part, Exactly) and part.text]
            if len(texts) == len(parts) > _FEW_OPTIONS:  # One rule compiles far sooner than many.
                options = (" ".join(map(_quoted, safe_pieces(text))) for text in texts)
                return {"type": "grammar", "grammar": "root ::= " + " | ".join(options)}
            return {"type": "or", "elements": list(map(_format, parts))}
        case Repeated(part, separator, closing):
            repeats = {
                "type": "tags_with_separator",
                "tags": [{"type": "tag", "begin": "", "content": _format(part), "end": ""}],
                "separator": separator,
                "at_least_one": True,
            }
            ended = {"type": "tag", "begin": "", "content": repeats, "end": closing}
            return ended if closing else repeats
