"""Turn texts into the rows of tokens that embedders and rerankers read."""

import functools
from collections.abc import Callable

from ovswap.chat.tokenizer import Tokenizer
from ovswap.errors import TooLarge
from ovswap.inference.prompting.tokenizing import SLICE, run_tokenizer
from ovswap.protocol.retrieval import TokenRow

_MAX_CHARACTERS = 1_000_000
_MAX_TOKENS = 1 << 24
_MAX_REPEATED_CHARACTERS = 4 * _MAX_TOKENS


def special_tokens_around(tokenizer: Tokenizer, *, pair: bool) -> tuple[list[TokenRow], list[int]]:
    """The tokens before, between and after the texts, and each text's token type."""
    gaps, text_types = [TokenRow.of([])], []
    for token, token_type in tokenizer.layout(pair=pair):
        if token is None:
            gaps.append(TokenRow.of([]))
            text_types.append(token_type)
        else:
            gaps[-1] += TokenRow.of([token], token_type)
    return gaps, text_types


async def make_rows(
    texts: list[str], rows_of: Callable[[list[str]], list[list[TokenRow]]], *, repeated: int = 0
) -> list[list[TokenRow]]:
    """Each text's rows, made a few texts at a time. `repeated` is how many more characters are
    tokenized with each text."""
    if (longest := max(map(len, texts))) > _MAX_CHARACTERS:
        raise TooLarge(f"a text has {longest:,} characters; the most is {_MAX_CHARACTERS:,}")
    too_many = TooLarge(f"the texts make more than {_MAX_TOKENS:,} tokens; send fewer at a time")
    if repeated * len(texts) > _MAX_REPEATED_CHARACTERS:
        raise too_many
    made: list[list[TokenRow]] = []
    step, tokens = max(1, SLICE // (longest + repeated + 1)), 0
    for batch in (texts[start : start + step] for start in range(0, len(texts), step)):
        size = sum(map(len, batch)) + (repeated + 1) * len(batch)
        made += await run_tokenizer(size, functools.partial(rows_of, batch))
        tokens += sum(len(row) for rows in made[-len(batch) :] for row in rows)
        if tokens > _MAX_TOKENS:
            raise too_many
    return made
