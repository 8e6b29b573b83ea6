"""Requests for the five models, whose right answers are learnt before any fault."""

import base64
import io
import json
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from ovswap.bench.samples import silence

# Each has one clear continuation, which the rounding of a different batch cannot change.
_PROMPTS = ("1, 2, 3, 4, 5,", "a b c d e f g h", "Monday, Tuesday, Wednesday,")
_TOLERANCE = 0.01

Answer = str | list[float]


class Failure(Exception):
    """The server said clearly that the request failed."""

    def __init__(self, message: str, *, had_output: bool) -> None:
        super().__init__(message)
        self.had_output = had_output


@dataclass(frozen=True)
class Question:
    model: str
    weight: float
    """Slow models are asked rarely, or they would leave no time for switches."""
    path: str
    request: dict[str, Any]
    """Arguments for httpx."""
    read: Callable[[Any], Answer] | None
    """None for a stream of text."""

    async def ask(self, client: httpx.AsyncClient) -> Answer:
        async with client.stream("POST", self.path, **self.request) as reply:
            if reply.is_error:
                raise Failure(_message(json.loads(await reply.aread())), had_output=False)
            if self.read:
                return self.read(json.loads(await reply.aread()))
            text = ""
            async for line in reply.aiter_lines():
                if line == "data: [DONE]":
                    return text
                chunk = json.loads(line[5:]) if line.startswith("data:") else {"choices": []}
                if "error" in chunk:
                    raise Failure(_message(chunk), had_output=bool(text))
                text += "".join(choice["text"] for choice in chunk["choices"])
            raise ValueError("the stream ended with neither [DONE] nor an error")


def _message(body: Any) -> str:
    message: str = body["error"] if isinstance(body["error"], str) else body["error"]["message"]
    if not message or "failed unexpectedly" in message:
        raise ValueError(f"the error is not a clear one: {message!r}")
    return message


def agree(first: Answer, second: Answer) -> bool:
    if isinstance(first, str) or isinstance(second, str) or len(first) != len(second):
        return first == second
    return math.dist(first, second) <= _TOLERANCE * math.hypot(*first)


def questions() -> Iterator[Question]:
    for number, prompt in enumerate(_PROMPTS):
        body = {"model": "chat", "prompt": prompt, "max_tokens": 3, "temperature": 0}
        yield Question("chat", 0.5, "/v1/completions", {"json": {**body, "stream": True}}, None)
        yield Question(
            "chat", 0.2, "/v1/completions", {"json": body}, lambda r: r["choices"][0]["text"]
        )
        body = {"model": "embed", "input": prompt}
        yield Question(
            "embed", 10, "/v1/embeddings", {"json": body}, lambda r: r["data"][0]["embedding"]
        )
        body = {"model": "rerank", "query": prompt, "documents": list(_PROMPTS)}
        yield Question("rerank", 10, "/v1/rerank", {"json": body}, _scores)
        body = {"instances": [{"b64": _picture(number)}]}
        yield Question(
            "resnet", 2, "/v1/models/resnet:predict", {"json": body}, lambda r: r["predictions"][0]
        )
    fields = {"model": "whisper", "language": "en", "vad_filter": "false"}  # So that Whisper runs.
    form = {"data": fields, "files": {"file": silence(1)}}
    yield Question("whisper", 0.1, "/v1/audio/transcriptions", form, lambda reply: reply["text"])


def _scores(reply: Any) -> list[float]:
    return [each["relevance_score"] for each in sorted(reply["results"], key=lambda r: r["index"])]


def _picture(seed: int) -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.frombytes("RGB", (16, 16), random.Random(seed).randbytes(768)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
