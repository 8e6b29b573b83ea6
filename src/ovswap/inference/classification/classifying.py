"""Run a classifier on a request's inputs, and give its outputs their labels."""

import asyncio
import functools
import heapq
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from pydantic import Field

from ovswap.chat.tokenizer import Tokenizer
from ovswap.errors import BadRequest, TooLarge
from ovswap.inference.classification.entities import Aggregation, Entity, Tagged, find_entities
from ovswap.inference.classification.instances import Text, read_image, read_text
from ovswap.inference.prompting.tokenizing import run_tokenizer
from ovswap.inference.request_context import RequestContext
from ovswap.inference.token_rows import make_rows, special_tokens_around
from ovswap.inference.truncation import TruncateOrRefuse, check_lengths
from ovswap.protocol.classification import Activation, Classify
from ovswap.protocol.retrieval import Encoded, TokenRow
from ovswap.store.classifiers import ClassifierFacts

MAX_TEXTS, MAX_IMAGES = 10_000, 256
_MAX_SCORES = 1 << 21
_MAX_IMAGE_BYTES = 256 << 20


class ClassifyParameters(TruncateOrRefuse):
    """With the names that transformers' pipelines and vLLM give them."""

    synonyms = TruncateOrRefuse.synonyms | {
        "truncation": "truncate",
        "max_length": "truncate_prompt_tokens",
        "activation": "use_activation",
        "softmax": "use_activation",
    }
    unsupported = {"stride": (), "candidate_labels": (), "ignore_labels": (["O"],)}

    top_k: int | None = Field(None, ge=1)
    function_to_apply: Activation | None = None
    use_activation: bool = True
    aggregation_strategy: Aggregation = "simple"
    add_special_tokens: Literal[True] = True

    @classmethod
    def translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A request's `function_to_apply` overrules `use_activation` in the model's defaults."""
        return {"use_activation": True} | fields if "function_to_apply" in fields else fields


class Label(msgspec.Struct):
    label: str
    score: float


@dataclass(frozen=True)
class Classified:
    """A classifier's answer for each input, or an entity finder's."""

    labels: tuple[str, ...]
    scores: list[list[float]]
    entities: list[list[Entity]] | None
    tokens: int

    def best(self, count: int) -> list[list[Label]]:
        ranked = (heapq.nlargest(count, range(len(row)), row.__getitem__) for row in self.scores)
        return [
            [Label(self.labels[at], row[at]) for at in places]
            for row, places in zip(self.scores, ranked, strict=True)
        ]


async def classify(
    ctx: RequestContext, instances: list[Any], asked: ClassifyParameters
) -> Classified:
    classifier = ctx.facts.classifier
    assert classifier is not None
    _check_count(len(instances), classifier)
    activation = asked.function_to_apply or classifier.activation
    activation = activation if asked.use_activation else "none"
    if classifier.takes_images:
        job = Classify(inputs=[*await _images(ctx, instances)], activation=activation)
        return Classified(classifier.labels, (await ctx.run_job(job, Encoded)).rows, None, 0)
    texts = [read_text(at, each) for at, each in enumerate(instances)]
    tokenizer = await ctx.runtime.tokenizer(ctx.model)
    rows = await _token_rows(ctx, tokenizer, texts, asked)
    job = Classify(inputs=[*rows], activation=activation)
    outputs, tokens = (await ctx.run_job(job, Encoded)).rows, sum(map(len, rows))
    if ctx.facts.task != "entities":
        return Classified(classifier.labels, outputs, None, tokens)
    entities = []
    for (text, _), output in zip(texts, outputs, strict=True):
        find = functools.partial(_entities, tokenizer, classifier, text, output, asked)
        entities.append(await run_tokenizer(len(text), find))
        await asyncio.sleep(0)  # Thousands of short texts would hold up other requests.
    return Classified(classifier.labels, [], entities, tokens)


def _check_count(count: int, classifier: ClassifierFacts) -> None:
    limit = MAX_IMAGES if classifier.takes_images else MAX_TEXTS
    limit = min(limit, max(1, _MAX_SCORES // len(classifier.labels)))
    if not 0 < count <= limit:
        raise BadRequest(f"there are {count} inputs; send from 1 to {limit}", "input")


async def _images(ctx: RequestContext, instances: list[Any]) -> list[bytes]:
    images: list[bytes] = []
    for at, each in enumerate(instances):
        images.append(await read_image(ctx, at, each))
        if sum(map(len, images)) > _MAX_IMAGE_BYTES:  # Addresses get past the body's limit.
            raise TooLarge(f"the images are larger than {_MAX_IMAGE_BYTES >> 20} MiB together")
    return images


async def _token_rows(
    ctx: RequestContext, tokenizer: Tokenizer, texts: list[Text], asked: ClassifyParameters
) -> list[TokenRow]:
    if ctx.facts.task == "entities" and any(pair for _, pair in texts):
        raise BadRequest(f"{ctx.model.name} finds entities in one text, not in a pair", "input")
    cut_at = asked.cut_at(ctx)

    def rows_of(batch: list[str]) -> list[list[TokenRow]]:
        return [[TokenRow.of(ids)] for ids in tokenizer.encode_each(batch)]

    encoded = iter(await make_rows([part for text in texts for part in text if part], rows_of))
    layouts = {pair: special_tokens_around(tokenizer, pair=pair) for pair in (False, True)}
    rows = []
    for at, text in enumerate(texts):
        parts, (gaps, types) = [next(encoded)[0] for part in text if part], layouts[bool(text.pair)]
        if not all(parts):
            raise BadRequest(f"input {at} has nothing that {ctx.model.name} can read", "input")
        if cut_at:
            room = max(len(parts), cut_at - sum(map(len, gaps)))
            parts = (
                [*asked.cut_pair(parts[0], parts[1], room)]
                if text.pair
                else [asked.cut(parts[0], room)]
            )
        row = gaps[0]
        for part, token_type, gap in zip(parts, types, gaps[1:], strict=True):
            row += TokenRow(part.ids, bytes([token_type]) * len(part)) + gap
        rows.append(row)
    check_lengths(ctx, rows)
    return rows


def _entities(
    tokenizer: Tokenizer,
    classifier: ClassifierFacts,
    text: str,
    output: list[float],
    asked: ClassifyParameters,
) -> list[Entity]:
    (opening, closing), _ = special_tokens_around(tokenizer, pair=False)
    output = output[2 * len(opening) : len(output) - 2 * len(closing)]
    spans, read = tokenizer.spans(text), len(output) // 2  # The text may have been truncated.
    spans = spans[:read] if asked.truncation_side == "right" else spans[-read:]
    tokens = [
        Tagged(*span, classifier.labels[int(label)], score)
        for span, label, score in zip(spans, output[::2], output[1::2], strict=True)
    ]
    return find_entities(text, tokens, asked.aggregation_strategy)
