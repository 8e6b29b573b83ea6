"""Score documents against a query, for every dialect."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ovswap.chat.tokenizer import Tokenizer
from ovswap.errors import BadRequest, ContextExceeded, ModelUnavailable
from ovswap.inference.request_context import TextContext
from ovswap.inference.rerank_prompts import RerankPrompt, prompt_of
from ovswap.inference.token_rows import make_rows, special_tokens_around
from ovswap.inference.truncation import TruncationFields
from ovswap.protocol.retrieval import Encode, Encoded, TokenRow
from ovswap.store.retrieval import check_retrieval


class _Pair(NamedTuple):
    """A query and a document of any length, with the tokens that the model needs around them."""

    opening: TokenRow
    query: TokenRow
    middle: TokenRow
    document: TokenRow
    closing: TokenRow

    def capacity(self, limit: int) -> int:
        """How many of `limit` tokens are left for the query and the document."""
        return limit - len(self.opening) - len(self.middle) - len(self.closing)

    def cut(self, limit: int, fields: TruncationFields) -> "_Pair":
        query, document = fields.cut_pair(self.query, self.document, max(0, self.capacity(limit)))
        return self._replace(query=query, document=document)

    def rows(self, limit: int) -> list[TokenRow]:
        """If they do not fit, the query is cut first, to no less than half of the space. Then the
        document is read in chunks."""
        capacity = self.capacity(limit)
        if capacity < 2:
            raise ContextExceeded(
                f"the model reads {limit} tokens, and its prompt alone has {limit - capacity}",
                "query",
            )
        query = self.query[: max(capacity // 2, capacity - len(self.document))]
        head, step = self.opening + query + self.middle, max(1, capacity - len(query))
        starts = range(0, len(self.document) or 1, step)
        return [head + self.document[start : start + step] + self.closing for start in starts]


_Pairing = Callable[[list[str]], list[_Pair]]


async def score_documents(
    ctx: TextContext,
    query: str,
    documents: list[str],
    truncation: TruncationFields,
    *,
    instruction: str | None = None,
    max_document_tokens: int | None = None,
    max_document_chunks: int | None = None,
) -> tuple[list[float], int]:
    """The scores, and how many tokens were read. A document that is too long is scored in chunks,
    and gets its best chunk's score."""
    check_retrieval(ctx.model.spec.worker.options, ctx.facts)
    if prompt := await prompt_of(ctx, instruction):
        pairs_of = _in_prompt(ctx.tokenizer, prompt, query)
    elif instruction:
        raise BadRequest(f"{ctx.model.name} takes no instruction; leave it out", "instruction")
    else:
        pairs_of = await _between_special_tokens(ctx, query)
    cut_at = truncation.token_limit(ctx.plan.context_length)
    if truncation.truncation_side == "left" and not cut_at:
        raise BadRequest("to cut from the left, set truncate_prompt_tokens", "truncation_side")

    def rows_of(batch: list[str]) -> list[list[TokenRow]]:
        pairs = (p._replace(document=p.document[:max_document_tokens]) for p in pairs_of(batch))
        cut = (pair.cut(cut_at, truncation) if cut_at else pair for pair in pairs)
        return [pair.rows(cut_at or ctx.plan.context_length)[:max_document_chunks] for pair in cut]

    repeated = len(query) + sum(map(len, prompt)) if prompt else 0
    chunked = await make_rows(documents, rows_of, repeated=repeated)
    rows = [row for chunks in chunked for row in chunks]
    if not all(rows):
        raise BadRequest("the query has no tokens, and nor has one of the documents", "query")
    if len(rows) > (max_chunks := ctx.model.spec.options.max_chunks):
        raise BadRequest(
            f"the documents make {len(rows)} chunks; the most is {max_chunks}", "documents"
        )
    job = Encode(rows=rows, answers=_answers(ctx))
    scores = (score for (score,) in (await ctx.run_job(job, Encoded)).rows)
    return [max(next(scores) for _ in chunks) for chunks in chunked], sum(map(len, rows))


async def _between_special_tokens(ctx: TextContext, query: str) -> _Pairing:
    sentence, tokenizer = ctx.facts.sentence, ctx.tokenizer
    (opening, middle, closing), types = special_tokens_around(tokenizer, pair=True)

    def encoded(token_type: int, texts: list[str]) -> list[TokenRow]:
        texts = [text.lower() for text in texts] if sentence.lowercases else texts
        return [TokenRow.of(ids, token_type) for ids in tokenizer.encode_each(texts)]

    ((asked,),) = await make_rows(
        [sentence.default_prompt + query], lambda texts: [encoded(types[0], texts)]
    )
    return lambda documents: [
        _Pair(opening, asked, middle, each, closing) for each in encoded(types[1], documents)
    ]


def _in_prompt(tokenizer: Tokenizer, prompt: RerankPrompt, query: str) -> _Pairing:
    """A token can span two parts, so the text is tokenized whole and divided afterwards."""

    @functools.lru_cache(maxsize=8)
    def count(text: str) -> int:  # A last space becomes part of the next word's token.
        return len(tokenizer.encode(text.rstrip(" "), add_special_tokens=False))

    def pair_with(document: str) -> _Pair:
        parts = prompt.around(query, document)
        row = TokenRow.of(tokenizer.encode("".join(parts), add_special_tokens=False))
        start, right = count(parts.opening), count("".join(parts[:3]))
        left, end = right - count(parts.middle), len(row) - count(parts.closing)
        start, left, right, end = sorted((start, left, right, end))
        return _Pair(row[:start], row[start:left], row[left:right], row[right:end], row[end:])

    return lambda documents: list(map(pair_with, documents))


def _answers(ctx: TextContext) -> tuple[int, ...]:
    facts, tokenizer = ctx.facts, ctx.tokenizer
    no, yes = tokenizer.token_id("no"), tokenizer.token_id("yes")
    answers = facts.sentence.answer_ids or (() if no is None or yes is None else (no, yes))
    if facts.is_language_model and not answers:
        raise ModelUnavailable(f"{ctx.model.name} has no tokens for the answers yes and no")
    return answers
