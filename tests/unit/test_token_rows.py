"""Rows are put together as the tokenizer's own post-processor would."""

import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, processors

from ovswap.chat.tokenizer import Tokenizer
from ovswap.inference.token_rows import special_tokens_around
from ovswap.protocol.retrieval import TokenRow

WORDS = ["<s>", "</s>", "<unk>", "tea", "oak"]
TEMPLATE = processors.TemplateProcessing(
    "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 1)]
)


@pytest.mark.parametrize(
    "processor",
    [
        None,
        TEMPLATE,
        processors.Sequence([processors.ByteLevel(), TEMPLATE]),
        processors.BertProcessing(("</s>", 1), ("<s>", 0)),
        processors.RobertaProcessing(("</s>", 1), ("<s>", 0)),
    ],
)
@pytest.mark.parametrize("texts", [["tea oak"], ["tea oak", "oak oak tea"]])
def test_special_tokens_and_types_are_the_tokenizers(processor, texts):
    reference = tokenizers.Tokenizer(
        models.WordLevel(dict(zip(WORDS, range(5), strict=True)), "<unk>")
    )
    reference.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if processor:
        reference.post_processor = processor
    tokenizer = Tokenizer(reference.to_str().encode())
    (row, *gaps), types = special_tokens_around(tokenizer, pair=len(texts) == 2)
    for ids, token_type, gap in zip(tokenizer.encode_each(texts), types, gaps, strict=True):
        row += TokenRow.of(ids, token_type) + gap
    expected = reference.encode(*texts)
    assert row == TokenRow(TokenRow.of(expected.ids).ids, bytes(expected.type_ids))
