"""POST /v1/chat/completions and /apply-template"""

from collections import Counter
from typing import Any

from starlette.responses import Response

from ovswap.api.http.replies import EventStream, json_reply
from ovswap.api.openai.envelope import (
    Choice,
    CompletionFields,
    error_event,
    head_of,
    stream_choices,
    totals,
)
from ovswap.api.openai.load_progress import wants_progress, with_progress
from ovswap.api.proxy.forwarding import Forwarding
from ovswap.chat.replies.events import Arguments, CallStart
from ovswap.inference.chat import count_prompt_tokens, start_chat
from ovswap.inference.output.buffering import read_ahead
from ovswap.inference.output.choices import Piece
from ovswap.inference.output.reply_parts import new_call_id
from ovswap.inference.prompting.rendering import render_chat
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.conversation import Conversation


class ChatRequest(Conversation, CompletionFields):
    pass


class TemplateRequest(Conversation):
    model: str


async def apply_template(call: RequestContext, body: TemplateRequest) -> Response:
    return json_reply({"prompt": (await render_chat(call, body)).text})


async def input_tokens(call: RequestContext, body: TemplateRequest) -> Response:
    count = await count_prompt_tokens(call, body)
    return json_reply({"input_tokens": count})


async def chat_completions(call: RequestContext, body: ChatRequest) -> Response:
    generation = await start_chat(call, body)
    introduced = {0} if call.state.opening.was_sent else set()
    calls_so_far: Counter[int] = Counter()

    def as_choice(piece: Piece) -> Choice:
        calls = _tool_calls(piece, calls_so_far[piece.choice])
        calls_so_far[piece.choice] += sum("id" in each for each in calls.values())
        message: dict[str, Any] = {"content": piece.text or (None if calls else "")}
        if piece.choice not in introduced:
            introduced.add(piece.choice)
            message["role"] = "assistant"
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if calls:
            numbered = [{"index": index, **each} for index, each in calls.items()]
            message["tool_calls"] = numbered if body.stream else list(calls.values())
        return {
            "index": piece.choice,
            "delta" if body.stream else "message": message,
            "logprobs": _logprobs(piece) if body.logprobs else None,
            "finish_reason": piece.finish,
        }

    if body.stream:
        head = head_of("chatcmpl", "chat.completion.chunk", call)
        return stream_choices(head, generation, body, as_choice, announce=call)
    choices = [as_choice(piece) for piece in await generation.whole()]
    head = head_of("chatcmpl", "chat.completion", call)
    return json_reply({**head, "choices": choices, **totals(generation)})


def forward(forwarding: Forwarding, fields: dict[str, Any]) -> Response | None:
    """Put the news that another server is starting in front of its stream."""
    call = forwarding.call
    if not (forwarding.path.startswith("/v1/") and fields.get("stream") and wants_progress(call)):
        return None
    head = head_of("chatcmpl", "chat.completion.chunk", call)
    events = with_progress(call, head, read_ahead(forwarding.events(), len))
    return EventStream(events, lambda: b": waiting\n\n", error_event)


def _tool_calls(piece: Piece, earlier: int) -> dict[int, dict[str, Any]]:
    calls: dict[int, dict[str, Any]] = {}
    index = earlier - 1
    for event in piece.events:
        if isinstance(event, CallStart):
            index += 1
            function = {"name": event.name, "arguments": ""}
            calls[index] = {"id": new_call_id(), "type": "function", "function": function}
        elif isinstance(event, Arguments):
            calls.setdefault(index, {"function": {"arguments": ""}})["function"]["arguments"] += (
                event.text
            )
    return calls


def _logprobs(piece: Piece) -> dict[str, Any]:
    return {"content": [each.shown() for each in piece.chances]}
