"""How each family of models writes a tool call. Each reader starts just after an opening tag."""

import contextlib
import re
from typing import Any

from ovswap.text.replies.reader import SPACE, Malformed, Reader, Steps
from ovswap.text.replies.writer import Writer, parse_json

GEMMA_QUOTE = '<|"|>'

_NAME = re.compile(r"[\w./-]*")
_BARE_KEY = re.compile(r"[^:{}<,]*")
_BARE_VALUE = re.compile(r"[\w.+-]*")
_DEEPEST = 64


def hermes(reader: Reader, out: Writer, opener: str) -> Steps[None]:
    yield from reader.expect("{")
    yield from _object_call(reader, out)
    yield from reader.take("</tool_call>")


def llama(reader: Reader, out: Writer, opener: str) -> Steps[None]:
    if opener != "{":
        yield from reader.expect("{")
    yield from _object_call(reader, out, known_only=opener == "{")
    while (yield from reader.take(";")) and (yield from reader.take("{")):
        yield from _object_call(reader, out)


def call_list(reader: Reader, out: Writer, opener: str) -> Steps[None]:
    if not opener.endswith("["):
        yield from reader.expect("[")
    while True:
        yield from reader.expect("{")
        yield from _object_call(reader, out)
        if not (yield from reader.take(",")):
            break
    yield from reader.take("]")


def devstral(reader: Reader, out: Writer, opener: str) -> Steps[None]:
    yield from reader.run(SPACE)
    name = yield from reader.word(_NAME)
    if (yield from reader.take("[CALL_ID]")):
        yield from reader.word(_NAME)
    yield from reader.expect("[ARGS]")
    yield from out.json_call(name)


def qwen_coder(reader: Reader, out: Writer, opener: str) -> Steps[None]:
    if opener == "<tool_call>":
        yield from reader.expect("<function=")
    name = yield from reader.word(_NAME)
    yield from reader.expect(">")
    schemas = out.tools.get(name, {}).get("properties")
    arguments = {}
    while (yield from reader.take("<parameter=")):
        key = yield from reader.before(">")
        text = (yield from reader.before("</parameter>")).removeprefix("\n").removesuffix("\n")
        arguments[key] = _typed(text, schemas.get(key) if isinstance(schemas, dict) else None)
    yield from reader.expect("</function>")
    out.call(name, arguments)
    yield from reader.take("</tool_call>")


def gemma(reader: Reader, out: Writer, opener: str) -> Steps[None]:
    yield from reader.expect("call:")
    name = yield from reader.word(_NAME)
    arguments = yield from _gemma_value(reader, 0)
    out.call(name, arguments)
    yield from reader.take("<tool_call|>")


def _object_call(reader: Reader, out: Writer, *, known_only: bool = False) -> Steps[None]:
    """The rest of {"name": ..., "arguments": ...}, in either order."""
    fields: dict[str, Any] = {}
    sent = False
    while True:
        key = yield from _json(reader)
        yield from reader.expect(":")
        key = "arguments" if key == "parameters" else str(key)
        if key == "arguments" and "name" in fields and not sent:
            yield from out.json_call(fields["name"])
            sent = True
        else:
            fields[key] = yield from _json(reader)
        if known_only and key == "name" and str(fields[key]) not in out.tools:
            raise Malformed
        if not (yield from reader.take(",")):
            break
    closed = yield from reader.take("}")
    if not sent:
        if not closed or (known_only and "arguments" not in fields):
            raise Malformed
        out.call(fields.get("name"), fields.get("arguments") or {})


def _json(reader: Reader) -> Steps[Any]:
    yield from reader.run(SPACE)
    if bare := (yield from reader.word(_BARE_VALUE)):
        return parse_json(bare)
    pieces: list[str] = []
    yield from reader.json_value(pieces.append)
    return parse_json("".join(pieces))


def _gemma_value(reader: Reader, depth: int) -> Steps[Any]:
    """JSON with bare keys and its own quotes. Plain JSON is read too."""
    if depth > _DEEPEST:
        raise Malformed
    if (yield from reader.take(GEMMA_QUOTE)):
        return (yield from reader.before(GEMMA_QUOTE))
    if (yield from reader.take("[")):
        items = []
        while not (yield from reader.take("]")):
            items.append((yield from _gemma_value(reader, depth + 1)))
            yield from reader.take(",")
        return items
    if not (yield from reader.take("{")):
        return (yield from _json(reader))
    entries = {}
    while not (yield from reader.take("}")):
        is_quoted = (yield from reader.peek()) in ('"', "<")
        key = yield from (_gemma_value(reader, depth + 1) if is_quoted else reader.word(_BARE_KEY))
        yield from reader.expect(":")
        entries[str(key).strip()] = yield from _gemma_value(reader, depth + 1)
        yield from reader.take(",")
    return entries


def _typed(text: str, schema: Any) -> Any:
    """The markup has only text, so the tool's schema says which values are something else."""
    options = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
    if options and not any(isinstance(o, dict) and "string" in str(o.get("type")) for o in options):
        with contextlib.suppress(Malformed):
            return parse_json({"True": "true", "False": "false"}.get(text, text))
    return text
