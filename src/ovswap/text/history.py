"""Fit a conversation to what a chat template can take."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ovswap.errors import BadRequest
from ovswap.text.replies.syntaxes import ToolSyntax
from ovswap.text.templates import render_chat

Message = dict[str, Any]

CALL_ID_LENGTH = 9


class _Arguments(dict[str, Any]):
    """Prints as JSON, for templates that expect the arguments as text."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)


def render_conversation(
    template: str,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    syntax: ToolSyntax | None,
) -> str:
    if syntax and "tool_call" not in template and "tools" not in template:
        messages = _with_calls_as_text(messages, syntax)
    if syntax and variables.get("tools") and "tools" not in template:
        messages = _with_tools_explained(messages, variables["tools"], syntax)
    if "[TOOL_CALLS]" in template:
        messages = [_with_short_ids(message) for message in messages]
    refusals = []
    for attempt in _forms(messages):
        try:
            return _render(template, attempt, variables)
        except BadRequest as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _render(template: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """Some vision templates silently skip content that is not a list of parts."""
    text = render_chat(template, {**variables, "messages": messages})
    question = next((m["content"].strip() for m in reversed(messages) if m["role"] == "user"), "")
    if question not in text:
        in_parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
        with contextlib.suppress(BadRequest):
            if question in (other := render_chat(template, {**variables, "messages": in_parts})):
                return other
    return text


def _forms(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """The form that transformers documents, and then what stricter templates need."""
    parsed = [_with_parsed_arguments(message) for message in messages]
    yield parsed
    yield messages
    yield _with_system_as_user(parsed, start=1)
    yield _with_system_as_user(parsed, start=0)


def _with_parsed_arguments(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        try:
            arguments: Any = _Arguments(json.loads(call["function"]["arguments"] or "{}"))
        except (ValueError, TypeError, RecursionError):
            arguments = call["function"]["arguments"]
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message


def _with_short_ids(message: Message) -> Message:
    def short(identifier: str) -> str:
        if len(identifier) == CALL_ID_LENGTH and identifier.isascii() and identifier.isalnum():
            return identifier
        return hashlib.sha256(identifier.encode()).hexdigest()[:CALL_ID_LENGTH]

    if "tool_call_id" in message:
        message = {**message, "tool_call_id": short(message["tool_call_id"])}
    calls = [{**call, "id": short(call["id"])} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


def _with_system_as_user(messages: Sequence[Message], start: int) -> list[Message]:
    """Keeps each in its place, so that the turns before it stay a cached prefix."""
    merged = list(messages[:start])
    for message in messages[start:]:
        if message["role"] == "system":
            message = {**message, "role": "user"}
        if merged and merged[-1]["role"] == message["role"] == "user":
            message = {**message, "content": f"{merged.pop()['content']}\n\n{message['content']}"}
        merged.append(message)
    return merged


def _written_calls(calls: Sequence[tuple[str, str]], syntax: ToolSyntax) -> str:
    form = syntax.form
    written = (
        form.opening.replace("NAME", name) + arguments + form.closing for name, arguments in calls
    )
    return (syntax.separator or "").join(written).join(syntax.brackets)


def _with_calls_as_text(messages: Sequence[Message], syntax: ToolSyntax) -> list[Message]:
    plain = []
    for message in messages:
        calls = [
            (c["function"]["name"], c["function"]["arguments"])
            for c in message.get("tool_calls", ())
        ]
        if calls:
            message = {
                "role": "assistant",
                "content": message["content"] + _written_calls(calls, syntax),
            }
        elif message["role"] == "tool":
            message = {
                "role": "user",
                "content": f"<tool_response>\n{message['content']}\n</tool_response>",
            }
        plain.append(message)
    return plain


def _with_tools_explained(
    messages: Sequence[Message], tools: Any, syntax: ToolSyntax
) -> list[Message]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = _written_calls([("TOOL_NAME", '{"PARAMETER": "VALUE"}')], syntax)
    explanation = f"You can use these tools:\n{listed}\nTo use one, write:\n{example}"
    if messages[0]["role"] == "system":
        return [
            {**messages[0], "content": f"{messages[0]['content']}\n\n{explanation}"},
            *messages[1:],
        ]
    return [{"role": "system", "content": explanation}, *messages]
