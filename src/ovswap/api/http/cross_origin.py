"""Keep other sites' pages from driving the server, but for those that the config allows."""

import ipaddress
import os
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ovswap.api.dialects import error_response
from ovswap.api.http.callers import host_name, is_local_name
from ovswap.errors import Forbidden
from ovswap.runtime.core import Runtime

_LINKABLE = ("", "ui", "docs", "health")


class CrossOrigin:
    """Answers CORS preflights, and refuses foreign origins and DNS rebinding."""

    def __init__(self, app: ASGIApp, runtime: Runtime, *, is_loopback: bool) -> None:
        self._app = app
        self._runtime = runtime
        self._is_loopback = is_loopback
        stated = os.environ.get("OVSWAP_ALLOWED_HOSTS", "").split(",")
        self._names = list(map(str.strip, stated))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = Response(status_code=204) if scope.get("method") == "OPTIONS" else self._app
        if origins := self._runtime.policy.allowed_origins:  # A reload can change them.
            app = CORSMiddleware(
                app,
                origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["x-request-id"],
            )
        if scope["type"] == "http" and (problem := self._problem(scope)):
            app = await error_response(Request(scope), Forbidden(problem))
        await app(scope, receive, send)

    def _problem(self, scope: Scope) -> str | None:
        headers, allowed = Headers(scope=scope), self._runtime.policy.allowed_origins
        host = headers.get("host", "").lower()
        # A site can point its own name at 127.0.0.1, and is then the same origin as the server.
        if self._is_loopback and host and not self._is_own_name(host_name(host)):
            return f"the host {host[:100]!r} is not in allowedHosts or OVSWAP_ALLOWED_HOSTS"
        scheme, address = _parts(headers.get("origin") or headers.get("referer", ""))
        if "*" in allowed or headers.get("origin", f"{scheme}://{address}") in allowed:
            return None
        if relation := headers.get("sec-fetch-site"):  # Right even behind a proxy.
            is_foreign = relation not in ("same-origin", "none")
        else:
            is_foreign = address != host and (
                "origin" in headers or ("referer" in headers and _is_browser(headers))
            )
        is_link = scope["method"] == "GET" and scope["path"][1:].partition("/")[0] in _LINKABLE
        if is_foreign and not is_link:
            return "pages of other sites may call this server only if allowedOrigins lists them"
        return None

    def _is_own_name(self, name: str) -> bool:
        known = {each.lower() for each in (*self._names, *self._runtime.policy.allowed_hosts)}
        try:
            return bool(ipaddress.ip_address(name))
        except ValueError:
            return bool(name) and (is_local_name(name) or not known.isdisjoint((name, "*")))


def _is_browser(headers: Headers) -> bool:
    """Some programs send a Referer to say who they are."""
    return headers.get("user-agent", "").startswith("Mozilla/")


def _parts(url: str) -> tuple[str, str]:
    """The scheme, and the host with its port."""
    try:
        parts = urlsplit(url.lower())
        return parts.scheme, parts.netloc
    except ValueError:
        return "", ""
