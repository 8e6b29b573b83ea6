"""The HTTP application."""

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ovswap import __version__
from ovswap.api import control, llama_swap, model_routes, ovms
from ovswap.api.access import RequireKey
from ovswap.api.cross_origin import CrossOrigin
from ovswap.api.failures import error_response
from ovswap.api.kserve import v1, v2
from ovswap.api.limits import LimitBody
from ovswap.errors import OvswapError
from ovswap.runtime.core import Runtime


def build_app(runtime: Runtime) -> FastAPI:
    app = FastAPI(title="ovswap", version=__version__, docs_url=None, redoc_url=None)
    app.state.runtime = runtime
    for router in v2.router, v1.router:
        app.include_router(router)
    for prefix in model_routes.PREFIXES:
        app.include_router(model_routes.router, prefix=prefix, include_in_schema=prefix == "/v1")
    for router in model_routes.unprefixed, control.router, ovms.router, llama_swap.router:
        app.include_router(router)
    for failure in OvswapError, HTTPException, ClientDisconnect, Exception:
        app.add_exception_handler(failure, error_response)
    app.add_middleware(LimitBody, runtime=runtime)
    app.add_middleware(RequireKey, runtime=runtime)
    app.add_middleware(CrossOrigin, runtime=runtime)
    return app
