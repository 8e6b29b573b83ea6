"""From a conversation to a generation: the prompt, how to read the reply, and what it must be."""

import json
from dataclasses import replace
from typing import Any

import msgspec

from ovswap.api.calls import Call
from ovswap.api.conversation import Conversation, Message, NamedTool, TextPart
from ovswap.api.generation import Generation, Prompt
from ovswap.api.media import load_image
from ovswap.api.prompts import tokenize
from ovswap.errors import BadRequest
from ovswap.protocol import Constraint, Form
from ovswap.text.replies.parser import ReplyFormat
from ovswap.text.replies.syntaxes import (
    HARMONY,
    HERMES,
    TOOL_SYNTAXES,
    choose_reasoning_syntax,
    choose_tool_syntax,
)

MOST_IMAGES = 64

_IMAGE_TAG = "<ov_genai_image_"
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


async def start_chat(call: Call, chat: Conversation, *, clamp: bool = False) -> Generation:
    """With `clamp`, a token limit beyond the context is lowered instead of refused."""
    prompt, reply = await build_prompt(call, chat)
    return Generation(
        call,
        await call.runtime.tokenizer(call.model),
        [replace(prompt, reply=reply if chat.skip_special_tokens else ReplyFormat())],
        chat,
        max_tokens=chat.max_completion_tokens or chat.max_tokens,
        clamp=clamp,
        logprobs=chat.logprobs,
        constraint=_constraint(chat, reply),
    )


async def build_prompt(call: Call, chat: Conversation) -> tuple[Prompt, ReplyFormat]:
    facts, options = call.model.usable().facts, call.model.spec.options
    tools = [
        tool.model_dump(exclude_none=True) for tool in chat.tools if chat.tool_choice != "none"
    ]
    template = (tools and facts.chat_templates.get("tool_use")) or facts.chat_templates.get(
        "default"
    )
    if not template:
        raise BadRequest(f"{call.model.name} has no chat template; use /v1/completions", "model")
    syntax = choose_tool_syntax(template, options.tool_parser)
    if syntax is None and options.tool_parser is None:
        syntax = HERMES
    variables = {**facts.special_tokens, "add_generation_prompt": True, "tools": tools or None}
    if effort := chat.reasoning_effort:
        variables |= {
            "reasoning_effort": effort,
            "enable_thinking": effort not in ("none", "minimal"),
        }
    locations: list[str] = []
    messages = [_for_template(message, locations) for message in chat.messages]
    if locations and not facts.vision:
        raise BadRequest(f"{call.model.name} reads text only, not images", "messages")
    if len(locations) > MOST_IMAGES:
        raise BadRequest(
            f"there are {len(locations)} images; the most is {MOST_IMAGES}", "messages"
        )
    syntax_name = next((name for name, each in TOOL_SYNTAXES.items() if each is syntax), None)
    variables |= chat.chat_template_kwargs
    text = await call.runtime.renderers.render(template, messages, variables, syntax_name)
    ids = await tokenize(call, text, add_special_tokens=False)
    prompt = Prompt(ids)
    if facts.vision:
        # The vision pipeline adds the tokenizer's own opening tokens, whatever it is told.
        tokenizer = await call.runtime.tokenizer(call.model)
        opening = tokenizer.decode(tokenizer.encode("", add_special_tokens=True))
        images = [await load_image(location, call.runtime.policy) for location in locations]
        prompt = replace(prompt, text=text.removeprefix(opening), images=images)
    reasoning = choose_reasoning_syntax(template, options.reasoning_parser)
    return prompt, ReplyFormat(
        calls=syntax if tools or syntax is HARMONY else None,
        tools={
            tool.function.name: tool.function.parameters or _NO_PARAMETERS for tool in chat.tools
        },
        reasoning=reasoning,
        starts_in_reasoning=bool(reasoning and text.rstrip().endswith(reasoning.opener)),
        streaming=chat.stream,
    )


def _for_template(message: Message, image_locations: list[str]) -> dict[str, Any]:
    parts = (
        [TextPart(type="text", text=message.content)]
        if isinstance(message.content, str)
        else message.content
    )
    content, after_text = "", False
    for part in parts:
        if isinstance(part, TextPart):
            # A user's own text must not be able to name an image.
            content += "\n" * after_text + part.text.replace(_IMAGE_TAG, "< ov_genai_image_")
        else:
            content += f"{_IMAGE_TAG}{len(image_locations)}>"
            image_locations.append(
                part.image_url if isinstance(part.image_url, str) else part.image_url.url
            )
        after_text = isinstance(part, TextPart)
    fields = message.model_dump(exclude={"content"}, exclude_none=True)
    if not message.tool_calls:  # Templates test for the key.
        del fields["tool_calls"]
    return {
        **fields,
        "role": "system" if message.role == "developer" else message.role,
        "content": content,
    }


def _constraint(chat: Conversation, reply: ReplyFormat) -> Constraint | None:
    choice, wanted = chat.tool_choice, chat.response_format
    if choice not in ("none", "auto"):
        tools = dict(reply.tools)
        if isinstance(choice, NamedTool):
            tools = {name: schema for name, schema in tools.items() if name == choice.function.name}
        if not tools:
            raise BadRequest("tool_choice asks for a tool that is not in tools", "tool_choice")
        if reply.calls is None:
            raise BadRequest("this model's tool parser is set to none", "tool_choice")
        objects = {name: {"type": "object", **schema} for name, schema in tools.items()}
        constraint = reply.calls.constraint(
            objects, several=choice == "required" and chat.parallel_tool_calls
        )
    elif wanted and wanted.type != "text":
        if wanted.type == "json_schema" and wanted.json_schema is None:
            raise BadRequest("response_format.json_schema is missing", "response_format")
        schema = wanted.json_schema.definition if wanted.json_schema else {"type": "object"}
        opening = "<|channel|>final<|message|>" if reply.calls is HARMONY else ""
        constraint = Constraint(forms=(Form(opening, json.dumps(schema)),))
    else:
        return None
    if reply.reasoning and reply.starts_in_reasoning:
        return msgspec.structs.replace(constraint, free_until=reply.reasoning.closer)
    return constraint
