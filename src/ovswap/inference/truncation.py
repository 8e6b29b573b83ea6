"""Cut the texts of an embedder, a reranker or a classifier to the tokens that it may read."""

from typing import Any, Literal

from pydantic import Field, field_validator

from ovswap.errors import BadRequest, ContextExceeded
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.validation import Body
from ovswap.protocol.retrieval import TokenRow


class TruncationFields(Body):
    """vLLM's fields. The special tokens count towards the limit, and are never cut."""

    synonyms = {"truncation_direction": "truncation_side"}

    truncate_prompt_tokens: int = Field(0, ge=-1)
    """-1 stands for the model's context, and 0 for no limit."""
    truncation_side: Literal["left", "right"] = "right"

    @field_validator("truncation_side", mode="before")
    @classmethod
    def _in_any_case(cls, side: Any) -> Any:
        return (side.lower() or "right") if isinstance(side, str) else side

    def token_limit(self, context_length: int) -> int | None:
        if (asked := self.truncate_prompt_tokens) > context_length:
            raise BadRequest(
                f"truncate_prompt_tokens is {asked}, but the model reads {context_length}",
                "truncate_prompt_tokens",
            )
        return context_length if asked == -1 else asked or None

    def cut(self, row: TokenRow, length: int) -> TokenRow:
        return row[:length] if self.truncation_side == "right" else row[max(0, len(row) - length) :]

    def cut_pair(self, query: TokenRow, document: TokenRow, length: int) -> tuple[TokenRow, ...]:
        """The longer one is cut first, as transformers does it."""
        shorter = min(len(query), len(document), length // 2)
        for_query = shorter if len(query) <= len(document) else length - shorter
        return self.cut(query, for_query), self.cut(document, length - for_query)


class TruncateOrRefuse(TruncationFields):
    """For a model that reads each text in one piece. None means what its config says."""

    truncate: bool | None = None

    def cut_at(self, ctx: RequestContext) -> int | None:
        """None if a text that is too long is to be refused."""
        context = ctx.plan.context_length
        if limit := self.token_limit(context):
            return limit
        truncate = ctx.model.spec.options.truncate if self.truncate is None else self.truncate
        return min(context, ctx.facts.sentence.trained_length or context) if truncate else None


def check_lengths(ctx: RequestContext, rows: list[TokenRow]) -> None:
    limit = ctx.plan.context_length
    for at, row in enumerate(rows):
        if len(row) > limit:
            raise ContextExceeded(
                f"input {at} has {len(row)} tokens, but {ctx.model.name} reads {limit}; "
                "shorten it, or set truncate to true in the request or in the model's config",
                "input",
            )
        if not row:
            raise BadRequest(f"input {at} is empty", "input")
