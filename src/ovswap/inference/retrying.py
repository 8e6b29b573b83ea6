"""Try a request again when it failed through no fault of its own, before its client saw output."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from ovswap.errors import ModelChanged, OvswapError
from ovswap.runtime.request_state import RequestState

T = TypeVar("T")

MAX_MODEL_CHANGES = 3


async def with_retries(state: RequestState, attempt: Callable[[], Awaitable[T]]) -> T:
    """Start a request afresh if a reload replaces its model, and once if its worker crashes.

    `attempt` must find the model again, since one model's prompt is wrong for another. It must
    set `state.has_sent_output` before it streams any of the model's output.
    """
    changes = 0
    while True:
        try:
            return await attempt()
        except OvswapError as error:
            if state.has_sent_output:
                raise
            if isinstance(error, ModelChanged) and changes < MAX_MODEL_CHANGES:
                changes += 1
            elif error.is_crash and not state.was_retried:
                state.was_retried = state.record.retried = True
            else:
                raise
        state.discard_output()
