"""GET /v1/models"""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from ovswap.api.calls import runtime_of
from ovswap.api.replies import json_reply
from ovswap.runtime.catalog import Model
from ovswap.runtime.core import Runtime


async def list_models(request: Request) -> Response:
    runtime = runtime_of(request)
    entries = [
        {**_entry(runtime, model), "id": name}
        for model in await runtime.models()
        for name in (model.name, *(model.spec.aliases if runtime.policy.list_aliases else ()))
        if not model.spec.listing.hidden
    ]
    return json_reply({"object": "list", "data": entries})


async def retrieve_model(request: Request, name: str) -> Response:
    runtime = runtime_of(request)
    return json_reply(_entry(runtime, await runtime.find(name)))


def _entry(runtime: Runtime, model: Model) -> dict[str, Any]:
    status, listing = runtime.status(model), model.spec.listing
    described = {"name": listing.title, "description": listing.description}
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
        "meta": {
            "llamaswap": {
                "type": "peer" if model.is_remote else "model",
                **aliases,
                **listing.metadata,
            }
        },
    }
