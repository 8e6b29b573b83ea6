"""A reply as a series of parts, which is how the Responses and Messages dialects see it."""

import contextlib
import json
import secrets
import string
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Literal

from ovswap.chat.history import CALL_ID_LENGTH
from ovswap.chat.replies.events import Arguments, CallStart, Event, Reasoning, Text
from ovswap.inference.output.generation import Generation

Kind = Literal["text", "reasoning", "call"]
_KINDS: dict[type, Kind] = {
    Text: "text",
    Reasoning: "reasoning",
    CallStart: "call",
    Arguments: "call",
}


def new_call_id() -> str:
    alphabet = string.ascii_letters + string.digits
    return "".join(secrets.choice(alphabet) for _ in range(CALL_ID_LENGTH))


@dataclass
class ReplyPart:
    index: int
    kind: Kind
    name: str = ""
    id: str = field(default_factory=new_call_id)
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Change = tuple[Literal["open", "more", "close"], ReplyPart]


class ReplyParts:
    """Groups a generation's events into parts: text, reasoning, or one tool call."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.all: list[ReplyPart] = []
        self.finish = ""

    async def changes(self) -> AsyncGenerator[list[Change], None]:
        """For a stream. After `more`, the part's last piece is the new one."""
        async with contextlib.aclosing(self.generation.pieces()) as pieces:
            async for piece in pieces:
                for event in piece.events:
                    yield self._add(event)
                self.finish = piece.finish or ""
        yield self._closing()

    async def complete(self) -> None:
        """For an unstreamed reply."""
        (whole,) = await self.generation.whole()
        for event in whole.events:
            self._add(event)
        self.finish = whole.finish or ""

    def is_cut(self, part: ReplyPart) -> bool:
        """Whether a closed part stops short. The text of a broken call can follow that call."""
        if part.kind != "call":
            return self.finish == "length" and part is self.all[-1]
        with contextlib.suppress(ValueError):
            json.loads(part.text)
            return False
        return True

    def _add(self, event: Event) -> list[Change]:
        kind = _KINDS[type(event)]
        changes: list[Change] = []
        if isinstance(event, CallStart) or not self.all or self.all[-1].kind != kind:
            changes += self._closing()
            self.all.append(ReplyPart(len(self.all), kind, getattr(event, "name", "")))
            changes.append(("open", self.all[-1]))
        if not isinstance(event, CallStart):
            self.all[-1].pieces.append(event.text)
            changes.append(("more", self.all[-1]))
        return changes

    def _closing(self) -> list[Change]:
        return [("close", part) for part in self.all[-1:]]
