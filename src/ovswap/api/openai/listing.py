"""GET /v1/models, in one body for the clients of OpenAI, Anthropic, llama.cpp and KServe."""

from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from ovswap.api.admin.ovms import status_by_version
from ovswap.api.http.context import runtime_of
from ovswap.api.http.replies import json_reply
from ovswap.api.http.route_docs import RouteDoc
from ovswap.api.kserve.repository import model_metadata
from ovswap.api.kserve.targets import context_for_target
from ovswap.inference.request_context import RequestContext
from ovswap.runtime.models.model import Model

_TENSORFLOW_TYPES = {
    "FP16": "HALF",
    "BF16": "BFLOAT16",
    "FP32": "FLOAT",
    "FP64": "DOUBLE",
    "BYTES": "STRING",
}


@RouteDoc({"data": [{"id": "", "state": ""}], "models": [""]})
async def list_models(request: Request) -> Response:
    runtime = runtime_of(request)
    entries = [
        {**_entry(request, model), "id": name}
        for model in await runtime.models()
        for name in (model.name, *(model.spec.aliases if runtime.policy.list_aliases else ()))
        if not model.spec.listing.hidden
    ]
    return json_reply(
        {"object": "list", "data": entries, "models": [each["id"] for each in entries]}
    )


async def retrieve_model(request: Request, name: str) -> Response:
    runtime = runtime_of(request)
    if name.endswith("/metadata") and not runtime.has_model(name):
        return await _signature(await context_for_target(request, name.removesuffix("/metadata")))
    model = (await context_for_target(request, name)).model
    readiness = {"name": model.name, "ready": runtime.can_serve(model)}
    return json_reply({**readiness, **_entry(request, model), **status_by_version(request, model)})


async def _signature(ctx: RequestContext) -> Response:
    """As TensorFlow Serving describes a model."""
    described = await model_metadata(ctx)
    signature = {
        side: {
            tensor["name"]: {
                "name": tensor["name"],
                "dtype": f"DT_{_TENSORFLOW_TYPES.get(tensor['datatype'], tensor['datatype'])}",
                "tensorShape": {"dim": [{"size": str(size)} for size in tensor["shape"]]},
            }
            for tensor in described[side]
        }
        for side in ("inputs", "outputs")
    }
    spec = {"name": ctx.model_name, "version": str(ctx.model.version)}
    definition = {"signature_def": {"signatureDef": {"serving_default": signature}}}
    return json_reply({"modelSpec": spec, "metadata": definition})


def _entry(request: Request, model: Model) -> dict[str, Any]:
    status, listing = runtime_of(request).status(model), model.spec.listing
    is_for_anthropic = "anthropic-version" in request.headers
    described = {"name": listing.title, "description": listing.description}
    kind = {"type": "peer" if model.is_remote else "model"}
    aliases = {"aliases": model.spec.aliases} if model.spec.aliases else {}
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "ovswap",
        "state": status.state,
        "task": status.task,
        "context_length": status.context_length,
        **{key: text for key, text in described.items() if text},
        "status": {"value": "loaded" if status.state in ("loading", "resident") else "unloaded"},
        **(_anthropic_fields(model, status.context_length) if is_for_anthropic else {}),
        "meta": {**_llama_cpp_sizes(model), "llamaswap": {**kind, **aliases, **listing.metadata}},
    }


def _llama_cpp_sizes(model: Model) -> dict[str, int]:
    if not ((plan := model.worker_plan) and plan.facts.has_tokenizer):
        return {}
    return {"n_ctx": plan.context_length, "n_ctx_train": plan.facts.context_length}


def _anthropic_fields(model: Model, context_length: int | None) -> dict[str, Any]:
    """Only for its own SDK, since other clients take `type` for the model's task."""
    return {
        "type": "model",
        "display_name": model.spec.listing.title or model.name,
        "created_at": datetime.fromtimestamp(model.created, UTC),
        "lifecycle": "active",
        "max_input_tokens": context_length,
    }
