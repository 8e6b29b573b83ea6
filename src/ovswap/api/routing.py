"""The path that every request naming a model takes to its handler."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from ovswap.api.bodies import B, read_json, validate
from ovswap.api.replies import while_connected
from ovswap.errors import BadRequest
from ovswap.runtime.catalog import Model
from ovswap.runtime.core import Runtime


@dataclass(frozen=True)
class Call:
    request: Request
    runtime: Runtime
    model: Model
    model_name: str
    """As the client wrote it, which may be an alias."""


def runtime_of(request: Request) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    return runtime


def add_model_route(
    router: APIRouter, path: str, shape: type[B], handle: Callable[[Call, B], Awaitable[Response]]
) -> None:
    async def answer(request: Request, fields: dict[str, Any]) -> Response:
        name = fields.get("model")
        if not isinstance(name, str) or not name:
            raise BadRequest("model: name one of the models that /v1/models lists", "model")
        runtime = runtime_of(request)
        call = Call(request, runtime, await runtime.find(name), name)
        return await handle(call, validate(shape, fields))

    async def endpoint(request: Request) -> Response:
        return await while_connected(request.receive, answer(request, await read_json(request)))

    router.add_api_route(path, endpoint, methods=["POST"], name=handle.__name__)
