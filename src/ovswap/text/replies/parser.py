"""Read a whole reply: reasoning first, then text with tool calls in it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ovswap.text.replies.events import Event
from ovswap.text.replies.reader import SPACE, Malformed, Reader, Steps
from ovswap.text.replies.syntaxes import HARMONY, ReasoningSyntax, ToolSyntax
from ovswap.text.replies.writer import Writer

_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w./-]+)")
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|start|>", "<|channel|>")


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    calls: ToolSyntax | None = None
    tools: Mapping[str, Any] = field(default_factory=dict)
    reasoning: ReasoningSyntax | None = None
    starts_in_reasoning: bool = False
    streaming: bool = False

    @property
    def tags(self) -> str:
        """Special tokens that occur in here have to reach the parser."""
        tags = (*self.calls.openers, *self.calls.other_tags) if self.calls else ()
        return " ".join((*tags, *(vars(self.reasoning).values() if self.reasoning else ())))


class ReplyParser:
    def __init__(self, form: ReplyFormat) -> None:
        self._form = form
        self._reader = Reader()
        self._out = Writer(self._reader, form.tools, streaming=form.streaming)
        self._steps = self._channels() if form.calls is HARMONY else self._reply()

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
        reader, out, calls, reasoning = (
            self._reader,
            self._out,
            self._form.calls,
            self._form.reasoning,
        )
        yield from reader.run(SPACE, out.text)
        if reasoning and (
            (yield from reader.take(reasoning.opener)) or self._form.starts_in_reasoning
        ):
            out.markup()
            yield from reader.until((reasoning.closer,), out.reasoning)
            out.markup()
        if calls and calls.leading_opener and (yield from reader.take(calls.leading_opener)):
            yield from self._call(calls, calls.leading_opener)
        openers = calls.openers if calls else ()
        # A stray tag is dropped: in a later prompt's history, it would pass for the template's own.
        strays = (
            *(calls.other_tags if calls else ()),
            *(vars(reasoning).values() if reasoning else ()),
        )
        while tag := (yield from reader.until(openers + strays, out.text)):
            if calls and tag in openers:
                yield from self._call(calls, tag)

    def _call(self, syntax: ToolSyntax, opener: str) -> Steps[None]:
        assert syntax.read is not None
        self._reader.recording = [opener]
        try:
            yield from syntax.read(self._reader, self._out, opener)
        except Malformed:
            self._out.text("".join(self._reader.recording))
        self._reader.recording = None

    def _channels(self) -> Steps[None]:
        """gpt-oss writes a series of messages, each with a header that says who it is for."""
        reader, out = self._reader, self._out
        while (yield from reader.peek()):
            pieces: list[str] = []
            if (yield from reader.until(("<|message|>",), pieces.append)) is None:
                if "<|" not in (text := "".join(pieces)) and not out.calls and text != "assistant":
                    out.text(text)  # The model used no channels at all.
                return
            header = "".join(pieces)
            out.markup()
            if recipient := _RECIPIENT.search(header):
                reader.recording = []
                try:
                    yield from out.json_call(recipient[1])
                except Malformed:
                    out.text(f"{recipient[1]} " + "".join(reader.recording))
                reader.recording = None
            sink = out.reasoning if "analysis" in header and not recipient else out.text
            if (yield from reader.until(_MESSAGE_ENDS, sink)) == "<|start|>":
                yield from reader.take("assistant")
            out.markup()
