"""A cursor over text that is still arriving.

Its methods are generators that yield while they need more. So a parser is written as if it had
the whole text, reads each character once, and cannot tell where the text was split.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from ovswap.text.markers import undecided_from

T = TypeVar("T")
Steps = Generator[None, None, T]
Sink = Callable[[str], object]

_STRING_BODY = re.compile(r'[^"\\]*')
_JSON_FILLER = re.compile(r"[\s,:0-9eE+.\-truefalsn]*")
SPACE = re.compile(r"\s*")


class Malformed(Exception):
    pass


def discard(text: str) -> None:
    pass


class Reader:
    def __init__(self) -> None:
        self.ended = False
        self.recording: list[str] | None = None
        """When set, collects everything that is consumed."""
        self._text = ""
        self._at = 0

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def peek(self) -> Steps[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def run(self, characters: re.Pattern[str], sink: Sink = discard) -> Steps[None]:
        """Consume a run of one class of characters."""
        while (yield from self.peek()):
            match = characters.match(self._text, self._at)
            assert match is not None
            sink(self._consume(match.end()))
            if self._at < len(self._text):
                return

    def word(self, characters: re.Pattern[str]) -> Steps[str]:
        pieces: list[str] = []
        yield from self.run(characters, pieces.append)
        return "".join(pieces)

    def take(self, literal: str) -> Steps[bool]:
        """Consume white space, and then the literal if it is next."""
        yield from self.run(SPACE)
        while not self.ended and self._could_become(literal):
            yield
        if found := self._text.startswith(literal, self._at):
            self._consume(self._at + len(literal))
        return found

    def expect(self, literal: str) -> Steps[None]:
        if not (yield from self.take(literal)):
            raise Malformed

    def until(self, markers: tuple[str, ...], sink: Sink) -> Steps[str | None]:
        """Pass text on until a marker, which is consumed and returned. None at the end."""
        while True:
            if markers and (match := _any_of(markers).search(self._text, self._at)):
                sink(self._consume(match.start()))
                return self._consume(match.end())
            rest = self._text[self._at :]
            sink(
                self._consume(
                    self._at + (len(rest) if self.ended else undecided_from(rest, markers))
                )
            )
            if self.ended:
                return None
            yield

    def before(self, marker: str) -> Steps[str]:
        pieces: list[str] = []
        if (yield from self.until((marker,), pieces.append)) is None:
            raise Malformed
        return "".join(pieces)

    def json_value(self, sink: Sink) -> Steps[None]:
        """Consume an object, array or string. Only its brackets and alphabet are checked."""
        yield from self.run(SPACE)
        depth = 0
        while True:
            character = yield from self.peek()
            if character == '"':
                yield from self._json_string(sink)
            elif character and character in ("{[]}" if depth else "{["):
                depth += 1 if character in "{[" else -1
                sink(self._consume(self._at + 1))
            else:
                raise Malformed
            if not depth:
                return
            yield from self.run(_JSON_FILLER, sink)

    def _json_string(self, sink: Sink) -> Steps[None]:
        while True:
            sink(self._consume(self._at + 1))  # The opening quote, or an escaped character.
            yield from self.run(_STRING_BODY, sink)
            if not (character := (yield from self.peek())):
                raise Malformed
            sink(self._consume(self._at + 1))
            if character == '"':
                return
            if not (yield from self.peek()):
                raise Malformed

    def _could_become(self, literal: str) -> bool:
        left = len(self._text) - self._at
        return left < len(literal) and literal.startswith(self._text[self._at :])

    def _consume(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self.recording is not None:
            self.recording.append(text)
        return text


@functools.cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
