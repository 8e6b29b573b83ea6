"""Read a whole reply: reasoning first, then text with tool calls in it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ovswap.chat.replies.calls import CallPrefix, CallReader, call_prefixes
from ovswap.chat.replies.delimiters import TAG
from ovswap.chat.replies.events import Event
from ovswap.chat.replies.reader import SPACE, Malformed, Reader, Steps
from ovswap.chat.replies.syntaxes import CallSyntax, ReasoningSyntax
from ovswap.chat.replies.writer import Writer

FINAL_CHANNEL = "<|channel|>final<|message|>"

_ANALYSIS = ReasoningSyntax("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w./-]+)")
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|start|>", "<|channel|>")


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    calls: tuple[CallSyntax, ...] = ()
    tools: Mapping[str, Any] = field(default_factory=dict)
    """Each offered tool's parameter schema, by name."""
    reasoning: ReasoningSyntax | None = None
    starts_in_reasoning: bool = False
    may_reason: bool = True
    """Whether it can still open reasoning by itself."""
    continues: bool = False
    """Whether it goes on from text that the client gave as the assistant's."""
    has_one_call: bool = False
    around_content: tuple[str, str] = ("", "")
    """Delimiters that the model puts around its content."""
    control_tokens: tuple[str, ...] = ()
    """Tags to drop from the content, since in a later prompt they would act as control tokens."""
    streaming: bool = False

    @property
    def in_channels(self) -> bool:
        return any(syntax.in_channels for syntax in self.calls)

    @property
    def reasoning_syntax(self) -> ReasoningSyntax | None:
        return _ANALYSIS if self.in_channels else self.reasoning

    @property
    def delimiters(self) -> str:
        """Every delimiter, in one string. Special tokens that occur in it must reach the parser."""
        calls = [syntax.write([("", {"": ""})]) for syntax in self.calls]
        ends = _MESSAGE_ENDS if self.in_channels else ()
        return " ".join(filter(None, (*calls, *ends, *self.content_delimiters)))

    @property
    def content_delimiters(self) -> tuple[str, ...]:
        reasoning = (self.reasoning.opener, self.reasoning.closer) if self.reasoning else ()
        return (*reasoning, *filter(TAG.fullmatch, self.around_content))


class ReplyParser:
    """Turns a reply's text into events, which are the same wherever the text was split."""

    def __init__(self, form: ReplyFormat) -> None:
        self.is_reasoning = form.starts_in_reasoning
        self._form = form
        self._reader = Reader()
        self._out = Writer(self._reader, form.tools, streaming=form.streaming)
        self._steps = self._channels() if form.in_channels else self._reply()
        if form.in_channels and form.continues:
            self._reader.feed(_ANALYSIS.opener if form.starts_in_reasoning else FINAL_CHANNEL)

    @property
    def calls(self) -> int:
        """How many well-formed calls there have been."""
        return self._out.calls

    def push(self, text: str, *, last: bool = False) -> list[Event]:
        self._reader.feed(text)
        self._reader.ended = last
        next(self._steps, None)
        if last:
            self._out.end()
        events, self._out.events = self._out.events, []
        return events

    def _reply(self) -> Steps[None]:
        reader, out, form = self._reader, self._out, self._form
        yield from reader.run(SPACE, out.text)
        if form.reasoning and (
            (yield from reader.take(form.reasoning.opener)) or form.starts_in_reasoning
        ):
            self.is_reasoning = True
            out.markup()
            yield from reader.until((form.reasoning.closer,), out.reasoning)
            self.is_reasoning = False
            out.markup()
        prefixes = [prefix for syntax in form.calls for prefix in call_prefixes(syntax)]
        yield from self._calls(each for each in prefixes if each.trigger is None)
        if form.around_content[0] and (yield from reader.take(form.around_content[0])):
            out.markup()
        triggers = {each.trigger for each in prefixes if each.trigger}
        markers = _shortest({*triggers, *form.content_delimiters, *form.control_tokens})
        while marker := (yield from reader.until(markers, out.text)):
            if triggered := [each for each in prefixes if (each.trigger or "").startswith(marker)]:
                reader.unread(marker)
                failed = yield from self._calls(triggered)
                out.text(reader.skip(failed))

    def _calls(self, prefixes: Iterable[CallPrefix]) -> Steps[int]:
        """Try each prefix. If none fits, consume nothing, and return the longest partial match."""
        reader, out, furthest = self._reader, self._out, 1
        for prefix in prefixes:
            reader.commit()
            begun = out.calls_begun
            try:
                yield from CallReader(reader, out, prefix).read()
            except Malformed:
                if out.calls_begun == begun:
                    furthest = max(furthest, len(reader.rewind(0)))
                    continue
                out.text("".join(reader.consumed))
            return 0
        return furthest

    def _channels(self) -> Steps[None]:
        """gpt-oss writes a series of messages, each with a header that says who it is for."""
        reader, out = self._reader, self._out
        while (yield from reader.peek()):
            parts: list[str] = []
            if (yield from reader.until(("<|message|>",), parts.append)) is None:
                if "<|" not in (text := "".join(parts)) and not out.calls and text != "assistant":
                    out.text(text)  # The model used no channels at all.
                return
            header = "".join(parts)
            out.markup()
            if recipient := _RECIPIENT.search(header):
                reader.commit()
                try:
                    yield from out.json_call(recipient[1])
                except Malformed:
                    out.text(f"{recipient[1]} " + "".join(reader.consumed))
            self.is_reasoning = "analysis" in header and not recipient
            sink = out.reasoning if self.is_reasoning else out.text
            end = yield from reader.until(_MESSAGE_ENDS, sink)
            self.is_reasoning = False
            if end == "<|start|>":
                yield from reader.take("assistant")
            out.markup()


def _shortest(markers: set[str]) -> tuple[str, ...]:
    """Drop each marker that starts with another, or the match would depend on how text is split."""
    return tuple(sorted(m for m in markers if not m.startswith(tuple(markers - {m}))))
