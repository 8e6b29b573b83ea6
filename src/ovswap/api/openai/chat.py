"""POST /v1/chat/completions"""

from typing import Any, Literal

import pydantic
from pydantic import Field
from starlette.responses import Response

from ovswap.api.bodies import Body
from ovswap.api.calls import Call
from ovswap.api.generation import Generation, Piece
from ovswap.api.openai.envelope import Choice, CompletionFields, stream_choices, usage
from ovswap.api.prompts import render_messages, tokenize
from ovswap.api.replies import envelope, json_reply


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    model_config = pydantic.ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] = ""

    def for_template(self) -> dict[str, Any]:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text, **(self.model_extra or {})}


class ChatRequest(CompletionFields):
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    chat_template_kwargs: dict[str, Any] = {}


async def chat_completions(call: Call, body: ChatRequest) -> Response:
    messages = [message.for_template() for message in body.messages]
    text = render_messages(call, messages, body.chat_template_kwargs)
    generation = Generation(
        call,
        await call.runtime.tokenizer(call.model),
        [await tokenize(call, text, add_special_tokens=False)],
        body,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.logprobs,
    )
    introduced: set[int] = set()

    def as_choice(piece: Piece) -> Choice:
        message = {"content": piece.text}
        if piece.choice not in introduced:
            introduced.add(piece.choice)
            message["role"] = "assistant"
        return {
            "index": piece.choice,
            "delta" if body.stream else "message": message,
            "logprobs": _logprobs(piece, body) if body.logprobs else None,
            "finish_reason": piece.finish,
        }

    if body.stream:
        head = envelope("chatcmpl", "chat.completion.chunk", call.model_name)
        return stream_choices(head, generation, body, as_choice, announce=call)
    choices = [as_choice(piece) for piece in await generation.whole()]
    head = envelope("chatcmpl", "chat.completion", call.model_name)
    return json_reply({**head, "choices": choices, "usage": usage(generation)})


def _logprobs(piece: Piece, body: ChatRequest) -> dict[str, Any]:
    tokens = [
        {"token": chance.text, "logprob": chance.logprob, "bytes": list(chance.content)}
        for chance in piece.chances
    ]
    # The engine reports the chosen token alone.
    return {"content": [{**t, "top_logprobs": [t] if body.top_logprobs else []} for t in tokens]}
