"""Let the pages of configured sites call the server."""

from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ovswap.runtime.core import Runtime


class CrossOrigin:
    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app = app
        self._runtime = runtime

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = Response(status_code=204) if scope.get("method") == "OPTIONS" else self._app
        if origins := self._runtime.policy.allowed_origins:  # A reload can change them.
            app = CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"])
        await app(scope, receive, send)
