"""Buffer a stream, so that a slow client does not hold a model."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import TypeVar

T = TypeVar("T")

MAX_BYTES = 32 << 20


async def buffered(
    source: AsyncGenerator[T, None], size_of: Callable[[T], int]
) -> AsyncGenerator[T, None]:
    """The source runs freely until it is `MAX_BYTES` ahead."""
    unread: deque[T] = deque()
    size, has_items, has_capacity = 0, asyncio.Event(), asyncio.Event()

    async def fill() -> None:
        nonlocal size
        async with contextlib.aclosing(source):
            async for item in source:
                unread.append(item)
                size += size_of(item)
                has_items.set()
                while size > MAX_BYTES:
                    has_capacity.clear()
                    await has_capacity.wait()

    filling = asyncio.create_task(fill())
    filling.add_done_callback(lambda _: has_items.set())
    try:
        while unread or not filling.done():
            if unread:
                size -= size_of(unread[0])
                has_capacity.set()
                yield unread.popleft()
            else:
                has_items.clear()
                await has_items.wait()
        filling.result()
    finally:
        filling.cancel()
        await asyncio.gather(filling, return_exceptions=True)
