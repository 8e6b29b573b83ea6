"""Replies that stop their work the moment that the client goes away."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ovswap.api.http.context import record_of, state_of
from ovswap.api.http.failures import as_ovswap_error
from ovswap.errors import Cancelled, ModelChanged, OvswapError
from ovswap.inference.request_context import RequestContext
from ovswap.inference.retrying import retry_if_model_changed

T = TypeVar("T")
Prepare = Callable[[], Awaitable[Response]]

KEEP_ALIVE_SECONDS = 10


def json_reply(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def envelope(prefix: str, kind: str, call: RequestContext) -> dict[str, Any]:
    identifier, created = f"{prefix}-{call.state.opening.identifier}", call.state.opening.created
    return {"id": identifier, "object": kind, "created": created, "model": call.model_name}


def event(content: Any, name: str | None = None) -> bytes:
    label = f"event: {name}\n".encode() if name else b""
    return b"%sdata: %s\n\n" % (label, msgspec.json.encode(content))


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Call once the body has been read."""

    async def disconnection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.create_task(disconnection())
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        if working.cancel():
            await asyncio.wait((working,))
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


class ModelReply(Response):
    """Prepares a model's reply and sends it, and starts again if the model is replaced meanwhile.

    `prepare` must find the model itself. Read the request's body before returning this.
    """

    def __init__(self, prepare: Prepare) -> None:
        super().__init__()
        self._prepare = prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def attempt() -> None:
            response = await while_connected(receive, self._prepare())
            if isinstance(response, EventStream):
                response.prepare_again = self._prepare
            await response(scope, receive, send)  # Streams raise only before they have begun.

        await retry_if_model_changed(attempt)


class EventStream(Response):
    """Server-sent events, or lines of JSON. The status is held back until there is an event or a
    keep-alive to send, so that an early failure is a real HTTP error."""

    def __init__(
        self,
        events: AsyncGenerator[bytes, None],
        keep_alive: Callable[[], bytes],
        failure: Callable[[OvswapError], bytes],
        content_type: str = "text/event-stream; charset=utf-8",
    ) -> None:
        super().__init__(headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        del self.headers["content-length"]
        self.headers["content-type"] = content_type
        self.prepare_again: Prepare | None = None
        self._events = events
        self._keep_alive = keep_alive
        self._failure = failure
        self._begun = False
        self._last_sent = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(receive, self._stream(scope, send))
        except ClientDisconnect:
            record_of(scope).status = Cancelled.status
            if not self._begun:
                raise

    async def _stream(self, scope: Scope, send: Send) -> None:
        record = record_of(scope)
        record.streamed = True
        self._last_sent = asyncio.get_running_loop().time()
        keeping_alive = asyncio.create_task(self._fill_silences(send))
        try:
            await self._relay_despite_changes(scope, send)
        except Exception as error:
            if not self._begun or isinstance(error, ClientDisconnect):
                raise
            failure = as_ovswap_error(error)
            record.failed(failure)
            await self._send(send, self._failure(failure))
        finally:
            keeping_alive.cancel()
        await self._send(send, b"", more=False)

    async def _relay_despite_changes(self, scope: Scope, send: Send) -> None:
        """A long load begins the stream, after which `ModelReply` can no longer start afresh."""
        try:
            await self._relay(send)
        except ModelChanged:
            prepare, state = self.prepare_again, state_of(scope)
            if not (self._begun and prepare) or state.has_output:
                raise
            state.opening.was_sent = True
            await retry_if_model_changed(lambda: self._relay_successor(prepare, send))

    async def _relay_successor(self, prepare: Prepare, send: Send) -> None:
        successor = await prepare()
        if not isinstance(successor, EventStream):
            raise ModelChanged("the model was replaced by one that cannot continue this stream")
        self._events, self._keep_alive = successor._events, successor._keep_alive
        await self._relay(send)

    async def _relay(self, send: Send) -> None:
        async with contextlib.aclosing(self._events) as events:
            async for content in events:
                await self._send(send, content)

    async def _fill_silences(self, send: Send) -> None:
        while True:
            silent_for = asyncio.get_running_loop().time() - self._last_sent
            if silent_for >= KEEP_ALIVE_SECONDS:
                with contextlib.suppress(ClientDisconnect):  # The stream itself will find out.
                    await self._send(send, self._keep_alive())
            else:
                await asyncio.sleep(KEEP_ALIVE_SECONDS - silent_for + 0.01)

    async def _send(self, send: Send, content: bytes, *, more: bool = True) -> None:
        self._last_sent = asyncio.get_running_loop().time()
        if not self._begun:
            self._begun = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": content, "more_body": more})
