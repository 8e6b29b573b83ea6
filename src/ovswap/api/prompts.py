"""Make prompts, and check them against the model's context, without waking the model."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from ovswap.api.calls import Call
from ovswap.errors import BadRequest, ContextExceeded
from ovswap.text.templates import render_chat

_INLINE_CHARACTERS = 2000
"""Below this, handing the text to a thread takes longer than tokenizing it."""


def render_messages(
    call: Call, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> str:
    facts = call.model.usable().facts
    templates = facts.chat_templates
    template = (variables.get("tools") and templates.get("tool_use")) or templates.get("default")
    if not template:
        raise BadRequest(f"{call.model.name} has no chat template; use /v1/completions", "model")
    fixed = {**facts.special_tokens, "add_generation_prompt": True}
    return render_chat(template, {**fixed, **variables, "messages": messages})


async def tokenize(call: Call, text: str, *, add_special_tokens: bool) -> list[int]:
    tokenizer = await call.runtime.tokenizer(call.model)
    if len(text) < _INLINE_CHARACTERS:
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)
    return await asyncio.to_thread(tokenizer.encode, text, add_special_tokens=add_special_tokens)


def room_for_reply(call: Call, prompt_tokens: int, wanted: int | None) -> int:
    """How many tokens to generate at most."""
    blueprint = call.model.usable()
    context = blueprint.context_length
    limit = f"{call.model.name} has a context of {context} tokens"
    if context < blueprint.facts.context_length:
        limit += f" (its KV cache holds no more of the model's {blueprint.facts.context_length})"
    if not prompt_tokens:
        raise BadRequest("the prompt is empty", "prompt")
    if prompt_tokens > blueprint.longest_prompt:
        most = f"at most {blueprint.longest_prompt} for the prompt"
        raise ContextExceeded(f"the prompt has {prompt_tokens} tokens, but {limit}, {most}")
    if wanted and prompt_tokens + wanted > context:
        raise ContextExceeded(
            f"the prompt's {prompt_tokens} tokens and the {wanted} asked for make "
            f"{prompt_tokens + wanted}, but {limit}",
            "max_tokens",
        )
    ceiling = call.model.spec.options.max_tokens or context
    if wanted and wanted > ceiling:
        raise BadRequest(
            f"max_tokens is {wanted}, but this model's limit is {ceiling}", "max_tokens"
        )
    return wanted or min(ceiling, context - prompt_tokens)
