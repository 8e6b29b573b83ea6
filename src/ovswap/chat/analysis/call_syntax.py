"""Detect a model's tool-call syntax from the calls that its template renders."""

import contextlib
import html
import json
import re
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ovswap.chat.analysis.content import ContentSyntax
from ovswap.chat.analysis.probe import (
    IDS,
    KEYS,
    NAMES,
    ONE_CALL,
    SCHEMA,
    TWO_CALLS,
    TYPED_ARGUMENTS,
    VALUES,
    Probe,
    SampleCall,
    call_turn,
)
from ovswap.chat.replies.delimiters import ID, INDEX, NAME, common_prefix, common_suffix
from ovswap.chat.replies.events import Arguments, CallStart, Text
from ovswap.chat.replies.named_parsers import HARMONY
from ovswap.chat.replies.parser import ReplyFormat, ReplyParser
from ovswap.chat.replies.syntaxes import CallSyntax, LiteralPairs, TaggedPairs

Write = Callable[[Sequence[SampleCall]], str]

_NUMBER = 7654321
_UNSAFE_TEXT = f"{VALUES[0]}<&\\\"'\n{VALUES[1]}"
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{KEYS[0]}"\s*:\s*"(?:{"|".join(VALUES)})"\s*\}}')
_ONE_PAIR = re.compile(rf"{KEYS[0]}.*?(?:{'|'.join(VALUES)})", re.DOTALL)


def detect_call_syntax(probe: Probe, content: ContentSyntax) -> CallSyntax | None:
    """None unless the template's own calls parse back with the detected syntax."""
    if (form := probe.rules.past_calls) is None:
        return None

    def write(calls: Sequence[SampleCall]) -> str:
        reply = content.without_reasoning(probe.reply(call_turn(calls)))
        return reply.removesuffix(common_suffix(reply, content.ending)).strip()

    one_call = form.one_at_a_time
    sample = [(NAMES[0], TYPED_ARGUMENTS), *([] if one_call else TWO_CALLS[1:])]
    written = write(sample)
    # gpt-oss models write their headers in several ways, of which a template shows only one.
    if "<|message|>" in written and parses_back(written, HARMONY, sample):
        return HARMONY
    with contextlib.suppress(ValueError, IndexError):  # The samples were not where they should be.
        syntax = _derive(lambda calls: _with_placeholders(write(calls)), one_call=one_call)
        if parses_back(written, syntax, sample):
            return syntax
    return None


def parses_back(text: str, syntax: CallSyntax, calls: Sequence[SampleCall]) -> bool:
    parser = ReplyParser(ReplyFormat(calls=(syntax,), tools=dict.fromkeys(NAMES, SCHEMA)))
    events = parser.push(text, last=True)
    names = [event.name for event in events if isinstance(event, CallStart)]
    arguments = [json.loads(event.text) for event in events if isinstance(event, Arguments)]
    has_text = any(isinstance(event, Text) and event.text.strip() for event in events)
    return not has_text and list(zip(names, arguments, strict=True)) == list(calls)


def _with_placeholders(text: str) -> str:
    text = re.sub("|".join(NAMES), NAME, re.sub("|".join(IDS), ID, text))
    return re.sub(r"(?<![^\W_])[01](?!\w)", INDEX, text)


def _derive(write: Write, *, one_call: bool) -> CallSyntax:
    text = write(ONE_CALL if one_call else TWO_CALLS)
    pairs, between = None, _JSON_ARGUMENTS.split(text)
    if len(between) == 1:
        pairs, before_key, after_value = _derive_pairs(write)
        between = _ONE_PAIR.split(text)
        between[:-1] = [each.removesuffix(before_key) for each in between[:-1]]
        between[1:] = [each.removeprefix(after_value) for each in between[1:]]
    if one_call:
        head, tail = between
        return CallSyntax(head=head, tail=tail, separator=None, pairs=pairs)
    # What both calls have before their arguments is a call's head, and likewise for the tail.
    first, middle, last = between
    head = common_suffix(first, middle)
    middle = middle.removesuffix(head)
    tail = common_prefix(middle, last)
    return CallSyntax(
        opening=first.removesuffix(head),
        head=head,
        tail=tail,
        separator=middle.removeprefix(tail),
        closing=last.removeprefix(tail),
        pairs=pairs,
    )


def _derive_pairs(write: Write) -> tuple[TaggedPairs | LiteralPairs, str, str]:
    """How key-value arguments are written, and the text before a key and after a string."""

    def around(value: object) -> tuple[str, str, str]:
        """Render a call with two arguments: the text before, between and after them."""
        text = write([(NAMES[0], {KEYS[0]: value, KEYS[1]: "qzlast"})])
        before, rest = text.split(KEYS[0], 1)
        between, rest = rest.split(KEYS[1], 1)
        return before, between, rest.partition("qzlast")[2]

    start, between, end = around(VALUES[0])
    before_string, between = between.split(VALUES[0])
    before_key = common_suffix(start, between)
    after_string = common_prefix(between.removesuffix(before_key), end)
    separator = between.removesuffix(before_key).removeprefix(after_string)
    before_other, after_other = around(_NUMBER)[1].split(str(_NUMBER))
    after_other = after_other.removesuffix(separator + before_key)
    escaped = around(_UNSAFE_TEXT)[1].removesuffix(separator + before_key)
    if not after_other.strip():
        literal = LiteralPairs(
            before_key=before_key,
            after_key=before_other,
            separator=separator,
            quote=after_string.strip(),
            is_raw=_UNSAFE_TEXT in escaped,
        )
        return literal, before_key, after_string
    tagged = TaggedPairs(
        before_key=before_key,
        around_string=(before_string, after_string),
        around_other=(before_other, after_other),
        separator=separator,
    )
    inner = escaped.removeprefix(before_string).removesuffix(after_string)
    if _UNSAFE_TEXT in inner:
        opener, closer = inner.split(_UNSAFE_TEXT)
        tagged = replace(tagged, cdata=(opener, closer))
    elif html.unescape(inner) == _UNSAFE_TEXT:
        tagged = replace(tagged, escapes="xml")
    elif after_string.startswith('"'):
        tagged = replace(tagged, escapes="json", around_string=tagged.around_other)
    return tagged, before_key, after_string
