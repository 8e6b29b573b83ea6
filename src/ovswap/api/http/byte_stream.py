"""A file that is sent while it is being made."""

import contextlib
from collections.abc import AsyncGenerator

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ovswap.api.http.context import record_of
from ovswap.api.http.failures import as_ovswap_error
from ovswap.api.http.replies import while_connected
from ovswap.errors import Cancelled


class ByteStream(Response):
    """The status is held back until the first bytes, so that an early failure is an HTTP error.

    A file has no place for a later one. Its reply is then left unfinished, which closes the
    connection, so that no client takes a part for the whole.
    """

    def __init__(self, pieces: AsyncGenerator[bytes, None], media_type: str) -> None:
        super().__init__(headers={"X-Accel-Buffering": "no"}, media_type=media_type)
        del self.headers["content-length"]
        self._pieces = pieces
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)
        record.streamed = True
        try:
            await while_connected(receive, self._relay(send))
        except ClientDisconnect:
            record.status = Cancelled.status
            if not self._has_begun:
                raise
        except Exception as error:
            if not self._has_begun:
                raise
            record.failed(as_ovswap_error(error))

    async def _relay(self, send: Send) -> None:
        async with contextlib.aclosing(self._pieces) as pieces:
            first = await anext(pieces, b"")
            self._has_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            async for piece in pieces:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})
