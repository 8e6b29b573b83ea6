"""Infer on tensors. A text model, an embedder or a classifier can take a tensor of strings."""

import contextlib
import math
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from ovswap.errors import BadRequest
from ovswap.inference.classification.classifying import MAX_TEXTS, ClassifyParameters, classify
from ovswap.inference.continuation import (
    Instance,
    check_count,
    continue_with_handler,
    start_continuation,
)
from ovswap.inference.embedding import EmbeddingFields, embed
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.validation import validate
from ovswap.inference.tensor_columns import columns_as_tensors, elements_of
from ovswap.protocol.base import CLASSIFIER_TASKS, TENSOR_TASKS
from ovswap.protocol.byte_strings import join_strings
from ovswap.protocol.tensors import Infer, Inferred, Signature, TensorData, TensorSpec

_TEXT_INPUT = TensorSpec("text_input", "BYTES", [-1])
_TEXT_OUTPUT = TensorSpec("text_output", "BYTES", [-1])
_EMBEDDINGS = "embeddings"


async def signature_of(ctx: RequestContext) -> Signature:
    """Loads nothing. It is empty for a model that `infer` cannot run."""
    if (plan := ctx.model.worker_plan) is None:
        return Signature([], [])
    if plan.facts.model_file:
        return await ctx.runtime.signature(ctx.model)
    return signature_for(plan.facts.task, plan.facts.width)


def signature_for(task: str, width: int) -> Signature:
    match task:
        case "text":
            return Signature([_TEXT_INPUT], [_TEXT_OUTPUT])
        case "embeddings":
            return Signature([_TEXT_INPUT], [TensorSpec(_EMBEDDINGS, "FP32", [-1, width or -1])])
    return Signature([], [])


async def infer(ctx: RequestContext, job: Infer, parameters: dict[str, Any]) -> Inferred:
    task = ctx.require("text", "embeddings", *TENSOR_TASKS)
    if ctx.model.spec.worker.handler and not job.body:
        raise BadRequest(f"{ctx.model.name} has a handler, which takes only JSON over REST")
    if task in CLASSIFIER_TASKS and any(each.datatype == "BYTES" for each in job.inputs):
        return await _classify(ctx, job, parameters)
    if task in TENSOR_TASKS:
        continues = bool(parameters.get("sequence_id") and not parameters.get("sequence_start"))
        job = msgspec.structs.replace(job, continues_sequence=continues)
        inferred = await ctx.run_job(job, Inferred)
        ctx.record.inference_seconds = inferred.seconds
        return inferred
    if task == "text":
        result = await continue_with_handler(ctx, job.body, parameters, lambda: _instances(job))
        if isinstance(result, bytes):
            return Inferred(job=0, outputs=[], buffers=[], reply=result)
        return _text_output(job, result)
    fields = validate(EmbeddingFields, parameters, ctx.defaults)
    rows, _ = await embed(ctx, _texts(job, _EMBEDDINGS), fields)
    return columns_as_tensors(job, {_EMBEDDINGS: rows})


async def infer_in_pieces(
    ctx: RequestContext, job: Infer, parameters: dict[str, Any]
) -> AsyncGenerator[tuple[Inferred, bool], None]:
    """Each piece, and whether it is the last. Only text comes in more than one."""
    if ctx.require("text", "embeddings", *TENSOR_TASKS) != "text" or ctx.model.spec.worker.handler:
        yield await infer(ctx, job, parameters), True
        return
    generation = await start_continuation(ctx, _instances(job), parameters)
    unfinished = count = math.prod(job.inputs[0].shape)
    async with contextlib.aclosing(generation.pieces()) as pieces:
        async for piece in pieces:
            unfinished -= bool(piece.finish)
            texts = [piece.text if at == piece.choice else "" for at in range(count)]
            yield _text_output(job, texts), not unfinished


async def _classify(ctx: RequestContext, job: Infer, parameters: dict[str, Any]) -> Inferred:
    """Each element of the one input is a text or an image file. A row of two texts is a pair."""
    if len(job.inputs) > 1:
        raise BadRequest("expected one input of BYTES, or else the model's own tensors")
    (tensor,), classifier = job.inputs, ctx.facts.classifier
    assert classifier is not None
    check_count(math.prod(tensor.shape), MAX_TEXTS)
    given: list[Any] = elements_of(job, as_text=not classifier.takes_images)
    if tensor.shape[1:] == [2] and not classifier.takes_images:
        given = [given[at : at + 2] for at in range(0, len(given), 2)]
    result = await classify(ctx, given, validate(ClassifyParameters, parameters, ctx.defaults))
    if result.entities is not None:
        found = [msgspec.json.encode(each).decode() for each in result.entities]
        return columns_as_tensors(job, {"entities": found})
    best = [each for (each,) in result.best(1)]
    labels, scores = [each.label for each in best], [each.score for each in best]
    return columns_as_tensors(job, {"label": labels, "score": scores, "probs": result.scores})


def _instances(job: Infer) -> list[Instance]:
    return [(text, {}) for text in _texts(job, _TEXT_OUTPUT.name)]


def _texts(job: Infer, output: str) -> list[str]:
    if [(each.name, each.datatype) for each in job.inputs] != [(_TEXT_INPUT.name, "BYTES")]:
        raise BadRequest("expected one input, text_input (BYTES, shape [-1])")
    if job.outputs.keys() - {output}:
        raise BadRequest(f"the only output is {output}")
    check_count(math.prod(job.inputs[0].shape))
    return elements_of(job, as_text=True)


def _text_output(job: Infer, texts: list[str]) -> Inferred:
    is_json = job.wants_json(_TEXT_OUTPUT.name)
    content = msgspec.json.encode(texts) if is_json else join_strings(map(str.encode, texts))
    shape = [len(texts)] if job.body else job.inputs[0].shape  # A handler chose the prompts.
    output = TensorData(_TEXT_OUTPUT.name, "BYTES", shape, is_json)
    return Inferred(job=0, outputs=[output], buffers=[content])
