"""Refuse a body that is too large before it has been read."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ovswap.config.quantities import show_size
from ovswap.errors import TooLarge
from ovswap.runtime.core import Runtime


class LimitBody:
    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app = app
        self._runtime = runtime

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            receive = limited_body(scope, receive, self._runtime.policy.max_body_size)
        await self._app(scope, receive, send)


def limited_body(scope: Scope, receive: Receive, limit: int) -> Receive:
    stated, count = Headers(scope=scope).get("content-length", ""), 0

    async def limited() -> Message:
        nonlocal count
        if not (stated.isdecimal() and float(stated) > limit):
            message = await receive()
            count += len(message.get("body", b""))
            if count <= limit:
                return message
        raise body_too_large(limit)

    return limited


def body_too_large(limit: int) -> TooLarge:
    return TooLarge(f"the body is larger than {show_size(limit)} (maxBodySize)")
