"""POST /v1/embeddings, /v1/rerank and /v1/tokenize"""

import base64
import struct
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field
from starlette.responses import Response

from ovswap.api.http.replies import json_reply
from ovswap.api.openai.envelope import envelope
from ovswap.errors import TooLarge
from ovswap.inference.embedding import MAX_TEXTS, EmbeddingFields, embed
from ovswap.inference.prompting.tokenizing import tokenize
from ovswap.inference.request_context import RequestContext, TextContext
from ovswap.inference.requests.validation import Body
from ovswap.inference.reranking import score_documents
from ovswap.inference.truncation import TruncationFields

_MAX_TOKENIZED = 1 << 24

Texts = Annotated[list[str], Field(min_length=1, max_length=MAX_TEXTS)]


class EmbeddingRequest(EmbeddingFields):
    synonyms = {
        **EmbeddingFields.synonyms,
        "output_dimension": "dimensions",
        "truncation": "truncate",
    }
    unsupported = {
        "embd_normalize": (2,),
        "output_dtype": ("float",),
        "embed_dtype": ("float32",),
        "embedding_types": (["float"],),
    }

    model: str
    input: str | Texts
    encoding_format: Literal["float", "base64"] = "float"
    add_special_tokens: Literal[True] = True

    @pydantic.field_validator("input", mode="before")
    @classmethod
    def _refuse_token_ids(cls, given: Any) -> Any:
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise ValueError(
                "send text, since token ids from another tokenizer mean nothing to this model "
                "(in LangChain, set check_embedding_ctx_length=False)"
            )
        return given


async def embed_as_asked(
    ctx: RequestContext, body: EmbeddingRequest
) -> tuple[list[list[float]], int]:
    return await embed(ctx, [body.input] if isinstance(body.input, str) else body.input, body)


async def embeddings(ctx: RequestContext, body: EmbeddingRequest) -> Response:
    vectors, tokens = await embed_as_asked(ctx, body)
    data = []
    for index, vector in enumerate(vectors):
        embedding: object = vector
        if body.encoding_format == "base64":
            embedding = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), tokens)
    return json_reply({"object": "list", "model": ctx.model_name, "data": data, "usage": usage})


class Document(Body):
    text: str


class RerankRequest(TruncationFields):
    """With `texts` in place of `documents`, the reply has Text Embeddings Inference's form."""

    synonyms = {
        **TruncationFields.synonyms,
        "texts": "documents",
        "return_text": "return_documents",
        "top_k": "top_n",
    }
    unsupported = {"raw_scores": (), "rank_fields": (["text"],)}

    model: str
    query: str = Field(min_length=1)
    documents: list[str | Document] = Field(min_length=1, max_length=MAX_TEXTS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    instruction: str | None = Field(None, max_length=100_000)
    max_tokens_per_doc: int | None = Field(None, ge=0)
    max_chunks_per_doc: int | None = Field(None, ge=0)
    texts: list[Any] | None = None


async def rerank(ctx: TextContext, body: RerankRequest) -> Response:
    documents = [each if isinstance(each, str) else each.text for each in body.documents]
    scores, tokens = await score_documents(
        ctx,
        body.query,
        documents,
        body,
        instruction=body.instruction,
        max_document_tokens=body.max_tokens_per_doc or None,
        max_document_chunks=body.max_chunks_per_doc or None,
    )
    ranked = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
    shown = [{"text": each} if body.return_documents else {} for each in documents]
    if body.texts is not None:
        return json_reply([{"index": at, "score": scores[at], **shown[at]} for at in ranked])
    results = [
        {"index": at, "relevance_score": scores[at]}
        | ({"document": shown[at]} if shown[at] else {})
        for at in ranked
    ]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), tokens)
    return json_reply({**envelope("rerank", "list", ctx), "results": results, "usage": usage})


class TokenizeRequest(Body):
    model: str
    text: str | Texts = Field(validation_alias=pydantic.AliasChoices("text", "prompt", "content"))
    max_length: int | None = Field(None, ge=1, le=1 << 20)
    pad_to_max_length: bool = False
    padding_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True


async def tokenize_text(ctx: TextContext, body: TokenizeRequest) -> Response:
    texts = [body.text] if isinstance(body.text, str) else body.text
    width = (body.max_length or 0) if body.pad_to_max_length else 0
    if max(width * len(texts), sum(map(len, texts))) > _MAX_TOKENIZED:
        raise TooLarge(f"the texts, or their padding, are longer than {_MAX_TOKENIZED:,}")
    pad = ctx.tokenizer.token_id(ctx.facts.special_tokens.get("pad_token", "")) or 0
    rows = []
    for text in texts:
        ids = await tokenize(ctx, text, add_special_tokens=body.add_special_tokens)
        ids = ids[: body.max_length]
        padding = [pad] * (width - len(ids))
        rows.append(padding + ids if body.padding_side == "left" else ids + padding)
    return json_reply({"tokens": rows[0] if isinstance(body.text, str) else rows})
