"""Find a code model's fill-in-the-middle tokens. Nothing but their spelling says which they are."""

from collections.abc import Sequence
from typing import NamedTuple

from ovswap.chat.tokenizer import Tokenizer

_FORMS = "<|fim_{}|>", "<fim_{}>", "<fim-{}>", "<|code_{}|>", "<|{}|>"
_BAR, _SPACE = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_SPELLINGS = (
    *([form.format(part) for part in ("prefix", "suffix", "middle")] for form in _FORMS),
    [f"<{_BAR}fim{_SPACE}{part}{_BAR}>" for part in ("begin", "hole", "end")],
    *([f"{space}<{part}>" for part in ("PRE", "SUF", "MID")] for space in (_SPACE, "")),
    ["[PREFIX]", "[SUFFIX]"],
)
_FILES = "<|file_sep|>", "<file_sep>", "<|file_separator|>", "<filename>"
_ENDS = "<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<EOT>", f"{_SPACE}<EOT>"


class InfillTokens(NamedTuple):
    prefix: int
    suffix: int
    middle: int | None
    """None for a model that takes the suffix first, and then continues the prefix."""
    file: int | None
    ends: tuple[int, ...]


def infill_tokens(tokenizer: Tokenizer) -> InfillTokens | None:
    def known(names: Sequence[str]) -> list[int]:
        return [token for token in map(tokenizer.token_id, names) if token is not None]

    for names in _SPELLINGS:
        if len(found := known(names)) == len(names):
            files = known(_FILES)
            middle, file = found[2] if found[2:] else None, files[0] if files else None
            return InfillTokens(found[0], found[1], middle, file, (*found, *files, *known(_ENDS)))
    return None
