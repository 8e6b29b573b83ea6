"""Hold a reply to its schemas: its answer to `response_format`, and its calls to strict tools."""

import json
from dataclasses import dataclass, field

from ovswap.chat.json_schemas import for_checking, needs_more_than_a_grammar
from ovswap.chat.replies.events import Arguments, CallStart, Event, Text
from ovswap.errors import BadRequest
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.sampling import SamplingFields


@dataclass
class Written:
    """An answer, or the arguments of one call."""

    tool: str | None = None
    pieces: list[str] = field(default_factory=list)


class Transcript:
    """Gathers one choice's answer and calls, and gives each out once, when it is complete."""

    def __init__(self) -> None:
        self._answer = Written()
        self._calls: list[Written] = []
        self._given = 0

    def add(self, event: Event) -> None:
        if isinstance(event, CallStart):
            self._calls.append(Written(event.name))
        elif isinstance(event, Arguments | Text):
            (self._answer if isinstance(event, Text) else self._calls[-1]).pieces.append(event.text)

    def completed(self, whole_calls: int, *, has_ended: bool) -> list[Written]:
        """`has_ended` is false for a reply that was cut at its limit, which need not fit."""
        calls = self._calls[self._given : None if has_ended else whole_calls]
        self._given += len(calls)
        return [self._answer] if has_ended and not self._calls else calls


class ReplySchemas:
    """One request's schemas. Its methods raise BadRequest."""

    def __init__(self, call: RequestContext, fields: SamplingFields) -> None:
        self._call = call
        answer = fields.answer_schema
        schemas = [*fields.strict_tools.items(), *([] if answer is None else [(None, answer)])]
        self._schemas = {tool: json.dumps(for_checking(each)) for tool, each in schemas}
        """By the tool's name. The answer's is under None."""
        self.may_well_be_broken = answer is not None and needs_more_than_a_grammar(answer)
        """Whether constrained decoding is known not to keep the answer to its schema."""

    async def check_themselves(self) -> None:
        for tool in self._schemas:
            await self._check(tool, None)

    async def check(self, written: list[Written]) -> None:
        for each in written:
            if each.tool in self._schemas:
                await self._check(each.tool, "".join(each.pieces))

    async def _check(self, tool: str | None, text: str | None) -> None:
        call = self._call
        try:
            await call.runtime.checkers.check_json(
                self._schemas[tool], text, call.state.scope.owner
            )
        except BadRequest as error:
            if tool is None:
                raise BadRequest(str(error), "response_format") from None
            raise BadRequest(f"the strict tool {tool}: {error}", "tools") from None
