"""Continue texts or chats, with parameters as transformers names them. By default greedily."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from ovswap.errors import BadRequest, ContextExceeded
from ovswap.inference.chat import build_prompt
from ovswap.inference.output.choices import Prompt
from ovswap.inference.output.generation import MAX_SEQUENCES, Generation
from ovswap.inference.prompting.prompts import room_for_reply
from ovswap.inference.prompting.tokenizing import check_tokens, tokenize
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.conversation import Conversation
from ovswap.inference.requests.sampling import SamplingFields
from ovswap.inference.requests.structured_outputs import CONSTRAINT_FIELDS
from ovswap.inference.requests.validation import validate

DEFAULT_MAX_TOKENS = 128

Text = str | list[int]
Instance = tuple[Text | None, dict[str, Any]]
"""A text or its tokens, and its own parameters; or None, and parameters with `messages`."""


class _Parameters(SamplingFields):
    unsupported = {
        **SamplingFields.unsupported,
        **dict.fromkeys((*CONSTRAINT_FIELDS, "logprobs", "suffix"), ()),
        "tool_choice": ("auto", "none"),
        "thinking_budget": (-1,),
    }

    max_tokens: int | None = Field(None, ge=1)
    max_length: int | None = Field(None, ge=1)
    return_full_text: bool = False
    do_sample: bool | None = None
    n: int = Field(1, ge=1, le=1)


def check_count(count: int, most: int = MAX_SEQUENCES) -> None:
    if not 0 < count <= most:
        raise BadRequest(f"there are {count} texts; send from 1 to {most}")


async def start_continuing(
    call: RequestContext, instances: Sequence[Instance], parameters: dict[str, Any]
) -> Generation:
    check_count(len(instances))
    call.read_cache_fields(parameters, *(own for _, own in instances))
    shared, prompts = validate(_Parameters, parameters, call.defaults), []
    for at, (text, own) in enumerate(instances):
        try:
            fields = shared.model_copy(
                update=validate(_Parameters, own).model_dump(exclude_unset=True)
            )
            prompts.append(await _prompt(call, text, own, fields))
        except BadRequest as error:
            raise type(error)(f"instance {at}: {error}", "instances") from None
    tokenizer = await call.runtime.tokenizer(call.model)
    return Generation(call, tokenizer, prompts, shared, max_tokens=None)


async def _prompt(
    call: RequestContext, text: Text | None, own: dict[str, Any], fields: _Parameters
) -> Prompt:
    if isinstance(text, list):
        check_tokens(call, await call.runtime.tokenizer(call.model), text, "input_ids")
        prompt = Prompt(text)
    elif text is not None:
        ids = await tokenize(call, text, add_special_tokens=True)
        prompt = Prompt(ids, echo=text if fields.return_full_text else "")
    elif fields.return_full_text:
        raise BadRequest("return_full_text needs a text, not messages")
    else:
        prompt, reply = await build_prompt(call, validate(Conversation, own))
        # The answer is text alone, so a tool call stays in it.
        prompt = replace(prompt, reply=replace(reply, calls=()) if reply.tools else reply)
    if fields.do_sample is False or not (fields.do_sample or fields.temperature):
        fields.temperature = 0
    length = len(prompt.ids)
    wanted = fields.max_tokens or call.model.spec.options.max_tokens or DEFAULT_MAX_TOKENS
    if fields.max_length and not fields.max_tokens and (wanted := fields.max_length - length) < 1:
        raise BadRequest(f"max_length is {fields.max_length}, but the prompt has {length} tokens")
    room = room_for_reply(call, length, wanted)
    # These routes have no way to say that a reply was cut short.
    if fields.max_tokens and room < wanted:
        ceiling = call.model.spec.options.max_tokens
        if ceiling and wanted > ceiling:
            raise BadRequest(f"max_tokens is {wanted}, but this model's limit is {ceiling}")
        raise ContextExceeded(
            f"the prompt's {length} tokens and the {wanted} asked for make {length + wanted}, "
            f"but {call.model.name} has a context of {length + room} tokens"
        )
    return replace(prompt, fields=fields, max_tokens=room)
