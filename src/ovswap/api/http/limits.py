"""Refuse a request that is too large or has stalled, and JSON before it has been parsed."""

import asyncio
import re
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ovswap.config.quantities import format_size
from ovswap.config.spec import Policy
from ovswap.errors import BadRequest, OvswapError, TooLarge, TooManyRequests
from ovswap.runtime.core import Runtime

MAX_HEAD_BYTES = 64 << 10
MAX_JSON_BYTES = 64 << 20
MAX_JSON_VALUES = 500_000
MAX_JSON_DEPTH = 100
HOLD = "ovswap.hold"
"""A key in the ASGI scope: a function that counts more bytes against the bodies held at once."""

_BODIES_AT_ONCE = 4
_SMALL_BODY_BYTES = 1 << 20
_STRING_OR_MARKS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([^"]{1,65536}+)', re.DOTALL)


class HeadTooLarge(OvswapError):
    status = 431
    code = "headers_too_large"


class UploadStalled(OvswapError):
    status = 408
    code = "request_timeout"
    headers = MappingProxyType({"Connection": "close"})


class LimitBodies:
    """Bounds each request's body, and all bodies together."""

    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app = app
        self._runtime = runtime
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limit, own = self._runtime.policy.max_body_size, 0

        def hold(size: int) -> None:
            nonlocal own
            own, self._held = own + size, self._held + size
            if size and own > _SMALL_BODY_BYTES and self._held > _BODIES_AT_ONCE * limit:
                # At once, or bodies that grow together could all be refused for each other's sake.
                own, self._held = 0, self._held - own
                total = format_size(_BODIES_AT_ONCE * limit)
                raise TooManyRequests(f"the server already holds {total} of request bodies")

        if scope["type"] == "http":
            scope[HOLD], receive = hold, limited_body(scope, receive, self._runtime.policy, hold)
        try:
            await self._app(scope, receive, send)
        finally:
            self._held -= own


def limited_body(
    scope: Scope, receive: Receive, policy: Policy, hold: Callable[[int], None] = lambda size: None
) -> Receive:
    stated, limit = Headers(scope=scope).get("content-length", ""), policy.max_body_size
    count, has_ended = 0, False

    async def limited() -> Message:
        nonlocal count, has_ended
        if has_ended:  # Only a disconnection is left to come, which may take any time.
            return await receive()
        if stated.isdecimal() and float(stated) > limit:
            raise body_too_large(limit)
        try:
            async with asyncio.timeout(policy.stall_timeout):
                message = await receive()
        except TimeoutError:
            raise upload_stalled(policy) from None
        size, has_ended = len(message.get("body", b"")), not message.get("more_body")
        count += size
        hold(size)
        if count > limit:
            raise body_too_large(limit)
        return message

    return limited


def upload_stalled(policy: Policy) -> UploadStalled:
    seconds = policy.stall_timeout
    return UploadStalled(f"the rest of the request did not come in {seconds:g} s (stallTimeout)")


def check_head_size(scope: Scope) -> None:
    """For headers that came in one piece. `app/connections.py` refuses those that keep growing."""
    size = len(scope["raw_path"]) + len(scope["query_string"])
    if size + sum(len(name) + len(value) + 4 for name, value in scope["headers"]) > MAX_HEAD_BYTES:
        raise head_too_large()


def head_too_large() -> HeadTooLarge:
    return HeadTooLarge(f"the request line and headers are larger than {MAX_HEAD_BYTES >> 10} KiB")


def body_too_large(limit: int) -> TooLarge:
    return TooLarge(f"the body is larger than {format_size(limit)} (maxBodySize)")


def check_json_size(content: bytes) -> None:
    """Count values before parsing, since each can take a hundred bytes of memory afterwards."""
    if len(content) > MAX_JSON_BYTES:
        raise TooLarge(f"the JSON is larger than {format_size(MAX_JSON_BYTES)}")
    if _count_values(content) <= MAX_JSON_VALUES:
        return
    count = 0
    for pieces, piece in enumerate(_STRING_OR_MARKS.finditer(content)):  # Text has commas too.
        count += _count_values(piece[1] or b"")
        if max(count, pieces // 4) > MAX_JSON_VALUES:
            raise TooLarge(f"the JSON has more than {MAX_JSON_VALUES:,} values")


def check_json_depth(document: Any) -> None:
    level = [document]
    for _ in range(MAX_JSON_DEPTH + 1):
        level = [
            child
            for each in level
            if isinstance(each, dict | list)
            for child in (each.values() if isinstance(each, dict) else each)
        ]
    if level:
        raise BadRequest(f"the JSON is nested more than {MAX_JSON_DEPTH} deep")


def _count_values(content: bytes) -> int:
    return content.count(b",") + content.count(b"[") + content.count(b"{")
