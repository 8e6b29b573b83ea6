"""OpenAI's errors, and what its chats and plain completions have in common on the wire."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

from pydantic import field_validator
from pydantic_core import PydanticKnownError

from ovswap import __version__
from ovswap.api.http.failures import ERROR_TYPES
from ovswap.api.http.replies import EventStream, envelope, event
from ovswap.api.openai.load_progress import wants_progress, with_progress
from ovswap.errors import OvswapError
from ovswap.inference.output.choices import Piece
from ovswap.inference.output.generation import Generation
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.structured_outputs import ConstrainedFields
from ovswap.inference.requests.validation import Body

Choice = dict[str, Any]


class StreamOptions(Body):
    include_usage: bool = False


class CompletionFields(ConstrainedFields):
    model: str
    stream: bool = False
    stream_options: StreamOptions | None = None

    @field_validator("temperature")
    @classmethod
    def _within_openais_range(cls, temperature: float) -> float:
        """llama.cpp and Ollama have none."""
        if temperature < 0:
            raise PydanticKnownError("greater_than_equal", {"ge": 0})
        if temperature > 2:
            raise PydanticKnownError("less_than_equal", {"le": 2})
        return temperature


def error_body(error: OvswapError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    fields = {"message": str(error), "type": ERROR_TYPES.get(error.status, kind)}
    return {"error": {**fields, "param": error.parameter, "code": error.code}}


def error_event(error: OvswapError) -> bytes:
    return event(error_body(error))


def head_of(prefix: str, kind: str, call: RequestContext) -> dict[str, Any]:
    return {**envelope(prefix, kind, call), "system_fingerprint": f"ovswap-{__version__}"}


def totals(generation: Generation) -> dict[str, Any]:
    usage = {
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": generation.completion_tokens,
        "total_tokens": generation.prompt_tokens + generation.completion_tokens,
    }
    return {"usage": usage, "timings": timings_of(generation)}


def timings_of(generation: Generation) -> dict[str, float]:
    """As llama.cpp's server gives them."""
    pace, cached = generation.pace, generation.cached_tokens
    timings: dict[str, float] = {"cache_n": cached}
    for name, tokens, timed_tokens, seconds in (
        ("prompt", (read := generation.prompt_tokens - cached), read, pace.prefill_seconds),
        ("predicted", generation.completion_tokens, pace.decode_tokens, pace.generating_seconds),
    ):
        timings |= {
            f"{name}_n": tokens,
            f"{name}_ms": 1000 * seconds,
            f"{name}_per_token_ms": 1000 * seconds / timed_tokens if timed_tokens else 0,
            f"{name}_per_second": timed_tokens / seconds if seconds else 0,
        }
    drafts = {"draft_n": pace.num_draft_tokens, "draft_n_accepted": pace.num_accepted_tokens}
    return timings | drafts if pace.num_draft_tokens else timings


def stream_choices(
    head: dict[str, Any],
    generation: Generation,
    body: CompletionFields,
    as_choice: Callable[[Piece], Choice],
    announce: RequestContext | None = None,
) -> EventStream:
    wants_usage = bool(body.stream_options and body.stream_options.include_usage)
    unfinished = {0}

    def chunk(piece: Piece) -> bytes:
        extras: dict[str, Any] = {"usage": None} if wants_usage else {}
        if piece.finish and not wants_usage:
            extras["timings"] = timings_of(generation)
        return event({**head, "choices": [as_choice(piece)], **extras})

    async def events() -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(generation.pieces()) as pieces:
            async for piece in pieces:
                (unfinished.discard if piece.finish else unfinished.add)(piece.choice)
                yield chunk(piece)
        last = event({**head, "choices": [], **totals(generation)}) if wants_usage else b""
        yield last + b"data: [DONE]\n\n"

    def keep_alive() -> bytes:
        return chunk(Piece(min(unfinished))) if unfinished else b": waiting\n\n"

    stream = (
        with_progress(announce, head, events())
        if announce and wants_progress(announce)
        else events()
    )
    return EventStream(stream, keep_alive, error_event)
