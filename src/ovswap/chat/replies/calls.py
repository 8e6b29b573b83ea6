"""Read tool calls in any `CallSyntax`."""

import contextlib
import functools
import json
import re
from typing import Any, NamedTuple

from ovswap.chat.replies.arguments import read_literal, read_pairs
from ovswap.chat.replies.delimiters import ID, INDEX, NAME, TAG, lexemes
from ovswap.chat.replies.reader import Malformed, Reader, Steps
from ovswap.chat.replies.syntaxes import CallSyntax
from ovswap.chat.replies.writer import Writer

_NAME = re.compile(r"[\w./-]*")
_TRIGGER = re.compile(rf"{TAG.pattern}|[<\w][^\s{{\"{NAME}-{INDEX}]{{3,}}")
_COMMON_KEYS = {"name": "name", "arguments": "arguments", "parameters": "arguments"}


class CallPrefix(NamedTuple):
    """One way in which a turn's calls can begin."""

    syntax: CallSyntax
    first_head: str
    trigger: str | None
    """Starts a call anywhere in a reply. Without one, a call must be the start of the reply
    and name a tool that was offered, or any JSON answer could pass for a call."""


class _ObjectCall(NamedTuple):
    """A call such as {"name": ..., "arguments": ...}, whose keys models write in any order."""

    before: str
    roles: dict[str, str]
    """For each key: name, arguments or other."""
    after: str


@functools.lru_cache(maxsize=256)
def call_prefixes(syntax: CallSyntax) -> tuple[CallPrefix, ...]:
    """The whole opening, and what is left of it when a model drops its first tag."""
    whole = (syntax.opening + syntax.head).lstrip()
    trigger = _trigger(whole)
    found = [CallPrefix(syntax, whole, trigger)]
    rest = whole.removeprefix((trigger or "").removesuffix("[")).lstrip()
    if trigger and rest.startswith(("[", "{", "<")):
        found.append(CallPrefix(syntax, rest, _trigger(rest)))
    return tuple(found)


def _trigger(head: str) -> str | None:
    match = _TRIGGER.match(head)
    return match[0] if match else None


@functools.lru_cache(maxsize=256)
def _as_object(head: str, tail: str) -> _ObjectCall | None:
    text = (head + "{}" + tail).replace(INDEX, "0")
    for brace in re.finditer("{", head):
        with contextlib.suppress(ValueError):
            fields, end = json.JSONDecoder().raw_decode(text, brace.start())
            roles = {
                key: "name" if value == NAME else "arguments" if value == {} else "other"
                for key, value in fields.items()
            }
            if {"name", "arguments"} <= set(roles.values()):
                roles = {"type": "other", "id": "other", **_COMMON_KEYS, **roles}
                return _ObjectCall(head[: brace.start()] + "{", roles, text[end:])
    return None


class CallReader:
    """Reads one run of calls, from its prefix on. Raises Malformed at the first mistake."""

    def __init__(self, reader: Reader, out: Writer, prefix: CallPrefix) -> None:
        self._reader, self._out, self._prefix = reader, out, prefix
        self._syntax = prefix.syntax
        self._name = ""

    def read(self) -> Steps[None]:
        reader, syntax, head = self._reader, self._syntax, self._prefix.first_head
        yield from self._head(head)
        while True:
            yield from self._rest_of_call(head)
            head = syntax.head
            if not (yield from reader.attempt(self._next_head())):
                break
        yield from self._optional_ending(syntax.closing)

    def _next_head(self) -> Steps[None]:
        for separator in self._syntax.separator or "", ",", ";":
            if lexemes(separator) and (yield from self._reader.take_delimiter(separator)):
                break
        yield from self._head(self._syntax.head)

    def _head(self, head: str) -> Steps[None]:
        shape = _as_object(head, self._syntax.tail)
        for lexeme in lexemes(shape.before if shape else head):
            yield from self._lexeme(lexeme)

    def _rest_of_call(self, head: str) -> Steps[None]:
        syntax, out, tail = self._syntax, self._out, self._syntax.tail
        if shape := _as_object(head, tail):
            yield from self._object(shape.roles)
            tail = shape.after
        elif syntax.pairs:
            schema = out.tools.get(self._name, {})
            arguments = yield from read_pairs(self._reader, syntax, schema)
            # Pairs have no end of their own, so without this the call may have been cut short.
            for lexeme in lexemes(tail)[:1]:
                yield from self._lexeme(lexeme)
            out.call(self._name, arguments)
            tail = " ".join(lexemes(tail)[1:])
        else:
            yield from out.json_call(self._name)
        yield from self._optional_ending(tail)

    def _object(self, roles: dict[str, str]) -> Steps[None]:
        reader, out = self._reader, self._out
        lacks_trigger = self._prefix.trigger is None
        fields: dict[str, Any] = {}
        was_sent = False
        while True:
            role = roles.get(str((yield from read_literal(reader))))
            if role is None and lacks_trigger and not was_sent:
                raise Malformed
            yield from reader.expect(":")
            if role == "arguments" and "name" in fields and not was_sent:
                yield from out.json_call(fields["name"])
                was_sent = True
            else:
                fields[role or "other"] = yield from read_literal(reader)
            if role == "name":
                self._accept_name(str(fields["name"]))
            if not (yield from reader.take(",")):
                break
        is_closed = yield from reader.take("}")
        if not was_sent:
            if not is_closed or (lacks_trigger and "arguments" not in fields):
                raise Malformed
            out.call(fields.get("name"), fields.get("arguments") or {})

    def _optional_ending(self, delimiter: str) -> Steps[None]:
        """Read as much of a closing delimiter as is there, since models often stop before it."""
        for lexeme in lexemes(delimiter):
            if not (yield from self._reader.attempt(self._lexeme(lexeme))):
                return

    def _lexeme(self, lexeme: str) -> Steps[None]:
        if lexeme not in (NAME, ID, INDEX):
            yield from self._reader.expect(lexeme)
            return
        yield from self._reader.skip_space()
        word = yield from self._reader.word(_NAME)
        if lexeme == NAME:
            self._accept_name(word)

    def _accept_name(self, name: str) -> None:
        if not name or (self._prefix.trigger is None and name not in self._out.tools):
            raise Malformed
        self._name = name
