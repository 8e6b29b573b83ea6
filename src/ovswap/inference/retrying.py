"""Try a request again when it failed through no fault of its own, before its client saw output."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ovswap.errors import ModelChanged, OvswapError
from ovswap.inference.request_context import RequestContext
from ovswap.protocol.base import Job
from ovswap.protocol.tensors import Inferred
from ovswap.runtime.processes.jobs import O

T = TypeVar("T")

MAX_MODEL_CHANGES = 3


async def retry_if_model_changed(attempt: Callable[[], Awaitable[T]]) -> T:
    """Start a request afresh when a reload replaces its model before the request has a lease.

    `attempt` must begin at `runtime.find` and make a new `RequestContext`, since the old prompt
    is wrong for the new model. It must not raise ModelChanged once it has sent any output.
    """
    for _ in range(MAX_MODEL_CHANGES):
        with contextlib.suppress(ModelChanged):
            return await attempt()
    return await attempt()


async def retry_after_crash(call: RequestContext, attempt: Callable[[], Awaitable[T]]) -> T:
    """Give a request one more try if its worker crashes. `attempt` must send nothing."""
    may_retry = not call.state.was_retried  # Read first: `attempt` may hold retries of its own.
    try:
        return await attempt()
    except OvswapError as error:
        if not (may_retry and error.is_crash):
            raise
    call.state.retry()
    return await attempt()


async def perform(call: RequestContext, job: Job, outcome: type[O]) -> O:
    """Run a job that has a single outcome."""

    async def attempt() -> O:
        async with call.runtime.jobs(call.model, call.state) as jobs:
            jobs.submit(job)
            return await jobs.next(outcome)

    result = await retry_after_crash(call, attempt)
    if isinstance(result, Inferred):
        call.record.inference_seconds = result.seconds
    return result
