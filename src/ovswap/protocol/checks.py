"""What the front asks of the sandboxes that handle clients' schemas and grammars."""

import msgspec

from ovswap.protocol.constraints import Constraint
from ovswap.protocol.loading import Load


class _Check(msgspec.Struct, frozen=True, tag=True):
    """Answered by a status of 200, or by 400 and the cause."""


class CheckJson(_Check, frozen=True):
    schema: str
    text: str | None
    """None to check only that the schema is one."""


class TryLlguidance(_Check, frozen=True):
    constraint: Constraint


class TryXgrammar(_Check, frozen=True):
    """xgrammar's work depends on the vocabulary, so this needs the model's own tokenizer."""

    constraint: Constraint
    stop_tokens: tuple[int, ...]
    model: Load
    compiled_folder: str
    """Where a worker keeps the tokenizer's IR, if the model came without one."""


Check = CheckJson | TryLlguidance | TryXgrammar
