"""GET /v1/models"""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from ovswap.api.replies import json_reply
from ovswap.api.routing import runtime_of
from ovswap.runtime.catalog import Model
from ovswap.runtime.core import Runtime


async def list_models(request: Request) -> Response:
    runtime = runtime_of(request)
    entries = [_entry(runtime, model) for model in await runtime.models()]
    return json_reply({"object": "list", "data": entries})


async def retrieve_model(request: Request, name: str) -> Response:
    runtime = runtime_of(request)
    return json_reply(_entry(runtime, await runtime.find(name)))


def _entry(runtime: Runtime, model: Model) -> dict[str, Any]:
    status = runtime.status(model)
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "ovswap",
        "state": status.state,
        "context_length": status.context_length,
    }
