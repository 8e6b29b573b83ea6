"""One more try for a request whose worker crashed."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from ovswap.errors import OvswapError
from ovswap.runtime.activity import current_record

T = TypeVar("T")


def may_retry(error: OvswapError) -> bool:
    """Call only while the client has seen no output. A request gets one more try after a crash."""
    record = current_record()
    if record.retried or not error.is_crash:
        return False
    record.retried, record.first_output_at = True, None
    return True


async def with_retry(attempt: Callable[[], Awaitable[T]]) -> T:
    """For work whose client sees nothing until it is whole."""
    try:
        return await attempt()
    except OvswapError as error:
        if not may_retry(error):
            raise
    return await attempt()
