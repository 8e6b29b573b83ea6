"""Work out how a model writes its calls, from the calls that its template writes."""

import contextlib
import html
import json
import re
from collections.abc import Callable, Sequence

from msgspec.structs import replace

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
    calling,
)
from ovswap.chat.analysis.prose import Prose
from ovswap.chat.replies.events import Arguments, CallStart, Text
from ovswap.chat.replies.marks import ID, INDEX, NAME, common_end, common_start
from ovswap.chat.replies.named_parsers import HARMONY
from ovswap.chat.replies.parser import ReplyFormat, ReplyParser
from ovswap.chat.replies.syntaxes import CallSyntax, LiteralPairs, TaggedPairs

Write = Callable[[Sequence[SampleCall]], str]

_NUMBER = 7654321
_AWKWARD = f"{VALUES[0]}<&\\\"'\n{VALUES[1]}"
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{KEYS[0]}"\s*:\s*"(?:{"|".join(VALUES)})"\s*\}}')
_ONE_PAIR = re.compile(rf"{KEYS[0]}.*?(?:{'|'.join(VALUES)})", re.DOTALL)


def learn_call_syntax(probe: Probe, prose: Prose) -> CallSyntax | None:
    """None unless the template's own calls parse back with what was learned."""
    if (form := probe.rules.past_calls) is None:
        return None

    def write(calls: Sequence[SampleCall]) -> str:
        reply = prose.without_reasoning(probe.reply(calling(calls)))
        return reply.removesuffix(common_end(reply, prose.ending)).strip()

    sample = [(NAMES[0], TYPED_ARGUMENTS), *([] if form.one_at_a_time else TWO_CALLS[1:])]
    written = write(sample)
    # Its models write their headers in several ways, of which a template shows only one.
    if "<|message|>" in written and parses_back(written, HARMONY, sample):
        return HARMONY
    with contextlib.suppress(ValueError, IndexError):  # The samples were not where they should be.
        syntax = _derive(lambda calls: _with_stand_ins(write(calls)), one_call=form.one_at_a_time)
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


def _with_stand_ins(text: str) -> str:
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
    head = common_end(first, middle)
    middle = middle.removesuffix(head)
    tail = common_start(middle, last)
    return CallSyntax(
        opening=first.removesuffix(head),
        head=head,
        tail=tail,
        separator=middle.removeprefix(tail),
        closing=last.removeprefix(tail),
        pairs=pairs,
    )


def _derive_pairs(write: Write) -> tuple[TaggedPairs | LiteralPairs, str, str]:
    """The encoding, and all that it puts before a key and after a string."""

    def around(value: object) -> tuple[str, str, str]:
        """Of a call with this value and then a string: what is before, between and after."""
        text = write([(NAMES[0], {KEYS[0]: value, KEYS[1]: "qzlast"})])
        before, rest = text.split(KEYS[0], 1)
        between, rest = rest.split(KEYS[1], 1)
        return before, between, rest.partition("qzlast")[2]

    start, between, end = around(VALUES[0])
    before_text, between = between.split(VALUES[0])
    before_key = common_end(start, between)
    after_text = common_start(between.removesuffix(before_key), end)
    separator = between.removesuffix(before_key).removeprefix(after_text)
    before_other, after_other = around(_NUMBER)[1].split(str(_NUMBER))
    after_other = after_other.removesuffix(separator + before_key)
    awkward = around(_AWKWARD)[1].removesuffix(separator + before_key)
    if not after_other.strip():
        literal = LiteralPairs(
            before_key=before_key,
            after_key=before_other,
            separator=separator,
            quote=after_text.strip(),
            is_raw=_AWKWARD in awkward,
        )
        return literal, before_key, after_text
    tagged = TaggedPairs(
        before_key=before_key,
        around_text=(before_text, after_text),
        around_other=(before_other, after_other),
        separator=separator,
    )
    inner = awkward.removeprefix(before_text).removesuffix(after_text)
    if _AWKWARD in inner:
        opener, closer = inner.split(_AWKWARD)
        tagged = replace(tagged, guard=(opener, closer))
    elif html.unescape(inner) == _AWKWARD:
        tagged = replace(tagged, escapes="xml")
    elif after_text.startswith('"'):
        tagged = replace(tagged, escapes="json", around_text=tagged.around_other)
    return tagged, before_key, after_text
