"""POST /v1/audio/speech and GET /v1/audio/voices"""

import base64
import contextlib
from collections.abc import AsyncGenerator
from typing import Any, Literal

from pydantic import Field
from starlette.responses import Response

from ovswap.api.http.byte_stream import ByteStream
from ovswap.api.http.replies import EventStream, event, json_reply
from ovswap.api.openai.envelope import error_event
from ovswap.errors import BadRequest
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.validation import Body
from ovswap.inference.speaking import speak, speakers_of, with_speaker
from ovswap.protocol.media import Speak

_MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}
_STATE_THEIR_LENGTH = ("wav", "flac")
"""Programs trust these formats' headers, so they are streamed only to a client that asks."""


class VoicesRequest(Body):
    model: str


class SpeechRequest(VoicesRequest):
    input: str = Field(pattern=r"\S", max_length=20_000)
    voice: str = "default"
    language: str | None = None
    speed: float = Field(1, ge=0.25, le=4)
    response_format: Literal["wav", "mp3", "pcm", "flac", "opus", "aac"] | None = None
    stream_format: Literal["audio", "sse"] | None = None

    @classmethod
    def translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if isinstance(voice := fields.get("voice"), dict):  # OpenAI's form for a custom voice.
            fields["voice"] = voice.get("id", voice)
        return fields


async def voices(ctx: RequestContext, body: VoicesRequest) -> Response:
    return json_reply({"voices": list(speakers_of(ctx))})


async def speech(ctx: RequestContext, body: SpeechRequest) -> Response:
    slowest, fastest = ctx.model.spec.options.speed_range
    if not slowest <= body.speed <= fastest:
        raise BadRequest(f"speed must be between {slowest:g} and {fastest:g}", "speed")
    default = "wav" if ctx.path.startswith("/v3") else "mp3"  # OVMS's, OpenAI's.
    audio_format = body.response_format or default
    job = Speak(
        text=body.input,
        language=body.language,
        speed=body.speed,
        audio_format=audio_format,
        is_streamed=bool(body.stream_format) or audio_format not in _STATE_THEIR_LENGTH,
    )
    pieces = speak(ctx, with_speaker(ctx, job, body.voice))
    if body.stream_format == "sse":
        return EventStream(_events(pieces, len(body.input)), error_event)
    media_type = _MEDIA_TYPES.get(audio_format, f"audio/{audio_format}")
    if job.is_streamed:
        return ByteStream(pieces, media_type)
    return Response(b"".join([piece async for piece in pieces]), media_type=media_type)


async def _events(
    pieces: AsyncGenerator[bytes, None], characters: int
) -> AsyncGenerator[bytes, None]:
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            yield event({"type": "speech.audio.delta", "audio": base64.b64encode(piece).decode()})
    # OpenAI's event requires a usage, and a voice has no tokens.
    usage = {"input_tokens": characters, "output_tokens": 0, "total_tokens": characters}
    yield event({"type": "speech.audio.done", "usage": usage})
