"""Tell a chat client, as reasoning text, that its model is loading."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from ovswap.api.http.replies import event
from ovswap.inference.request_context import RequestContext

_REFUSAL_SECONDS = 0.05
"""A full queue refuses at once, and that must remain a real 429."""


def wants_progress(call: RequestContext) -> bool:
    spec = call.model.spec
    return spec.announce_loading and call.runtime.status(call.model).state in (
        "cold",
        "loading",
        "failed",
    )


async def with_progress(
    call: RequestContext, head: dict[str, Any], events: AsyncGenerator[bytes, None]
) -> AsyncGenerator[bytes, None]:
    def news(text: str) -> bytes:
        delta = {"role": "assistant", "reasoning_content": text}
        return event({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]})

    async with contextlib.aclosing(events):
        first = asyncio.ensure_future(anext(events))
        try:
            if not (await asyncio.wait([first], timeout=_REFUSAL_SECONDS))[0]:
                yield news(f"Loading {call.model.name} ")
                while not (await asyncio.wait([first], timeout=1))[0]:
                    yield news(".")
                yield news("\n")
        finally:
            if first.cancel():
                await asyncio.wait([first])
        yield first.result()
        async for content in events:
            yield content
