"""Embed texts, for every dialect."""

import math
from collections.abc import Mapping

from ovswap.errors import BadRequest, ContextExceeded
from ovswap.inference.request_context import RequestContext
from ovswap.inference.token_rows import make_rows, special_tokens_around
from ovswap.protocol.retrieval import Encode, Encoded, TokenRow
from ovswap.store.retrieval import check_retrieval, pooling_of

MAX_TEXTS = 10_000

_QUERY = ("query", "search_query", "retrieval.query")
_DOCUMENT = ("document", "passage", "corpus", "search_document", "retrieval.passage")
_OTHER_INPUT_TYPES = ("classification", "clustering")


async def embed(
    ctx: RequestContext,
    texts: list[str],
    *,
    truncate: bool | None = None,
    dimensions: int | None = None,
    normalize: bool | None = None,
    prompt_name: str | None = None,
    input_type: str | None = None,
) -> tuple[list[list[float]], int]:
    """The vectors, and how many tokens were read."""
    facts, spec = ctx.facts, ctx.model.spec
    if dimensions and facts.width and dimensions > facts.width:
        raise BadRequest(
            f"dimensions is {dimensions}, but the model has {facts.width}", "dimensions"
        )
    check_retrieval(spec.worker.options, facts)
    pooling, sentence = pooling_of(spec.worker.options, facts), facts.sentence
    prompt = _choose_prompt(ctx, prompt_name, input_type)
    tokenizer = await ctx.runtime.tokenizer(ctx.model)
    truncate = spec.options.truncate if truncate is None else truncate
    limit = ctx.plan.context_length
    limit = min(limit, sentence.trained_length or limit) if truncate else limit
    (opening, closing), (token_type,) = special_tokens_around(tokenizer, pair=False)
    capacity = max(1, limit - len(opening) - len(closing))

    def ids_of(batch: list[str]) -> list[list[int]]:
        prompted = [prompt + text for text in batch]
        return tokenizer.encode_each(
            [text.lower() for text in prompted] if sentence.lowercases else prompted
        )

    def rows_of(batch: list[str]) -> list[list[TokenRow]]:
        kept = capacity if truncate else None
        return [[opening + TokenRow.of(ids[:kept], token_type) + closing] for ids in ids_of(batch)]

    rows = [row for (row,) in await make_rows(texts, rows_of, repeated=len(prompt))]
    for index, row in enumerate(rows):
        if len(row) > limit:
            raise ContextExceeded(
                f"input {index} has {len(row)} tokens, but {ctx.model.name} reads {limit}; "
                "shorten it, or set truncate to true in the request or in the model's config",
                "input",
            )
        if not row:
            raise BadRequest(f"input {index} is empty", "input")
    unpooled = len(opening) + len(ids_of([""])[0]) if prompt and not sentence.pools_prompt else 0
    if unpooled and pooling is None:
        raise BadRequest(
            f"{ctx.model.name} must leave its prompt out of the pooling, which its graph cannot",
            "prompt_name",
        )
    job = Encode(rows=rows, pooling=pooling, unpooled_tokens=unpooled)
    vectors = [vector[:dimensions] for vector in (await ctx.run_job(job, Encoded)).rows]
    normalize = spec.options.normalize if normalize is None else normalize
    return list(map(normalized, vectors)) if normalize else vectors, sum(map(len, rows))


def normalized(vector: list[float]) -> list[float]:
    norm = math.hypot(*vector) or 1
    return [value / norm for value in vector]


def _choose_prompt(ctx: RequestContext, prompt_name: str | None, input_type: str | None) -> str:
    sentence = ctx.facts.sentence
    if prompt_name:
        field, prompt = "prompt_name", sentence.prompts.get(prompt_name)
    elif input_type:
        field = "input_type"
        prompt = _prompt_for(input_type.lower(), sentence.prompts, sentence.default_prompt)
    else:
        return sentence.default_prompt
    if prompt is None:
        names = ", ".join(sentence.prompts)
        raise BadRequest(
            f"{ctx.model.name} has no prompt for this {field}; "
            + (f"set prompt_name to one of {names}" if names else "its files name no prompts"),
            field,
        )
    return prompt


def _prompt_for(input_type: str, prompts: Mapping[str, str], default: str) -> str | None:
    """The prompt for an `input_type`, or None to refuse it. Some clients always send a type, so
    a model with no prompt for a well-known one accepts it."""
    by_name = {name.lower(): text for name, text in prompts.items()}
    kind = next((names for names in (_QUERY, _DOCUMENT) if input_type in names), ())
    if prompt := next(filter(None, map(by_name.get, (input_type, *kind))), None):
        return prompt
    if kind == _QUERY and any(text for name, text in by_name.items() if "query" in name):
        return None  # It has prompts for several kinds of query, and we cannot choose.
    if kind or input_type in by_name:
        return ""
    return default if input_type in _OTHER_INPUT_TYPES else None
