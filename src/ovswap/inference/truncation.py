"""Cut the texts of an embedder or a reranker to the number of tokens that a request names."""

from typing import Any, Literal

from pydantic import Field, field_validator

from ovswap.errors import BadRequest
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
