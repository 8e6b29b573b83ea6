"""Embed texts, for every dialect."""

import math

from pydantic import Field

from ovswap.errors import BadRequest, ContextExceeded
from ovswap.inference.embedding_prompts import PromptFields, choose_prompt
from ovswap.inference.request_context import RequestContext
from ovswap.inference.token_rows import make_rows, special_tokens_around
from ovswap.inference.truncation import TruncateOrRefuse, check_lengths
from ovswap.protocol.retrieval import Encode, Encoded, TokenRow
from ovswap.store.retrieval import check_retrieval, pooling_of

MAX_TEXTS = 10_000


class EmbeddingFields(PromptFields, TruncateOrRefuse):
    """How to embed, in any dialect. None means what the model's config says."""

    synonyms = TruncateOrRefuse.synonyms

    dimensions: int | None = Field(None, ge=1)
    normalize: bool | None = None


async def embed(
    ctx: RequestContext, texts: list[str], fields: EmbeddingFields
) -> tuple[list[list[float]], int]:
    """The vectors, and how many tokens were read."""
    facts, spec, dimensions = ctx.facts, ctx.model.spec, fields.dimensions
    check_retrieval(spec.worker.options, facts)
    if dimensions and facts.width and dimensions > facts.width:
        raise BadRequest(
            f"dimensions is {dimensions}, but the model has {facts.width}", "dimensions"
        )
    pooling, sentence = pooling_of(spec.worker.options, facts), facts.sentence
    prompt, cut_at = choose_prompt(ctx, fields, texts), fields.cut_at(ctx)
    tokenizer = await ctx.runtime.tokenizer(ctx.model)
    (opening, closing), (token_type,) = special_tokens_around(tokenizer, pair=False)

    def ids_of(batch: list[str]) -> list[list[int]]:
        prompted = [prompt + text for text in batch]
        return tokenizer.encode_each(
            [text.lower() for text in prompted] if sentence.lowercases else prompted
        )

    (prompt_ids,) = ids_of([""])

    def row_of(ids: list[int]) -> TokenRow:
        row = opening + TokenRow.of(ids, token_type)
        if cut_at is None or len(row) + len(closing) <= cut_at:
            return row + closing
        # The prompt is never cut. Its last token may have merged with the text's first.
        head = len(opening) + sum(a == b for a, b in zip(prompt_ids, ids, strict=False))
        if (room := cut_at - head - len(closing)) < 1:
            raise ContextExceeded(
                f"cut to {cut_at} tokens, a text would be only its prompt and special tokens",
                "truncate_prompt_tokens" if fields.truncate_prompt_tokens else "input",
            )
        return row[:head] + fields.cut(row[head:], room) + closing

    made = await make_rows(
        texts, lambda batch: [[row_of(ids)] for ids in ids_of(batch)], repeated=len(prompt)
    )
    rows = [row for (row,) in made]
    check_lengths(ctx, rows)
    unpooled = len(opening) + len(prompt_ids) if prompt and not sentence.pools_prompt else 0
    if unpooled and pooling is None:
        raise BadRequest(
            f"{ctx.model.name} must leave its prompt out of the pooling, which its graph cannot",
            "prompt_name",
        )
    job = Encode(rows=rows, pooling=pooling, unpooled_tokens=unpooled)
    vectors = [vector[:dimensions] for vector in (await ctx.run_job(job, Encoded)).rows]
    normalize = spec.options.normalize if fields.normalize is None else fields.normalize
    return list(map(normalized, vectors)) if normalize else vectors, sum(map(len, rows))


def normalized(vector: list[float]) -> list[float]:
    norm = math.hypot(*vector) or 1
    return [value / norm for value in vector]
