"""The output side of the reply parser."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ovswap.chat.replies.events import Arguments, CallStart, Event, Reasoning, Text
from ovswap.chat.replies.reader import Malformed, Reader, Steps

_MAX_HELD_CHARACTERS = 48
"""A call that has been sent cannot be taken back, so a short one waits until it is known good."""

_NAME = re.compile(r"[\w.:/-]{1,128}")


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity.
    except (ValueError, RecursionError):
        raise Malformed from None


class Writer:
    """Builds the events, trimming white space around tags and checking each call's JSON."""

    def __init__(self, reader: Reader, tools: Mapping[str, Any], *, streaming: bool) -> None:
        self.events: list[Event] = []
        self.tools = tools
        """Each tool's parameter schema, by name."""
        self.calls = 0
        self.calls_begun = 0
        """These have been sent on, at least in part, and cannot be taken back."""
        self._reader = reader
        self._streaming = streaming
        self._spaces: list[str] = []
        self._after_markup = False

    def text(self, text: str) -> None:
        self._content(Text, text)

    def reasoning(self, text: str) -> None:
        self._content(Reasoning, text)

    def markup(self) -> None:
        """White space on either side of a tag is layout, not content."""
        self._spaces, self._after_markup = [], True

    def end(self) -> None:
        if spaces := "".join(self._spaces):
            self.events.append(Text(spaces))

    def call(self, name: Any, arguments: Any) -> None:
        if isinstance(arguments, str):
            arguments = parse_json(arguments)
        if not isinstance(arguments, dict):
            raise Malformed
        try:
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            text.encode()
        except (ValueError, TypeError, RecursionError):
            raise Malformed from None
        self._start(name, text)
        self._finish()

    def json_call(self, name: Any) -> Steps[None]:
        """Read the arguments as JSON, sending them on as they come."""
        _check_name(name)
        pieces: list[str] = []
        length, sent = 0, False

        def collect(piece: str) -> None:
            nonlocal length, sent
            pieces.append(piece)
            length += len(piece)
            if sent:
                self.events.append(Arguments(piece))
            elif self._streaming and length > _MAX_HELD_CHARACTERS and pieces[0] == "{":
                sent = True
                self._start(name, "".join(pieces))

        yield from self._reader.json_value(collect)
        arguments = parse_json("".join(pieces))
        if not isinstance(arguments, dict):
            self.call(name, arguments)
            return
        if not sent:
            self._start(name, "".join(pieces))
        self._finish()

    def _start(self, name: Any, arguments: str) -> None:
        _check_name(name)
        self.markup()
        self.calls_begun += 1
        self.events += CallStart(name), Arguments(arguments)

    def _finish(self) -> None:
        self.calls += 1
        self._reader.commit()

    def _content(self, kind: type[Text] | type[Reasoning], text: str) -> None:
        if self._after_markup:
            text = text.lstrip()
        if kept := text.rstrip():
            self.events.append(kind("".join(self._spaces) + kept))
            self._spaces, self._after_markup = [], False
        self._spaces.append(text[len(kept) :])


def _check_name(name: Any) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise Malformed
