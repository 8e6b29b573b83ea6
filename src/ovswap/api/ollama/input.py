"""Ollama's requests, in our terms."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt

from ovswap.config.quantities import parse_seconds
from ovswap.inference.requests.conversation import MAX_MESSAGES, Conversation
from ovswap.inference.requests.sampling import SamplingFields
from ovswap.inference.requests.validation import Body, Defaults, validate

_OPTIONS = {*SamplingFields.model_fields, *SamplingFields.unsupported, "repeat_penalty"}
"""The rest, such as `num_ctx` and `num_gpu`, are about loading, which is not a request's to say."""


def _as_seconds(duration: Any) -> Any:
    """A number, or Go's form such as 1h30m. A negative one is for ever."""
    if isinstance(duration, str) and len(duration) < 100:
        parts = re.split(r"(?<=[a-z])(?=\d)", duration.strip().removeprefix("-"))
        duration = sum(map(parse_seconds, parts)) * (-1 if "-" in duration else 1)
    return math.inf if isinstance(duration, int | float) and duration < 0 else duration


Duration = Annotated[float, Field(allow_inf_nan=True), BeforeValidator(_as_seconds)]


class NamedModel(Body):
    synonyms = {"name": "model"}

    model: str


class LoadingRequest(Body):
    model: str
    keep_alive: Duration | None = None


class Invocation(Body):
    name: str
    arguments: dict[str, Any] | str = {}


class ToolCall(Body):
    id: str = ""
    function: Invocation


class Message(Body):
    role: str
    content: str = ""
    thinking: str = ""
    images: list[str] = []
    tool_calls: list[ToolCall] = []
    tool_name: str = ""
    tool_call_id: str = ""


class TextRequest(LoadingRequest):
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    options: dict[str, Any] = {}
    think: bool | str | None = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def shared_fields(self) -> dict[str, Any]:
        fields = {name: value for name, value in self.options.items() if name in _OPTIONS}
        fields["n"] = 1  # Whatever the model's defaults say.
        limit = self.options.get("num_predict")
        fields["max_tokens"] = None if isinstance(limit, int) and limit <= 0 else limit
        if self.format:
            schema = {} if self.format == "json" else {"schema": self.format}
            fields["response_format"] = {"type": "json_object", **schema}
        return fields

    def conversation(
        self, messages: list[Message], defaults: Defaults, **more: Any
    ) -> Conversation:
        fields = self.shared_fields() | self.model_dump(include={"logprobs", "top_logprobs"})
        if isinstance(self.think, str):
            fields["reasoning_effort"] = self.think
        elif self.think is not None:
            fields["chat_template_kwargs"] = {"enable_thinking": self.think}
            fields["thinking_budget"] = -1 if self.think else 0
        # It does not say `stream`, since a call has to arrive whole.
        fields |= {**more, "messages": _translated(messages)}
        return validate(Conversation, fields, defaults)


class OllamaChatRequest(TextRequest):
    messages: list[Message] = Field([], max_length=MAX_MESSAGES)
    tools: list[dict[str, Any]] = []

    def chat(self, defaults: Defaults) -> Conversation:
        last = self.messages[-1]
        continues = len(self.messages) > 1 and last.role == "assistant" and not last.tool_calls
        return self.conversation(
            self.messages, defaults, tools=self.tools, continue_final_message=continues
        )


class OllamaGenerateRequest(TextRequest):
    unsupported = {"template": ()}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: list[str] = []
    raw: bool = False
    context: list[StrictInt] = Field([], max_length=1 << 20)

    def chat(self, defaults: Defaults) -> Conversation:
        system = [Message(role="system", content=self.system)] if self.system else []
        question = Message(role="user", content=self.prompt, images=self.images)
        return self.conversation([*system, question], defaults)


def _translated(messages: list[Message]) -> list[dict[str, Any]]:
    """Calls may have no ids. A result then answers the first open call of its name."""
    translated, unanswered = [], dict[str, str]()
    for at, message in enumerate(messages):
        images = [{"type": "image_url", "image_url": f"data:,{each}"} for each in message.images]
        own: dict[str, Any] = {
            "role": message.role.lower(),
            "content": [*images, {"type": "text", "text": message.content}],
            "reasoning_content": message.thinking or None,
            "tool_calls": [
                {"id": call.id or f"c{at:05}{number:03}", "function": call.function.model_dump()}
                for number, call in enumerate(message.tool_calls)
            ],
        }
        if message.tool_calls:
            unanswered = {call["id"]: call["function"]["name"] for call in own["tool_calls"]}
        if own["role"] == "tool":
            fitting = (key for key, name in unanswered.items() if message.tool_name in ("", name))
            own["tool_call_id"] = message.tool_call_id or next(fitting, "")
            own["name"] = message.tool_name or None
            unanswered.pop(own["tool_call_id"], None)
        translated.append(own)
    return translated
