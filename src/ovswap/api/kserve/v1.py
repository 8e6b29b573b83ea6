"""KServe's v1 protocol, which is TensorFlow Serving's REST API."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
from fastapi import APIRouter
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from ovswap.api.http.bodies import as_utf8_json, decode_json, parse_json, read_content
from ovswap.api.http.replies import json_reply
from ovswap.api.http.route_docs import RouteDoc
from ovswap.api.kserve.targets import add_inference_route
from ovswap.api.kserve.tensor_bodies import check_tensor_json, parameters_in
from ovswap.errors import BadRequest
from ovswap.inference.classification.classifying import ClassifyParameters, classify
from ovswap.inference.continuation import check_count, continue_with_handler
from ovswap.inference.embedding import MAX_TEXTS, EmbeddingFields, embed
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.validation import Body, validate
from ovswap.inference.tensors import infer
from ovswap.protocol.base import CLASSIFIER_TASKS, TENSOR_TASKS
from ovswap.protocol.tensors import Infer

_NUMBERS_FIRST = re.compile(rb'[\s\[]*(\{\s*"[^"]*"\s*:\s*\[[\s\[]*)?([-\d]|true|false)')
"""Tells a classifier's raw tensors, with or without their names, from its texts and images."""


# Only for the OpenAPI document, since the data is left unparsed.
class PredictRequest(Body):
    """Give either instances or inputs."""

    instances: list[Any] = Field([], examples=[[{"text": "The capital of France is"}]])
    inputs: Any = None
    parameters: dict[str, Any] = Field({}, examples=[{"max_new_tokens": 16}])


class _Unparsed(msgspec.Struct):
    instances: msgspec.Raw = msgspec.Raw()
    inputs: msgspec.Raw = msgspec.Raw()


async def predict(request: Request, ctx: RequestContext) -> Response:
    task = ctx.require("text", "embeddings", *TENSOR_TASKS)
    content = await read_content(request)
    check_tensor_json(content, len(content))
    if ctx.model.spec.worker.handler:  # Its worker parses the body again.
        content = as_utf8_json(content)
    body = decode_json(content, _Unparsed)
    is_rows, is_handled = not body.inputs, ctx.model.spec.worker.handler is not None
    if bool(body.instances) == bool(body.inputs) and not is_handled:
        raise BadRequest("the body needs either 'instances' or 'inputs'", "instances")
    key = "predictions" if is_rows else "outputs"
    has_numbers = _NUMBERS_FIRST.match(memoryview(body.instances or body.inputs))
    if task == "tensors" or (task in CLASSIFIER_TASKS and has_numbers):
        job = Infer(
            form="rows" if is_rows else "columns",
            buffers=[memoryview(body.instances or body.inputs or b"[]")],
            body=content if is_handled else b"",
        )
        result = await infer(ctx, job, {})
        return json_reply(
            msgspec.Raw(result.reply) if result.reply else {key: msgspec.Raw(result.buffers[0])}
        )
    fields = parse_json(content)
    if task in CLASSIFIER_TASKS:
        given = fields["instances" if is_rows else "inputs"]
        return json_reply({key: await _labels(ctx, given, parameters_in(fields))})

    def instances() -> Iterable[tuple[int, Any]]:
        if not isinstance(given := fields.get("instances" if is_rows else "inputs"), list):
            raise BadRequest('instances should be a list, such as [{"text": "..."}]', "instances")
        check_count(len(given), MAX_TEXTS)
        return enumerate(given)

    if task == "embeddings":
        how = validate(EmbeddingFields, parameters_in(fields), ctx.defaults)
        vectors, _ = await embed(ctx, [_text_to_embed(*each) for each in instances()], how)
        return json_reply({key: vectors})
    texts = await continue_with_handler(
        ctx, content, parameters_in(fields), lambda: [_prompt(*each) for each in instances()]
    )
    if isinstance(texts, bytes):
        return json_reply(msgspec.Raw(texts))
    return json_reply({key: [{"text": text} for text in texts]})


async def _labels(ctx: RequestContext, given: Any, parameters: dict[str, Any]) -> list[Any]:
    if isinstance(given, dict) and len(given) == 1:  # A column, under its name.
        (column,) = given.values()
        given = column if isinstance(column, list) else given
    asked = validate(ClassifyParameters, parameters, ctx.defaults)
    result = await classify(ctx, given if isinstance(given, list) else [given], asked)
    if result.entities is not None:
        return result.entities
    # As in transformers, a `top_k` of null asks for every label.
    wants_all = {**ctx.defaults, **parameters}.get("top_k", 0) is None
    count = len(result.labels) if wants_all else asked.top_k
    return [
        {"label": best[0].label, "score": best[0].score} | ({"labels": best} if count else {})
        for best in result.best(count or 1)
    ]


def _prompt(at: int, instance: Any) -> tuple[str | None, dict[str, Any]]:
    own = parameters_in(instance) if isinstance(instance, dict) else {}
    return _text(at, instance) if own.get("messages") is None else None, own


def _text_to_embed(at: int, instance: Any) -> str:
    own = parameters_in(instance) if isinstance(instance, dict) else {}
    if name := next((name for name in ("input_type", "prompt_name") if own.get(name)), None):
        raise BadRequest(f"instance {at}: put {name} in the request's own parameters", name)
    return _text(at, instance)


def _text(at: int, instance: Any) -> str:
    text = instance.get("text") if isinstance(instance, dict) else instance
    if not isinstance(text, str):
        raise BadRequest(f"instance {at}: 'text' is missing, or is not a string", "instances")
    return text


router = APIRouter(tags=["KServe"])
add_inference_route(
    router, "/v1/models/{name:path}:predict", predict, RouteDoc(body=PredictRequest)
)
