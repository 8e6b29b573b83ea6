"""Continue texts or chats, with parameters as transformers names them. By default greedily."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from ovswap.errors import BadRequest, ContextExceeded
from ovswap.inference.chat import build_prompt
from ovswap.inference.output.generation import MAX_SEQUENCES, Generation
from ovswap.inference.prompting.prompts import Prompt, max_new_tokens
from ovswap.inference.prompting.tokenizing import check_tokens, tokenize
from ovswap.inference.request_context import RequestContext, TextContext
from ovswap.inference.requests.conversation import Conversation
from ovswap.inference.requests.sampling import SamplingFields
from ovswap.inference.requests.structured_outputs import CONSTRAINT_FIELDS
from ovswap.inference.requests.validation import validate
from ovswap.protocol.handlers import Postprocess, Postprocessed, Preprocess, Preprocessed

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


def check_count(count: int, limit: int = MAX_SEQUENCES) -> None:
    if not 0 < count <= limit:
        raise BadRequest(f"there are {count} texts; send from 1 to {limit}")


async def start_continuation(
    ctx: RequestContext, instances: Sequence[Instance], parameters: dict[str, Any]
) -> Generation:
    check_count(len(instances))
    ctx.read_cache_fields(parameters, *(own for _, own in instances))
    shared, prompts = validate(_Parameters, parameters, ctx.defaults), []
    ctx = await ctx.with_tokenizer()
    for at, (text, own) in enumerate(instances):
        try:
            fields = shared.model_copy(
                update=validate(_Parameters, own).model_dump(exclude_unset=True)
            )
            prompts.append(await _prompt(ctx, text, own, fields))
        except BadRequest as error:
            raise type(error)(f"instance {at}: {error}", "instances") from None
    return Generation(ctx, prompts, shared, max_tokens=None)


async def continue_with_handler(
    ctx: RequestContext,
    body: bytes,
    parameters: dict[str, Any],
    default_instances: Callable[[], Sequence[Instance]],
) -> bytes | list[str]:
    """Generate between the `preprocess` and `postprocess` of the model's handler, if it has one.
    Gives the handler's JSON, or the texts if there is no `postprocess`."""
    if ctx.model.spec.worker.handler is None:
        generation = await start_continuation(ctx, default_instances(), parameters)
        return [piece.text for piece in await generation.whole()]
    # What `preprocess` keeps is in one worker, so all three steps have to run there.
    async with (
        ctx.runtime.same_worker(ctx.model, ctx.state),
        ctx.runtime.jobs(ctx.model, ctx.state) as jobs,
    ):
        request = jobs.submit(Preprocess(body=body))
        preprocessed = await jobs.next(Preprocessed)
        ctx.state.discard_output()
        prompts = preprocessed.prompts
        instances = default_instances() if prompts is None else [(each, {}) for each in prompts]
        pieces = await (await start_continuation(ctx, instances, parameters)).whole()
        texts, ids = [piece.text for piece in pieces], [piece.ids for piece in pieces]
        if not preprocessed.awaits_postprocess:
            return texts
        jobs.submit(Postprocess(request=request, texts=texts, ids=ids))
        return (await jobs.next(Postprocessed)).reply


async def _prompt(
    ctx: TextContext, text: Text | None, own: dict[str, Any], fields: _Parameters
) -> Prompt:
    if isinstance(text, list):
        check_tokens(ctx, text, "input_ids")
        prompt = Prompt(text)
    elif text is not None:
        ids = await tokenize(ctx, text, add_special_tokens=True)
        prompt = Prompt(ids, echo=text if fields.return_full_text else "")
    elif fields.return_full_text:
        raise BadRequest("return_full_text needs a text, not messages")
    else:
        prompt = await build_prompt(ctx, validate(Conversation, own))
        if prompt.reply and prompt.reply.tools:  # The answer is text alone, so a call stays in it.
            prompt = replace(prompt, reply=replace(prompt.reply, calls=()))
    if fields.do_sample is False or not (fields.do_sample or fields.temperature):
        fields.temperature = 0
    length = len(prompt.ids)
    wanted = fields.max_tokens or ctx.model.spec.options.max_tokens or DEFAULT_MAX_TOKENS
    if fields.max_length and not fields.max_tokens and (wanted := fields.max_length - length) < 1:
        raise BadRequest(f"max_length is {fields.max_length}, but the prompt has {length} tokens")
    allowed = max_new_tokens(ctx, length, wanted)
    # These routes have no way to say that a reply was cut short.
    if fields.max_tokens and allowed < wanted:
        ceiling = ctx.model.spec.options.max_tokens
        if ceiling and wanted > ceiling:
            raise BadRequest(f"max_tokens is {wanted}, but this model's limit is {ceiling}")
        raise ContextExceeded(
            f"the prompt's {length} tokens and the {wanted} asked for make {length + wanted}, "
            f"but {ctx.model.name} has a context of {length + allowed} tokens"
        )
    return replace(prompt, fields=fields, max_tokens=allowed)
