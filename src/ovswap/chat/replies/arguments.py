"""Read arguments that are not written as JSON, and give each its type."""

import ast
import contextlib
import html
import json
import re
import warnings
from typing import Any

from ovswap.chat.json_schemas import Schema
from ovswap.chat.replies.delimiters import NAME, lexemes
from ovswap.chat.replies.reader import Malformed, Reader, Steps
from ovswap.chat.replies.schemas import parameter_schema, types_of
from ovswap.chat.replies.syntaxes import CallSyntax, LiteralPairs, Pairs, TaggedPairs
from ovswap.chat.replies.writer import parse_json

_KEY = re.compile(r"[^=:(){}\[\]<>,\"'\n]*")
_BARE_VALUE = re.compile(r"[\w.+-]*")
_UNESCAPED = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_MAX_DEPTH = 64


def read_pairs(reader: Reader, syntax: CallSyntax, schema: Schema) -> Steps[dict[str, Any]]:
    """Read key-value arguments, up to the call's tail."""
    pairs, arguments = syntax.pairs, {}
    assert pairs is not None
    while key := (yield from reader.optional(_key(reader, pairs))):
        if isinstance(pairs, TaggedPairs):
            own_schema = parameter_schema(schema, key)
            arguments[key] = yield from _tagged_value(reader, syntax, pairs, own_schema)
            continue
        yield from reader.expect_delimiter(pairs.after_key)
        if pairs.is_raw and (yield from reader.take(pairs.quote)):
            arguments[key] = yield from _raw_text(reader, syntax, pairs.quote)
        else:
            arguments[key] = yield from read_literal(reader, pairs.quote)
    yield from reader.take_delimiter(pairs.separator)
    return arguments


def read_literal(reader: Reader, quote: str = '"', depth: int = 0) -> Steps[Any]:
    """A value in JSON or Python. Keys may be bare, and `quote` may be a special token."""
    if depth > _MAX_DEPTH:
        raise Malformed
    if quote not in _UNESCAPED and (yield from reader.take(quote)):
        return (yield from reader.before(quote))
    if (yield from reader.take("[")):
        items = []
        while not (yield from reader.take("]")):
            items.append((yield from read_literal(reader, quote, depth + 1)))
            yield from reader.take(",")
        return items
    if (yield from reader.take("{")):
        entries = {}
        while not (yield from reader.take("}")):
            key = (yield from reader.word(_KEY)).strip()
            key = key or str((yield from read_literal(reader, quote, depth + 1)))
            yield from reader.expect(":")
            entries[key] = yield from read_literal(reader, quote, depth + 1)
            yield from reader.take(",")
        return entries
    if (character := (yield from reader.peek())) in _UNESCAPED:
        return (yield from _escaped_text(reader, character))
    word = yield from reader.word(_BARE_VALUE)
    return parse_json(_PYTHON_WORDS.get(word, word))


def _key(reader: Reader, pairs: Pairs) -> Steps[str]:
    """Read a key. The delimiter after it must be there, and is not consumed."""
    yield from reader.take_delimiter(pairs.separator)
    yield from reader.expect_delimiter(pairs.before_key)
    after_key = pairs.after_key if isinstance(pairs, LiteralPairs) else pairs.around_other[0]
    if isinstance(pairs, LiteralPairs) and (yield from reader.take('"')):
        key = yield from reader.before('"')
    else:
        key = yield from reader.word(_KEY)
    if not (key.strip() and (yield from reader.is_next(reader.expect(lexemes(after_key)[0])))):
        raise Malformed
    return key.strip()


def _tagged_value(
    reader: Reader, syntax: CallSyntax, pairs: TaggedPairs, schema: Schema | None
) -> Steps[Any]:
    is_string = yield from reader.take_delimiter(pairs.around_string[0])
    before, after = pairs.around_string if is_string else pairs.around_other
    if not is_string:
        yield from reader.expect_delimiter(before)
    text = yield from _raw_text(reader, syntax, after.strip())
    text = text.removeprefix(before[len(before.rstrip()) :])
    text = text.removesuffix(after[: -len(after.lstrip())])
    if all(pairs.cdata) and text.startswith(pairs.cdata[0]) and text.endswith(pairs.cdata[1]):
        text = text[len(pairs.cdata[0]) : -len(pairs.cdata[1])]
    elif pairs.escapes == "xml":
        text = html.unescape(text)
    if pairs.escapes == "json" or not is_string:
        return _parsed(text)
    return text if pairs.around_string != pairs.around_other else _typed(text, schema)


def _raw_text(reader: Reader, syntax: CallSyntax, closer: str) -> Steps[str]:
    """Nothing is escaped, so the closer ends the text only where the call goes on after it."""
    assert syntax.pairs is not None
    parts = [(yield from reader.before(closer))]
    while not (
        (yield from reader.is_next(_key(reader, syntax.pairs)))
        or (yield from reader.is_next(_end_of_call(reader, syntax)))
    ):
        parts.append((yield from reader.before(closer)))
    return closer.join(parts)


def _end_of_call(reader: Reader, syntax: CallSyntax) -> Steps[None]:
    tail = lexemes(syntax.tail.partition(NAME)[0])
    yield from reader.take_delimiter(syntax.pairs.separator if syntax.pairs else "")
    yield from reader.expect_delimiter("".join(tail[:1]))
    if len("".join(tail)) > 1:
        return
    # A lone bracket is common in text, as in print('a'), so what comes after it has to fit too.
    yield from reader.skip_space()
    if not (yield from reader.peek()) or (yield from reader.take_delimiter(syntax.closing)):
        return
    yield from reader.expect_delimiter((syntax.separator or "") + syntax.head.partition(NAME)[0])
    yield from reader.word(_KEY)
    yield from reader.expect_delimiter(syntax.head.partition(NAME)[2])


def _escaped_text(reader: Reader, quote: str) -> Steps[str]:
    parts = [(yield from reader.character())]
    while True:
        parts.append((yield from reader.word(_UNESCAPED[quote])))
        parts.append((yield from reader.character()))
        if parts[-1] == quote:
            break
        parts.append((yield from reader.character()))
    with contextlib.suppress(ValueError):
        return str(json.loads("".join(parts), strict=False))
    return str(_python_literal("".join(parts).replace("\n", "\\n")))


def _typed(text: str, schema: Schema | None) -> Any:
    """The markup has only text, so the tool's schema says which values are something else."""
    types = {"string"} if schema is None else types_of(schema)
    if "null" in types and text in ("null", "None"):
        return None
    return text if "string" in types else _parsed(text)


def _parsed(text: str) -> Any:
    for parse in parse_json, _python_literal:
        with contextlib.suppress(Malformed):
            return parse(text.strip())
    return text


def _python_literal(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # About unknown escapes, which are kept.
            return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise Malformed from None
