"""A /v1/messages request, as a conversation."""

from typing import Any, Literal

from pydantic import Field

from ovswap.api.anthropic.content import Part, Turn, messages_of
from ovswap.inference.requests.conversation import MAX_MESSAGES, Conversation, SingleReplyFields
from ovswap.inference.requests.validation import Body, Defaults, validate


class Tool(Body):
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False

    def function(self) -> dict[str, Any]:
        return {**self.model_dump(exclude={"input_schema"}), "parameters": self.input_schema}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Body):
    effort: str | None = None
    format: dict[str, Any] | None = None


class Thinking(Body):
    type: str = "disabled"
    budget_tokens: int = Field(default=-1, ge=-1)


class _Conversation(Conversation):
    max_tokens: int | None = Field(None, ge=0)
    """With 0, the prompt is only prefilled."""


class MessagesRequest(SingleReplyFields):
    unsupported = {**SingleReplyFields.unsupported, "mcp_servers": (), "container": ()}

    model: str
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | list[Part] = ""
    max_tokens: int | None = Field(None, ge=0)
    stream: bool = False
    stop_sequences: list[str] = []
    tools: list[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_format: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    output_config: OutputConfig = OutputConfig()

    def conversation(self, defaults: Defaults) -> Conversation:
        choice, wanted = self.tool_choice, self.output_config.format or self.output_format
        choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        turns = [Turn(role="system", content=self.system), *self.messages]
        messages = [message for turn in turns for message in messages_of(turn)]
        last, thinks = messages[-1] if messages else {}, self.thinking.type != "disabled"
        fields = {
            **self.shared_fields(),
            **self.model_dump(include={"max_tokens", "stream"}),
            "messages": messages,
            "continue_final_message": last.get("role") == "assistant" and not last["tool_calls"],
            # A tool without a schema is one that Anthropic's own servers run or describe.
            "tools": [{"function": t.function()} for t in self.tools if t.input_schema is not None],
            "tool_choice": choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort if thinks else None,
            "thinking_budget": self.thinking.budget_tokens if thinks else 0,
            "chat_template_kwargs": {"enable_thinking": thinks, **self.chat_template_kwargs},
        }
        if self.stop_sequences:
            fields["stop"] = self.stop_sequences
        if wanted:
            fields["response_format"] = {"type": "json_schema", "json_schema": wanted}
        return validate(_Conversation, fields, defaults)
