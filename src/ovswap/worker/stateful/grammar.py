"""Constrained decoding, by llguidance."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from ovswap.protocol import Constraint, Form
from ovswap.worker.engines.base import BadJob

# Free white space would let a small model pad for ever.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
}


class Guide:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._check()

    def allowed(self, size: int) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=size, bitorder="little").astype(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().split())[:300]
            raise BadJob(f"the JSON schema cannot be enforced: {cause}")


class Grammars:
    def __init__(self, folder: str, end_tokens: tuple[int, ...]) -> None:
        definition = Path(folder, "tokenizer.json").read_text(encoding="utf-8-sig")
        self._tokenizer = LLTokenizer(definition, eos_token=end_tokens[0] if end_tokens else None)

    def guide(self, constraint: Constraint) -> Guide:
        forms = " | ".join(
            f"{self._literal(form.opening)} {self._value(form)} {self._literal(form.closing)}"
            for form in constraint.forms
        )
        more = (
            "" if constraint.separator is None else f"({self._literal(constraint.separator)} form)*"
        )
        free, rules = "", ""
        if constraint.free_until:
            closer = self._literal(constraint.free_until)
            is_token = closer.startswith("<[")
            free = f"ANYTHING {closer}" if is_token else "thought"
            rules = "ANYTHING: /(.|\\n)*/\n" + (
                "" if is_token else f"thought[lazy]: ANYTHING {closer}\n"
            )
        opening, closing = self._literal(constraint.opening), self._literal(constraint.closing)
        lark = f"start: {free} {opening} form {more} {closing}\nform: {forms}\n{rules}"
        return Guide(LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0))

    def _literal(self, text: str) -> str:
        """A special token is matched by its number, never by its spelling."""
        pieces = []
        tokens = self._tokenizer.tokenize_str(text, parse_special=True) if text else []
        if not any(map(self._tokenizer.is_special_token, tokens)):
            return json.dumps(text) if text else ""
        for is_special, run in itertools.groupby(tokens, self._tokenizer.is_special_token):
            ids = list(run)
            pieces += (
                [f"<[{each}]>" for each in ids]
                if is_special
                else [json.dumps(self._tokenizer.decode_str(ids))]
            )
        return " ".join(pieces)

    def _value(self, form: Form) -> str:
        schema = json.loads(form.schema)
        if not form.as_xml_parameters:
            return _json(schema)
        parameters = []
        for name, part in schema.get("properties", {}).items():
            choices = part.get("enum", ()) if isinstance(part, dict) else ()
            if choices and all(isinstance(choice, str) for choice in choices):
                value = f"({' | '.join(map(json.dumps, choices))})"
            elif not isinstance(part, dict) or part.get("type") == "string":
                value = "/[^<]*/"
            else:
                value = _json({"$defs": schema.get("$defs", {}), **part})
            opening, closing = json.dumps(f"<parameter={name}>"), json.dumps("</parameter>")
            parameters.append(
                f"({opening} {value} {closing})" + "?" * (name not in schema.get("required", ()))
            )
        return " ".join(parameters)


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}"
