"""OVMS's own routes."""

from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from ovswap import __version__
from ovswap.api.calls import runtime_of
from ovswap.api.replies import json_reply
from ovswap.errors import ConfigError, UnknownModel
from ovswap.runtime.core import Runtime

_PRECONDITION_FAILED = 412

router = APIRouter(tags=["OVMS"])


@router.get("/v1/config")
async def model_statuses(request: Request) -> Response:
    return json_reply(await _statuses(runtime_of(request)))


@router.post("/v1/config/reload")
async def reload(request: Request) -> Response:
    """Answers once the models that were added or changed are resident and warmed."""
    runtime = runtime_of(request)
    try:
        await runtime.reload()
    except ConfigError as error:
        return json_reply({"error": str(error)}, _PRECONDITION_FAILED)
    return json_reply(await _statuses(runtime))


@router.get("/v2")
async def server_metadata() -> Response:
    return json_reply({"name": "ovswap", "version": __version__, "extensions": []})


@router.get("/v2/health/live")
async def live() -> Response:
    return json_reply({"live": True})


@router.get("/v2/health/ready")
async def ready(request: Request) -> Response:
    await runtime_of(request).models()
    return json_reply({"ready": True})


@router.get("/v2/models/{name:path}/versions/1/ready")
@router.get("/v2/models/{name:path}/ready")
async def model_ready(request: Request, name: str) -> Response:
    """A model that can be loaded on demand is ready."""
    runtime = runtime_of(request)
    model = await runtime.find(name)
    if not runtime.can_serve(model):
        raise UnknownModel(str(model.unavailable()))
    return json_reply({"name": name, "ready": True})


async def _statuses(runtime: Runtime) -> dict[str, Any]:
    statuses = {name: _status("END") for name in runtime.removed_names}
    for model in await runtime.models():
        failure = None if runtime.can_serve(model) else model.problem
        statuses[model.name] = _status("LOADING" if failure else "AVAILABLE", failure)
    return statuses


def _status(state: str, failure: str | None = None) -> dict[str, Any]:
    status = {
        "error_code": "FAILED_PRECONDITION" if failure else "OK",
        "error_message": failure or "OK",
    }
    return {"model_version_status": [{"version": "1", "state": state, "status": status}]}
