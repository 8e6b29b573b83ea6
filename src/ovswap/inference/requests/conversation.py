"""A chat request, in the form that every dialect is translated to: OpenAI's."""

import json
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from ovswap.inference.requests.structured_outputs import ConstrainedFields
from ovswap.inference.requests.validation import Body

MAX_MESSAGES = 10_000

_BUDGET_NAMES = ("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")
"""vLLM's and llama.cpp's."""


class TextPart(Body):
    synonyms = {"refusal": "text"}

    type: Literal["text", "refusal"]
    text: str


class ImageLocation(Body):
    url: str


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageLocation | str


class UnreadablePart(Body):
    """What no model here can read. It is refused when it is new, and noted when it is history."""

    type: Literal["file", "input_audio", "video_url"]


Part = Annotated[TextPart | ImagePart | UnreadablePart, Field(discriminator="type")]


class Invocation(Body):
    name: str
    arguments: str = "{}"

    @pydantic.field_validator("arguments", mode="before")
    @classmethod
    def _as_text(cls, arguments: Any) -> Any:
        is_object = isinstance(arguments, dict)
        return json.dumps(arguments, ensure_ascii=False) if is_object else arguments


class ToolCall(Body):
    id: str = ""
    type: str = "function"
    function: Invocation


class Message(Body):
    synonyms = {"refusal": "content", "reasoning": "reasoning_content"}
    unsupported = dict.fromkeys(("function_call", "audio", "images"), ())

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None

    @property
    def parts(self) -> list[Part]:
        content = self.content
        return [TextPart(type="text", text=content)] if isinstance(content, str) else content


class ToolName(Body):
    name: str = Field(pattern=r"^[\w./-]{1,128}$")


class Function(ToolName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, exclude=True)  # It is no part of a prompt.


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Body):
    function: ToolName


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool]


class ToolSubset(Body):
    allowed_tools: AllowedTools


class SingleReplyFields(ConstrainedFields):
    """For a dialect with no place for a second choice. It hands these on to a `Conversation`."""

    unsupported = {**ConstrainedFields.unsupported, "n": (1,)}

    def shared_fields(self) -> dict[str, Any]:
        given = self.model_fields_set & ConstrainedFields.model_fields.keys()
        return {name: getattr(self, name) for name in given}


class Conversation(ConstrainedFields):
    """A chat's messages, tools and reasoning settings, with its sampling fields."""

    synonyms = {**ConstrainedFields.synonyms, **dict.fromkeys(_BUDGET_NAMES, "thinking_budget")}
    unsupported = {
        **ConstrainedFields.unsupported,
        **dict.fromkeys(("functions", "audio", "web_search_options", "chat_template"), ()),
        **dict.fromkeys(("documents", "echo"), ()),
        "modalities": (["text"],),
    }

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool | ToolSubset = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_budget: int = Field(-1, ge=-1, description="Tokens of reasoning; -1 for no limit.")
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @classmethod
    def translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """OpenRouter's and Anthropic's ways to control reasoning, which clients send here too."""
        for name, budget in ("reasoning", "max_tokens"), ("thinking", "budget_tokens"):
            if isinstance(options := fields.get(name), dict):
                is_off = options.get("enabled") is False or options.get("type") == "disabled"
                own = {
                    "reasoning_effort": options.get("effort"),
                    "thinking_budget": options.get(budget),
                }
                own |= {"thinking_budget": 0} if is_off else {}
                fields = {key: value for key, value in own.items() if value is not None} | fields
        if fields.get("top_logprobs"):
            fields.setdefault("logprobs", True)
        return super().translated(fields)

    @pydantic.model_validator(mode="after")
    def _narrow_the_tools(self) -> Self:
        if isinstance(self.tool_choice, ToolSubset):
            allowed = self.tool_choice.allowed_tools
            names = {tool.function.name for tool in allowed.tools}
            self.tools = [tool for tool in self.tools if tool.function.name in names]
            self.tool_choice = allowed.mode
        return self

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def strict_tools(self) -> dict[str, dict[str, Any]]:
        functions = (tool.function for tool in self.offered_tools)
        return {each.name: each.parameters or {} for each in functions if each.strict}

    @property
    def max_new_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def max_thinking_tokens(self) -> int | None:
        if self.reasoning_effort == "none":
            return 0
        return self.thinking_budget if self.thinking_budget >= 0 else None

    @property
    def thinking_variables(self) -> dict[str, Any]:
        """What tells a template whether to reason, and how much."""
        effort = self.reasoning_effort
        if self.max_thinking_tokens is None and not effort:
            return {}
        thinks = self.max_thinking_tokens != 0 and effort != "minimal"
        return {"enable_thinking": thinks} | ({"reasoning_effort": effort} if effort else {})
