"""What chat and plain completions have in common on the wire."""

import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from ovswap.api.bodies import Body
from ovswap.api.failures import openai_error
from ovswap.api.generation import Generation, Piece
from ovswap.api.replies import EventStream, event
from ovswap.api.sampling import SamplingFields

Choice = dict[str, Any]


class StreamOptions(Body):
    include_usage: bool = False


class CompletionFields(SamplingFields):
    model: str
    stream: bool = False
    stream_options: StreamOptions | None = None


def envelope(prefix: str, kind: str, model: str) -> dict[str, Any]:
    identifier = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": model}


def usage(generation: Generation) -> dict[str, Any]:
    return {
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": generation.completion_tokens,
        "total_tokens": generation.prompt_tokens + generation.completion_tokens,
    }


def stream_choices(
    head: dict[str, Any],
    generation: Generation,
    body: CompletionFields,
    as_choice: Callable[[Piece], Choice],
) -> EventStream:
    wants_usage = bool(body.stream_options and body.stream_options.include_usage)
    unfinished = {0}

    def chunk(piece: Piece) -> bytes:
        return event(
            {**head, "choices": [as_choice(piece)], **({"usage": None} if wants_usage else {})}
        )

    async def events() -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(generation.pieces()) as pieces:
            async for piece in pieces:
                (unfinished.discard if piece.finish else unfinished.add)(piece.choice)
                yield chunk(piece)
        last = event({**head, "choices": [], "usage": usage(generation)}) if wants_usage else b""
        yield last + b"data: [DONE]\n\n"

    def keep_alive() -> bytes:
        return chunk(Piece(min(unfinished))) if unfinished else b": waiting\n\n"

    return EventStream(events(), keep_alive, lambda error: event(openai_error(error)))
