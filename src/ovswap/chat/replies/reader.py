"""A cursor over text that is still arriving.

Its methods are generators that yield while they need more. So a parser is written as if it had
the whole text, reads each character once, and cannot tell where the text was split.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import Literal, TypeVar

from ovswap.chat.markers import partial_match_start
from ovswap.chat.replies.delimiters import lexemes

T = TypeVar("T")
Steps = Generator[None, None, T]
Sink = Callable[[str], object]

_STRING_BODY = re.compile(r'[^"\\]*')
_JSON_FILLER = re.compile(r"[\s,:0-9eE+.\-truefalsn]*")
SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text does not fit the syntax that is being tried."""


class Reader:
    """Matches and consumes text, and can rewind to the last `commit` to try another syntax."""

    def __init__(self) -> None:
        self.ended = False
        self.consumed: list[str] = []
        """What has been read since `commit`."""
        self._text = ""
        self._at = 0

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def commit(self) -> None:
        self.consumed = []

    def rewind(self, place: int) -> str:
        """Unread all but the first `place` items of `consumed`, and return their text."""
        text = "".join(self.consumed[place:])
        del self.consumed[place:]
        self.unread(text)
        return text

    def unread(self, text: str) -> None:
        if len(text) > self._at:
            self._text, self._at = text + self._text[self._at :], len(text)
        self._at -= len(text)

    def skip(self, length: int) -> str:
        return self._consume(self._at + length)

    def optional(self, steps: Steps[T]) -> Steps[T | Literal[False]]:
        """The steps' result, or False with nothing consumed if they find the text malformed."""
        place = len(self.consumed)
        try:
            return (yield from steps)
        except Malformed:
            self.rewind(place)
            return False

    def attempt(self, steps: Steps[str | None]) -> Steps[bool]:
        """Whether the steps succeed. If not, nothing is consumed."""
        return (yield from self.optional(steps)) is not False

    def is_next(self, steps: Steps[str | None]) -> Steps[bool]:
        """Whether the steps would succeed. Nothing is consumed."""
        place = len(self.consumed)
        found = yield from self.attempt(steps)
        self.rewind(place)
        return found

    def peek(self) -> Steps[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def character(self) -> Steps[str]:
        if not (yield from self.peek()):
            raise Malformed
        return self.skip(1)

    def skip_space(self) -> Steps[None]:
        yield from self.run(SPACE)

    def run(self, characters: re.Pattern[str], sink: Sink = lambda _: None) -> Steps[None]:
        """Consume a run of one class of characters."""
        while (yield from self.peek()):
            match = characters.match(self._text, self._at)
            assert match is not None
            sink(self._consume(match.end()))
            if self._at < len(self._text):
                return

    def word(self, characters: re.Pattern[str]) -> Steps[str]:
        parts: list[str] = []
        yield from self.run(characters, parts.append)
        return "".join(parts)

    def take(self, literal: str) -> Steps[bool]:
        """Consume white space, and then the literal if it is next."""
        yield from self.skip_space()
        while not self.ended and self._could_become(literal):
            yield
        if found := self._text.startswith(literal, self._at):
            self._consume(self._at + len(literal))
        return found

    def expect(self, literal: str) -> Steps[None]:
        if not (yield from self.take(literal)):
            raise Malformed

    def take_delimiter(self, delimiter: str) -> Steps[bool]:
        return (yield from self.attempt(self.expect_delimiter(delimiter)))

    def expect_delimiter(self, delimiter: str) -> Steps[None]:
        for lexeme in lexemes(delimiter):
            yield from self.expect(lexeme)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Steps[str | None]:
        """Pass text on until a marker, which is consumed and returned. None at the end."""
        while True:
            if markers and (match := _any_of(markers).search(self._text, self._at)):
                sink(self._consume(match.start()))
                return self._consume(match.end())
            rest = self._text[self._at :]
            safe = len(rest) if self.ended else partial_match_start(rest, markers)
            sink(self.skip(safe))
            if self.ended:
                return None
            yield

    def before(self, marker: str) -> Steps[str]:
        parts: list[str] = []
        if (yield from self.until((marker,), parts.append)) is None:
            raise Malformed
        return "".join(parts)

    def json_value(self, sink: Sink) -> Steps[None]:
        """Consume an object, array or string. Only its brackets and alphabet are checked."""
        yield from self.skip_space()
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
            sink((yield from self.character()))  # The opening quote, or an escaped character.
            yield from self.run(_STRING_BODY, sink)
            sink(quote_or_backslash := (yield from self.character()))
            if quote_or_backslash == '"':
                return

    def _could_become(self, literal: str) -> bool:
        left = len(self._text) - self._at
        return left < len(literal) and literal.startswith(self._text[self._at :])

    def _consume(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        self.consumed.append(text)
        return text


@functools.lru_cache(maxsize=256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
