"""The Open Inference Protocol over REST."""

from typing import Any

import msgspec
from fastapi import APIRouter
from pydantic import Field, NonNegativeInt
from starlette.requests import Request
from starlette.responses import Response

from ovswap.api.http.bodies import as_utf8_json, read_content, read_json
from ovswap.api.http.context import REQUEST_ID, runtime_of, why_not_ready
from ovswap.api.http.failures import plain_error_body
from ovswap.api.http.replies import EventStream, event, json_reply, while_connected
from ovswap.api.http.route_docs import BYTES, EVENTS, JSON, RouteDoc
from ovswap.api.kserve import repository
from ovswap.api.kserve.targets import add_inference_route, context_for_target
from ovswap.api.kserve.tensor_bodies import (
    ELEMENT_BYTES,
    JSON_LENGTH,
    inference_reply,
    parameters_in,
    read_inference,
    read_parameters,
)
from ovswap.errors import UnknownModel
from ovswap.inference import tensors
from ovswap.inference.continuation import start_continuation
from ovswap.inference.output.generation import Generation
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.validation import Body, validate


# These three are only for the OpenAPI document, since tensor data is left unparsed.
class InputTensor(Body):
    name: str
    datatype: str = Field(json_schema_extra={"enum": [*ELEMENT_BYTES, "BYTES"]})
    shape: list[NonNegativeInt]
    data: list[Any] = Field([], description="Flat or nested. Without it, bytes follow the JSON.")
    parameters: dict[str, Any] = Field({}, examples=[{"binary_data_size": 8}])


class WantedOutput(Body):
    name: str
    parameters: dict[str, Any] = Field({}, examples=[{"binary_data": False}])


class InferenceRequest(Body):
    """With binary tensors, the header Inference-Header-Content-Length is this JSON's length."""

    inputs: list[InputTensor]
    outputs: list[WantedOutput] = []
    parameters: dict[str, Any] = {}
    id: str | None = None


class GenerateRequest(Body):
    text_input: str
    parameters: dict[str, Any] = {}
    id: str | None = None


async def infer(request: Request, ctx: RequestContext) -> Response:
    content, json_length = await read_content(request), request.headers.get(JSON_LENGTH)
    body, job = read_inference(content, json_length)
    if ctx.model.spec.worker.handler and all(each.is_json for each in job.inputs):
        job = msgspec.structs.replace(job, body=as_utf8_json(content))
    result = await tensors.infer(ctx, job, read_parameters(body.parameters))
    # KServe's own client requires an id in the reply.
    return inference_reply(_head(ctx, body.id or request.scope[REQUEST_ID]), result)


async def generate(request: Request, ctx: RequestContext) -> Response:
    head, generation = await _start(request, ctx)
    (whole,) = await generation.whole()
    return json_reply({**head, "text_output": whole.text})


async def generate_stream(request: Request, ctx: RequestContext) -> Response:
    head, generation = await _start(request, ctx)
    events = generation.encoded(lambda piece: event({**head, "text_output": piece.text}))
    return EventStream(events, lambda error: event(plain_error_body(error)))


_HEAD = {"model_name": "", "model_version": ""}
_TENSORS = [{"name": "", "datatype": "", "shape": [0]}]

router = APIRouter(tags=["KServe"])
for answer, doc in (
    (infer, RouteDoc({**_HEAD, "outputs": _TENSORS}, [JSON, BYTES], InferenceRequest)),
    (generate, RouteDoc({**_HEAD, "text_output": ""}, body=GenerateRequest)),
    (generate_stream, RouteDoc(media_types=[EVENTS], body=GenerateRequest)),
):
    add_inference_route(router, f"/v2/models/{{name:path}}/{answer.__name__}", answer, doc)


@router.get("/v2")
async def server_metadata() -> Response:
    return json_reply(repository.SERVER_METADATA)


@router.get("/v2/health/live")
async def live() -> Response:
    return json_reply({"live": True})


@router.get("/v2/health/ready")
async def ready(request: Request) -> Response:
    if await repository.is_ready(runtime_of(request)):
        return json_reply({"ready": True})
    return json_reply({"ready": False, "error": "no model can be loaded; see /v1/config"}, 503)


@router.get("/v2/models")
async def model_names(request: Request) -> Response:
    models = await runtime_of(request).models()
    return json_reply({"models": [model.name for model in models if not model.spec.listing.hidden]})


@router.get("/v2/models/{name:path}/ready")
@RouteDoc({"name": "", "ready": True})
async def model_ready(request: Request, name: str) -> Response:
    """A model that can be loaded on demand is ready."""
    ctx = await context_for_target(request, name)
    if failure := why_not_ready(request, ctx.model):
        raise UnknownModel(failure)
    return json_reply({"name": ctx.model_name, "ready": True})


@router.get("/v2/models/{name:path}")
@RouteDoc({"name": "", "versions": [""], "inputs": _TENSORS, "outputs": _TENSORS})
async def model_metadata(request: Request, name: str) -> Response:
    return json_reply(await repository.model_metadata(await context_for_target(request, name)))


@router.post("/v2/repository/index")
@RouteDoc([{"name": "", "version": "", "state": "", "reason": ""}])
async def repository_index(request: Request) -> Response:
    only_ready = bool(await request.body() and (await read_json(request)).get("ready"))
    return json_reply(await repository.index(runtime_of(request), only_ready=only_ready))


@router.post("/v2/repository/models/{name:path}/load")
async def repository_load(request: Request, name: str) -> Response:
    parameters = parameters_in(await read_json(request)) if await request.body() else {}
    await while_connected(request.receive, repository.load(runtime_of(request), name, parameters))
    return json_reply({"name": name, "load": True})


@router.post("/v2/repository/models/{name:path}/unload")
async def repository_unload(request: Request, name: str) -> Response:
    """The model stays ready, since the next request loads it again."""
    runtime = runtime_of(request)
    await runtime.unload(await runtime.find_model(name))
    return json_reply({"name": name, "unload": True})


async def _start(request: Request, ctx: RequestContext) -> tuple[dict[str, Any], Generation]:
    ctx.require("text")
    fields = await read_json(request)
    body = validate(GenerateRequest, fields)
    generation = await start_continuation(ctx, [(body.text_input, {})], parameters_in(fields))
    return _head(ctx, body.id), generation


def _head(ctx: RequestContext, identifier: str | None) -> dict[str, Any]:
    head = {"model_name": ctx.model_name, "model_version": str(ctx.model.version)}
    return head if identifier is None else {**head, "id": identifier}
