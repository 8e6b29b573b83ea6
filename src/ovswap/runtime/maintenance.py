"""What the front does beside requests. With nothing under way, it mostly sleeps."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from ovswap.errors import OvswapError
from ovswap.runtime.dispatcher import Dispatcher
from ovswap.runtime.models.model import Model
from ovswap.runtime.planning.machine import is_short_of_memory
from ovswap.runtime.processes.shared_worker import SharedWorkerModel
from ovswap.scheduler.slot import State
from ovswap.system import host

log = logging.getLogger("ovswap")

_TICK_SECONDS = 1
"""The watchdog counts these."""
_IDLE_SECONDS = 5
"""Nothing announces a shortage of memory, or the death of the spare worker."""
_TIDYING_SECONDS = 30

Chore = Callable[[], Awaitable[object]]


async def repeat(seconds: float, chore: Chore, *, at_once: bool = False) -> None:
    """Do a chore for ever. A failure is logged once, and does not end the loop."""
    await _repeat(chore, lambda: asyncio.sleep(seconds), delay=0 if at_once else seconds)


async def run_maintenance(
    dispatcher: Dispatcher, prepare: Callable[[Model], Awaitable[object]]
) -> None:
    """Each chore has its own loop, so one that fails or is slow cannot hold up the watchdog."""
    was_short = False

    async def until_next_watch() -> None:
        if dispatcher.is_quiet and not was_short:
            dispatcher.activity.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_SECONDS - _TICK_SECONDS):
                    await dispatcher.activity.wait()
        await asyncio.sleep(_TICK_SECONDS)

    async def until_next_activity() -> None:
        await dispatcher.activity.wait()
        await asyncio.sleep(_TICK_SECONDS)

    async def watch() -> None:
        nonlocal was_short
        dispatcher.fleet.watch()
        if not _is_loading(dispatcher):  # Starting a process would slow the load.
            dispatcher.fleet.keep_spare()
        dispatcher.habits_file.keep_up()
        dispatcher.disk.notice_forget()
        is_short = is_short_of_memory()
        dispatcher.scheduler.note_memory(short=is_short)
        # A decision looks at every model, which is too much for an idle server with thousands.
        if is_short or was_short or dispatcher.activity.is_set():
            dispatcher.decide()
        was_short = is_short

    async def prepare_started_models() -> None:
        for model in [dispatcher.catalog.by_slot[slot] for slot in dispatcher.fleet.backends]:
            with contextlib.suppress(OvswapError):  # A request will be told.
                await prepare(model)

    async def tidy() -> None:
        await dispatcher.save_habits()
        await asyncio.to_thread(host.return_free_memory)

    dispatcher.decide()
    await asyncio.gather(
        _repeat(watch, until_next_watch, delay=_TICK_SECONDS),
        _repeat(prepare_started_models, until_next_activity, delay=_TICK_SECONDS),
        _repeat(dispatcher.prune_disk, dispatcher.disk.until_pruning_is_due),
        repeat(_TIDYING_SECONDS, tidy, at_once=True),
    )


async def _repeat(chore: Chore, pause: Chore, *, delay: float = 0) -> None:
    last_failure = None
    await asyncio.sleep(delay)
    while True:
        try:
            await chore()
        except Exception as error:
            if repr(error) != last_failure:
                log.exception("A background task failed, and will be tried again")
            last_failure = repr(error)
        await pause()


def _is_loading(dispatcher: Dispatcher) -> bool:
    """Up to the first token after a load."""
    return any(
        dispatcher.scheduler.slots[slot].state is State.LOADING or backend.awaits_first_answer
        for slot, backend in dispatcher.fleet.backends.items()
        if not isinstance(backend, SharedWorkerModel)
    )
