"""POST /v1/responses"""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import Response

from ovswap.api.http.replies import EventStream, event, json_reply
from ovswap.api.openai.responses_input import ResponsesRequest
from ovswap.api.tool_arguments import parse_arguments
from ovswap.errors import ContextExceeded, OvswapError
from ovswap.inference.chat import start_chat
from ovswap.inference.output.reply_parts import Block, Blocks, Change
from ovswap.inference.request_context import RequestContext
from ovswap.runtime.request_state import Opening

_STREAMED_AS = {
    "text": "output_text",
    "reasoning": "reasoning_text",
    "call": "function_call_arguments",
}
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}


async def responses(call: RequestContext, body: ResponsesRequest) -> Response:
    chat = body.conversation(call.defaults)
    generation = await start_chat(call, chat, drops_oldest=body.truncation == "auto")
    reply = _Reply(body, Blocks(generation), call.state.opening)
    if body.stream:
        return EventStream(reply.events(), reply.keep_alive, reply.failure)
    await reply.blocks.complete()
    return json_reply(reply.finished())


class _Reply:
    def __init__(self, body: ResponsesRequest, blocks: Blocks, opening: Opening) -> None:
        self.blocks = blocks
        self._offers = body.offers
        self._numbers = opening.event_numbers
        self._created = opening.was_sent
        echoed = {"model", "instructions", "max_output_tokens", "temperature", "top_p", "metadata"}
        self._head = {
            "id": f"resp_{opening.identifier}",
            "object": "response",
            "created_at": opening.created,
            **body.model_dump(
                include=echoed | {"tools", "tool_choice", "parallel_tool_calls", "text"}
            ),
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "status": "in_progress",
            "output": [],
        }

    def finished(self) -> dict[str, Any]:
        generation, cut = self.blocks.generation, self.blocks.finish == "length"
        return {
            **self._head,
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block, done=True) for block in self.blocks.all],
            "usage": {
                "input_tokens": generation.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": generation.cached_tokens,
                    "cache_write_tokens": 0,  # A count for billing.
                },
                "output_tokens": generation.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
                "total_tokens": generation.prompt_tokens + generation.completion_tokens,
            },
        }

    async def events(self) -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(self.blocks.changes()) as all_changes:
            async for changes in all_changes:
                opening = b"" if self._created else self.keep_alive()
                yield opening + b"".join(map(self._change, changes))
        response = self.finished()
        yield self._event(response["status"], response=response)

    def keep_alive(self) -> bytes:
        """A real event, because some clients' idle timers ignore comments."""
        names = ("in_progress",) if self._created else ("created", "in_progress")
        self._created = True
        return b"".join(self._event(name, response=self._head) for name in names)

    def failure(self, error: OvswapError) -> bytes:
        described = {"code": _failure_code(error), "message": str(error)}
        return self._event(
            "failed", response={**self._head, "status": "failed", "error": described}
        )

    def _change(self, change: Change) -> bytes:
        phase, block = change
        name, is_call = _STREAMED_AS[block.kind], block.kind == "call"
        place: dict[str, Any] = {"output_index": block.index}
        inside = {**place, "item_id": _item_id(block), **({} if is_call else {"content_index": 0})}
        extra: dict[str, Any] = {"logprobs": []} if block.kind == "text" else {}
        if self._is_custom(block) and phase != "open":  # Its text is known only at its end.
            if phase == "more":
                return b""
            return self._event("output_item.done", **place, item=self._item(block, done=True))
        if phase == "more":
            return self._event(f"{name}.delta", **inside, **extra, delta=block.pieces[-1])
        if phase == "open":
            added = self._event("output_item.added", **place, item=self._item(block, done=False))
            return (
                added
                if is_call
                else added + self._event("content_part.added", **inside, part=_part(block, ""))
            )
        if is_call:
            done = self._event(
                f"{name}.done",
                **inside,
                name=self._item(block, done=True)["name"],
                arguments=block.text,
            )
        else:
            done = self._event(f"{name}.done", **inside, **extra, text=block.text)
            done += self._event("content_part.done", **inside, part=_part(block, block.text))
        return done + self._event("output_item.done", **place, item=self._item(block, done=True))

    def _item(self, block: Block, *, done: bool) -> dict[str, Any]:
        ending = "incomplete" if done and self.blocks.is_cut(block) else "completed"
        item = {"id": _item_id(block), "status": ending if done else "in_progress"}
        text = block.text if done else ""
        if block.kind == "call":
            offer = self._offers.get(block.name)
            item |= {"call_id": block.id, "name": offer.tool.name if offer else block.name}
            item |= {"namespace": offer.namespace} if offer and offer.namespace else {}
            if self._is_custom(block):
                return {**item, "type": "custom_tool_call", "input": _free_text(text)}
            return {**item, "type": "function_call", "arguments": text}
        content = [_part(block, text)] if done else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _is_custom(self, block: Block) -> bool:
        return block.name in self._offers and self._offers[block.name].tool.type == "custom"

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": next(self._numbers), **fields}, name)


def _failure_code(error: OvswapError) -> str:
    """OpenAI's SDK has a closed list of these. Codex also knows the one that makes it compact."""
    if isinstance(error, ContextExceeded):
        return error.code
    return {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block, text: str) -> dict[str, Any]:
    annotations: dict[str, Any] = {"annotations": []} if block.kind == "text" else {}
    return {"type": _STREAMED_AS[block.kind], "text": text, **annotations}


def _free_text(arguments: str) -> str:
    with contextlib.suppress(ValueError, KeyError):
        return str(parse_arguments(arguments)["input"])
    return arguments
