"""The turns of a /v1/messages request, as messages. What cannot become one is refused."""

import json
import re
from typing import Any, Literal

import pydantic

from ovswap.errors import BadRequest
from ovswap.inference.requests.validation import Body

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\s*")
"""It changes with every request, which would defeat the prefix cache."""
_NOTHING_TO_READ = ("redacted_thinking", "fallback")
"""Another model's encrypted reasoning, and a note that one model stood in for another."""
_BOOKKEEPING = ("cache_control", "encrypted_")


class Source(Body):
    type: str = ""
    data: str = ""
    url: str = ""
    content: "str | list[Part]" = ""


class Part(Body):
    """A content block. The fields of Anthropic's built-in tools are kept as extras."""

    model_config = pydantic.ConfigDict(extra="allow")

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    is_error: bool = False
    tool_name: str = ""
    title: str = ""
    context: str = ""
    content: "str | list[Part] | Part | dict[str, Any]" = pydantic.Field(
        default="", union_mode="left_to_right"
    )
    source: Source | str = ""


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[Part]


def messages_of(turn: Turn) -> list[dict[str, Any]]:
    """Each tool result becomes a message of its own. Those in a user's turn come before its text,
    and a built-in tool's splits the assistant's turn in two."""
    parts = (
        [Part(type="text", text=turn.content)] if isinstance(turn.content, str) else turn.content
    )
    messages: list[dict[str, Any]] = []
    content, calls, reasoning = list[dict[str, Any]](), list[dict[str, Any]](), list[str]()

    def end_message() -> None:
        own = {"role": turn.role, "content": content[:], "tool_calls": calls[:]}
        messages.append({**own, "reasoning_content": "\n".join(reasoning) or None})
        del content[:], calls[:], reasoning[:]

    for part in parts:
        if part.type.endswith("tool_result"):
            if calls:
                end_message()
            failure = _texts("The tool failed:") if part.is_error else []
            result = failure + _result(part.content)
            messages.append({"role": "tool", "tool_call_id": part.tool_use_id, "content": result})
        elif part.type.endswith("tool_use"):
            calls.append({"id": part.id, "function": {"name": part.name, "arguments": part.input}})
        elif part.type == "thinking":
            reasoning += filter(None, [part.thinking])
        elif part.type not in _NOTHING_TO_READ:
            if (readable := _readable(part)) is None:
                raise BadRequest(
                    f"a block of the type {part.type[:80]!r} cannot be read", "messages"
                )
            content += readable
    if content or calls or reasoning or not (messages or turn.role == "system"):
        end_message()
    return messages


def _readable(part: Part) -> list[dict[str, Any]] | None:
    """None for a type that is not plain content."""
    source = part.source if isinstance(part.source, Source) else Source(url=part.source)
    match part.type:
        case "text":
            return _texts(_BILLING_LINE.sub("", part.text))
        case "image" if source.url or source.data:
            return [{"type": "image_url", "image_url": source.url or f"data:,{source.data}"}]
        case "document" if source.type in ("text", "content"):
            return _texts(part.title, part.context) + _result(source.data or source.content)
        case "image" | "document" | "container_upload":
            return [{"type": "file"}]
        case "search_result" | "compaction" if part.content:
            return _texts(part.title, source.url) + _result(part.content)
        case "tool_reference":
            return _texts(part.tool_name)
    return None


def _result(content: str | list[Part] | Part | dict[str, Any]) -> list[dict[str, Any]]:
    """What a built-in tool found is shown as JSON, followed by any content inside it."""
    if isinstance(content, str):
        return _texts(content)
    if isinstance(content, dict):
        return _texts(json.dumps(content, ensure_ascii=False))
    translated = []
    for part in content if isinstance(content, list) else [content]:
        if (readable := _readable(part)) is None:
            fields = part.model_dump(exclude={"content"}, exclude_unset=True)
            shown = {key: each for key, each in fields.items() if not key.startswith(_BOOKKEEPING)}
            readable = _result(shown) + _result(part.content)
        translated += readable
    return translated


def _texts(*texts: str) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text} for text in texts if text]
