"""Check a prompt against the model's context, without waking the model."""

from ovswap.errors import BadRequest, ContextExceeded
from ovswap.inference.request_context import RequestContext
from ovswap.runtime.planning.engine_choice import context_limit


def room_for_reply(call: RequestContext, prompt_tokens: int, wanted: int | None) -> int:
    """How many tokens to generate at most. What the request wants is only a ceiling."""
    worker_plan = call.model.usable()
    if not prompt_tokens:
        raise BadRequest("the prompt is empty", "prompt")
    if prompt_tokens > worker_plan.longest_prompt:
        raise too_long(call, prompt_tokens)
    limits = wanted, call.model.spec.options.max_tokens, worker_plan.context_length - prompt_tokens
    return min(filter(None, limits))


def too_long(call: RequestContext, prompt_tokens: int, *, or_more: bool = False) -> ContextExceeded:
    """Agents shorten their history when they see Anthropic's or OpenAI's words for this."""
    worker_plan = call.model.usable()
    context, facts, why = worker_plan.context_length, worker_plan.facts, ""
    if context == worker_plan.context_cap:
        why = " (its contextLength)"
    elif context == context_limit(facts, worker_plan.load.engine) < facts.context_length:
        why = " (only the paged and stateful engines can follow its LongRoPE scaling past that)"
    elif context < facts.context_length:
        why = f" (its KV cache holds no more of the model's {facts.context_length})"
    return ContextExceeded(
        f"prompt is too long: {prompt_tokens} tokens > {worker_plan.longest_prompt} maximum"
        f"{', and the rest was not counted' * or_more}. "
        f"This model's maximum context length is {context} tokens{why}"
    )
