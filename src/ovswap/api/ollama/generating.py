"""POST /api/chat and /api/generate"""

import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from typing import Any

from pydantic import Field
from starlette.responses import Response

from ovswap.api.http.replies import json_reply
from ovswap.api.ollama.envelope import durations, line, nanoseconds, stream_lines, timestamp
from ovswap.api.ollama.input import OllamaChatRequest, OllamaGenerateRequest, TextRequest
from ovswap.api.tool_arguments import parse_arguments
from ovswap.chat.replies.events import Arguments, CallStart
from ovswap.errors import BadRequest
from ovswap.inference.chat import start_chat
from ovswap.inference.output.choices import Piece, Prompt
from ovswap.inference.output.generation import Generation
from ovswap.inference.output.reply_parts import new_call_id
from ovswap.inference.prompting.infill import infill_prompt
from ovswap.inference.prompting.tokenizing import check_tokens, tokenize
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.structured_outputs import ConstrainedFields
from ovswap.inference.requests.validation import validate
from ovswap.runtime.chat_templates import templates_of

Content = Callable[[Piece], dict[str, Any]]
"""The fields in which a route gives a piece of its reply."""


class _PlainFields(ConstrainedFields):
    max_tokens: int | None = Field(None, ge=1)


async def ollama_chat(call: RequestContext, body: OllamaChatRequest) -> Response:
    calls = itertools.count()

    def content(piece: Piece) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": piece.text}
        message |= {"thinking": piece.reasoning} if piece.reasoning else {}
        for start, arguments in itertools.pairwise(piece.events):
            if isinstance(start, CallStart) and isinstance(arguments, Arguments):
                function = {"index": next(calls), "name": start.name}
                function["arguments"] = parse_arguments(arguments.text)
                whole = {"id": new_call_id(), "function": function}
                message.setdefault("tool_calls", []).append(whole)
        return {"message": message}

    if not body.messages:
        return await _load_or_unload(call, body, content)
    call.require("text")
    generation = await start_chat(call, body.chat(call.defaults), drops_oldest=body.truncate)
    return await _answer(call, body, generation, content)


async def ollama_generate(call: RequestContext, body: OllamaGenerateRequest) -> Response:
    def content(piece: Piece) -> dict[str, Any]:
        fields: dict[str, Any] = {"response": piece.text}
        if piece.finish and not (body.raw or body.suffix):
            fields["context"] = [*prompt, *generation.choices[0].ids]
        return fields | ({"thinking": piece.reasoning} if piece.reasoning else {})

    if not (body.prompt or body.suffix or body.images):
        return await _load_or_unload(call, body, content)
    call.require("text")
    generation = await _start_generating(call, body)
    prompt = generation.choices[0].job.prompt
    return await _answer(call, body, generation, content)


async def _start_generating(call: RequestContext, body: OllamaGenerateRequest) -> Generation:
    tokenizer = await call.runtime.tokenizer(call.model)
    check_tokens(call, tokenizer, body.context, "context")
    has_template = templates_of(call.model.spec, call.model.usable().facts)
    if has_template and not (body.raw or body.suffix):
        return await start_chat(call, body.chat(call.defaults), before=body.context)
    if body.system or body.images:
        raise BadRequest("system and images need a chat template, and neither raw nor a suffix")
    if body.suffix:
        prompt = await infill_prompt(call, body.prompt, body.suffix)
        prompt = replace(prompt, ids=body.context + prompt.ids)
    else:
        ids = await tokenize(call, body.prompt, add_special_tokens=not body.context)
        prompt = Prompt(body.context + ids)
    fields = validate(_PlainFields, body.shared_fields(), call.defaults)
    return Generation(
        call,
        tokenizer,
        [prompt],
        fields,
        max_tokens=fields.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        constraint=fields.constraint(),
    )


async def _load_or_unload(call: RequestContext, body: TextRequest, content: Content) -> Response:
    if body.keep_alive == 0:
        await call.runtime.unload(call.model)
    else:
        call.state.keep_alive = body.keep_alive
        async with call.runtime.holding(call.model, call.state):
            pass
    ending = {"done": True, "done_reason": "unload" if body.keep_alive == 0 else "load"}
    return json_reply({**_head(call), **content(Piece(0)), **ending})


async def _answer(
    call: RequestContext, body: TextRequest, generation: Generation, content: Content
) -> Response:
    call.state.keep_alive = body.keep_alive

    def shown(piece: Piece) -> dict[str, Any]:
        fields = {**_head(call), **content(piece), "done": bool(piece.finish)}
        fields |= {"logprobs": [each.shown() for each in piece.chances]} if piece.chances else {}
        return fields | (_totals(call, generation, piece) if piece.finish else {})

    async def lines() -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(generation.pieces()) as pieces:
            async for piece in pieces:
                # Some clients do not look for text in the last line.
                if piece.events or piece.chances:
                    yield line(shown(replace(piece, finish=None)))
                if piece.finish:
                    yield line(shown(Piece(0, finish=piece.finish)))

    if body.stream:
        return stream_lines(lines(), lambda: shown(Piece(0)))
    (whole,) = await generation.whole()
    return json_reply(shown(whole))


def _head(call: RequestContext) -> dict[str, str]:
    return {"model": call.model_name, "created_at": timestamp(time.time())}


def _totals(call: RequestContext, generation: Generation, last: Piece) -> dict[str, Any]:
    return {
        "done_reason": "length" if last.finish == "length" else "stop",
        **durations(call.record),
        "prompt_eval_count": generation.prompt_tokens,
        "prompt_eval_cached_count": generation.cached_tokens,
        "prompt_eval_duration": nanoseconds(generation.pace.prefill_seconds),
        "eval_count": generation.completion_tokens,
        "eval_duration": max(1, nanoseconds(generation.pace.generating_seconds)),  # A divisor.
    }
