"""Keep a slow reader from holding a model."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import TypeVar

T = TypeVar("T")

MAX_BYTES = 32 << 20


async def read_ahead(
    source: AsyncGenerator[T, None], size_of: Callable[[T], int]
) -> AsyncGenerator[T, None]:
    """The source runs at its own pace until it is `MAX_BYTES` ahead."""
    unread: deque[T] = deque()
    size, has_news, has_room = 0, asyncio.Event(), asyncio.Event()

    async def fill() -> None:
        nonlocal size
        async with contextlib.aclosing(source):
            async for item in source:
                unread.append(item)
                size += size_of(item)
                has_news.set()
                while size > MAX_BYTES:
                    has_room.clear()
                    await has_room.wait()

    filling = asyncio.create_task(fill())
    filling.add_done_callback(lambda _: has_news.set())
    try:
        while unread or not filling.done():
            if unread:
                size -= size_of(unread[0])
                has_room.set()
                yield unread.popleft()
            else:
                has_news.clear()
                await has_news.wait()
        filling.result()
    finally:
        filling.cancel()
        await asyncio.gather(filling, return_exceptions=True)
