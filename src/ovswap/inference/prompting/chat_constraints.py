"""What a chat's reply must look like: a call, a schema, or `structured_outputs`."""

from collections.abc import Collection
from dataclasses import replace

from ovswap.chat.replies.call_constraints import call_constraint
from ovswap.chat.replies.parser import FINAL_CHANNEL, ReplyFormat
from ovswap.errors import BadRequest
from ovswap.inference.prompting.prompts import Prompt, ThinkingBudget, stop_tokens
from ovswap.inference.request_context import TextContext
from ovswap.inference.requests.conversation import Conversation, NamedTool
from ovswap.protocol.constraints import Constraint, Pattern, Until, one_of, series


def constrain(
    ctx: TextContext, chat: Conversation, prompt: Prompt
) -> tuple[Prompt, Constraint | None]:
    """The prompt with its thinking budget, and the constraint on the whole reply."""
    reply = prompt.reply
    assert reply is not None
    stops = [text for token in stop_tokens(ctx, prompt) if (text := ctx.tokenizer.decode([token]))]
    answer = _answer_constraint(chat, reply, stops)
    if chat.max_thinking_tokens is not None and reply.reasoning_syntax:
        channel = FINAL_CHANNEL if answer is None else ""
        closing = reply.reasoning_syntax.closer + (channel if reply.in_channels else "\n\n")
        prompt = replace(prompt, budget=ThinkingBudget(chat.max_thinking_tokens, closing, answer))
    return prompt, _after_reasoning(answer, chat, reply)


def _answer_constraint(
    chat: Conversation, reply: ReplyFormat, stops: Collection[str]
) -> Constraint | None:
    """For what follows the reasoning. `stops` are the tokens that end a reply."""
    if chat.tool_choice not in ("none", "auto"):
        if chat.structured_outputs:
            problem = "structured_outputs and tool_choice cannot both be met"
            raise BadRequest(problem, "structured_outputs")
        several = chat.tool_choice == "required" and chat.parallel_tool_calls
        return _calls(chat, reply, stops, several=several)
    if (wanted := chat.constraint()) is None or _describes_reasoning(chat, reply):
        return wanted
    answer = series(FINAL_CHANNEL if reply.in_channels and not reply.continues else "", wanted)
    may_call = chat.offered_tools and reply.calls and not chat.structured_outputs
    # xgrammar cannot offer an open-ended series of calls as one of two alternatives.
    return one_of(answer, _calls(chat, reply, stops, several=False)) if may_call else answer


def _after_reasoning(
    answer: Constraint | None, chat: Conversation, reply: ReplyFormat
) -> Constraint | None:
    """The model is free until it ends its reasoning."""
    if not (answer and (syntax := reply.reasoning_syntax)) or _describes_reasoning(chat, reply):
        return answer
    closer, header = syntax.closer, ""
    if reply.in_channels:
        closer, bracket, rest = closer.partition("<|start|>")
        header = bracket + rest
    reasoning = series(Until(closer), header or Pattern("\n{0,2}"))
    if reply.starts_in_reasoning:
        return series(reasoning, answer)
    return (
        series(one_of("", series(syntax.opener, reasoning)), answer) if reply.may_reason else answer
    )


def _describes_reasoning(chat: Conversation, reply: ReplyFormat) -> bool:
    """Whether `structured_outputs` names the model's reasoning marks, and so covers all of it."""
    closer = "<|message|>" if reply.in_channels else reply.reasoning and reply.reasoning.closer
    return bool(closer and chat.structured_outputs and chat.structured_outputs.mentions(closer))


def _calls(
    chat: Conversation, reply: ReplyFormat, stops: Collection[str], *, several: bool
) -> Constraint:
    choice, tools = chat.tool_choice, dict(reply.tools)
    if isinstance(choice, NamedTool):
        tools = {name: schema for name, schema in tools.items() if name == choice.function.name}
    if not tools:
        raise BadRequest("tool_choice asks for a tool that is not in tools", "tool_choice")
    if not reply.calls:
        raise BadRequest("this model's tool parser is set to none", "tool_choice")
    return call_constraint(reply.calls[0], tools, several=several, stops=stops)
