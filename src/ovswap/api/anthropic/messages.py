"""POST /v1/messages and /v1/messages/count_tokens"""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import Response

from ovswap.api.anthropic.input import MessagesRequest
from ovswap.api.http.failures import ERROR_TYPES
from ovswap.api.http.replies import EventStream, event, json_reply
from ovswap.api.http.routing import Handler
from ovswap.api.tool_arguments import parse_arguments
from ovswap.errors import OvswapError
from ovswap.inference.chat import count_prompt_tokens, start_chat
from ovswap.inference.output.reply_parts import Block, Blocks, Change
from ovswap.inference.request_context import RequestContext
from ovswap.runtime.request_state import Opening

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


async def count_tokens(call: RequestContext, body: MessagesRequest) -> Response:
    count = await count_prompt_tokens(call, body.conversation(call.defaults))
    return json_reply({"input_tokens": count})


async def messages(call: RequestContext, body: MessagesRequest) -> Response:
    generation = await start_chat(call, body.conversation(call.defaults))
    reply = _Reply(body.model, Blocks(generation), call.state.opening)
    if body.stream:
        return EventStream(
            reply.events(), reply.keep_alive, lambda e: event(error_body(e), "error")
        )
    await reply.blocks.complete()
    content = [_block(block, block.text) for block in reply.blocks.all]
    return json_reply({**reply.head, **reply.ending(), "content": content, "usage": reply.usage()})


HANDLERS = {
    "/messages": Handler(messages, ["text"]),
    "/messages/count_tokens": Handler(count_tokens, ["text"]),
}


def error_body(error: OvswapError) -> dict[str, Any]:
    kind = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = {**ERROR_TYPES, 404: "not_found_error"}.get(error.status, kind)
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class _Reply:
    """Writes a generation's blocks as one message, whole or as events."""

    def __init__(self, model: str, blocks: Blocks, opening: Opening) -> None:
        self.blocks = blocks
        identifier = f"msg_{opening.identifier}"
        self.head = {"id": identifier, "type": "message", "role": "assistant", "model": model}
        self._started = opening.was_sent

    def usage(self) -> dict[str, int]:
        generation = self.blocks.generation
        return {
            "input_tokens": generation.prompt_tokens - generation.cached_tokens,
            "cache_read_input_tokens": generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": generation.completion_tokens,
        }

    def ending(self) -> dict[str, str | None]:
        matched = self.blocks.generation.stop_string
        reason = "stop_sequence" if matched else _STOP_REASONS.get(self.blocks.finish)
        return {"stop_reason": reason, "stop_sequence": matched}

    async def events(self) -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(self.blocks.changes()) as all_changes:
            async for changes in all_changes:
                yield self._start() + b"".join(map(_change, changes))
        yield _event("message_delta", delta=self.ending(), usage=self.usage()) + _event(
            "message_stop"
        )

    def keep_alive(self) -> bytes:
        return self._start() + _event("ping")

    def _start(self) -> bytes:
        if self._started:
            return b""
        self._started = True
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        return _event("message_start", message={**self.head, **empty, "usage": self.usage()})


def _change(change: Change) -> bytes:
    phase, block = change
    if phase == "open":
        return _event("content_block_start", index=block.index, content_block=_block(block, ""))
    if phase == "close":
        return _event("content_block_stop", index=block.index)
    kind, key = _DELTAS[block.kind]
    return _event(
        "content_block_delta", index=block.index, delta={"type": kind, key: block.pieces[-1]}
    )


def _block(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": block.id,
            "name": block.name,
            "input": parse_arguments(text or "{}"),
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _event(name: str, **fields: Any) -> bytes:
    return event({"type": name, **fields}, name)
