"""What the front does beside requests. With nothing under way, it mostly sleeps."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from ovswap.errors import OvswapError
from ovswap.runtime.dispatcher import Dispatcher
from ovswap.runtime.models.model import Model
from ovswap.system import host

log = logging.getLogger("ovswap")

_TICK_SECONDS = 1
"""The watchdog counts these."""
_IDLE_SECONDS = 5
"""An idle server still polls, since no event announces memory pressure or a dead spare worker."""
_SAVE_SECONDS = 30

AsyncFunction = Callable[[], Awaitable[object]]


async def repeat(work: AsyncFunction, pause: AsyncFunction | float, *, delay: float = 0) -> None:
    """Run `work` for ever. A failure that repeats is logged once, and does not end the loop."""
    last_failure = None
    await asyncio.sleep(delay)
    while True:
        try:
            await work()
        except Exception as error:
            if repr(error) != last_failure:
                log.exception("A background task failed, and will be tried again")
            last_failure = repr(error)
        await (pause() if callable(pause) else asyncio.sleep(pause))


async def run_maintenance(
    dispatcher: Dispatcher, prepare: Callable[[Model], Awaitable[object]]
) -> None:
    """Each task has its own loop, so one that fails or is slow cannot hold up the watchdog."""

    async def until_next_watch() -> None:
        if dispatcher.is_quiet:
            dispatcher.activity.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_SECONDS - _TICK_SECONDS):
                    await dispatcher.activity.wait()
        await asyncio.sleep(_TICK_SECONDS)

    async def until_next_activity() -> None:
        await dispatcher.activity.wait()
        await asyncio.sleep(_TICK_SECONDS)

    async def watch() -> None:
        dispatcher.watch()

    async def prepare_started_models() -> None:
        for model in [dispatcher.catalog.by_slot[slot] for slot in dispatcher.supervisor.backends]:
            with contextlib.suppress(OvswapError):  # A request will be told.
                await prepare(model)

    async def save_and_trim() -> None:
        await dispatcher.save_usage_history()
        await asyncio.to_thread(host.return_free_memory)

    dispatcher.start()
    await asyncio.gather(
        repeat(watch, until_next_watch, delay=_TICK_SECONDS),
        repeat(prepare_started_models, until_next_activity, delay=_TICK_SECONDS),
        repeat(dispatcher.prune_disk, dispatcher.disk.until_pruning_is_due),
        repeat(dispatcher.zero_copy_trials.run_next, _TICK_SECONDS),
        repeat(save_and_trim, _SAVE_SECONDS),
    )
