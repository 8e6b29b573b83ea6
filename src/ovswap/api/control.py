"""ovswap's own routes: health, and the state of each model."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ovswap.api.calls import runtime_of
from ovswap.api.replies import json_reply
from ovswap.runtime.catalog import Model
from ovswap.runtime.core import Runtime

router = APIRouter(tags=["Control"])


@router.get("/health")
async def health() -> Response:
    return PlainTextResponse("OK")


@router.get("/api/models")
async def model_states(request: Request) -> Response:
    runtime = runtime_of(request)
    models = [runtime.status(model) for model in await runtime.models()]
    return json_reply({"models": models, "disk_bytes": runtime.disk_bytes()})


@router.post("/api/models/load/{name:path}")
async def load(request: Request, name: str) -> Response:
    return await _change(request, name, Runtime.load)


@router.post("/api/models/park/{name:path}")
async def park(request: Request, name: str) -> Response:
    return await _change(request, name, Runtime.park)


@router.post("/api/models/unload/{name:path}")
async def unload(request: Request, name: str) -> Response:
    await _change(request, name, Runtime.unload)
    return PlainTextResponse("OK")  # As llama-swap answers.


async def _change(
    request: Request, name: str, change: Callable[[Runtime, Model], Awaitable[None]]
) -> Response:
    runtime = runtime_of(request)
    model = await runtime.find(name)
    await change(runtime, model)
    return json_reply(runtime.status(model))
