"""Convert a model when it is first needed. All who need it wait for one conversion."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ovswap.config import home
from ovswap.config.quantities import format_size
from ovswap.errors import ModelChanged, OvswapError, ShuttingDown, StoreError, TooManyRequests
from ovswap.runtime.dispatcher import Dispatcher
from ovswap.runtime.models.model import Model
from ovswap.runtime.models.pulls import InBackground, Pull
from ovswap.runtime.models.scan import Original, cause_of
from ovswap.runtime.models.served import read_disk
from ovswap.runtime.monitoring.activity import Activity
from ovswap.runtime.monitoring.status import ConversionProgress
from ovswap.runtime.request_state import RequestState
from ovswap.store.progress import time_and_percent
from ovswap.store.repository import Repository
from ovswap.store.unconverted import preview_of

log = logging.getLogger("ovswap")

_PROGRESS_SECONDS = 15
_MAX_ROUNDS = 3
"""A file that is replaced during its conversion is converted again."""
_BACKOFF = 10
"""A converter's failure is repeated to clients for this many times as long as it took."""


@dataclass(eq=False)
class _Job:
    original: Original
    pull: Pull
    asked_at: float = field(default_factory=time.monotonic)
    has_turn: bool = False
    failure: str | None = None
    retry_at: float = 0
    task: asyncio.Task[None] = field(init=False)

    def progress(self) -> ConversionProgress:
        step, percent = self.pull.progress() if self.has_turn else ("Waiting for its turn", None)
        seconds = round(time.monotonic() - self.asked_at, 1)
        return ConversionProgress(step or "Starting", percent, seconds)


class Conversions:
    """Runs one conversion at a time, since each takes more memory than its model will.

    A conversion belongs to no request, so it goes on if its client leaves.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        create_task: InBackground,
        activity: Activity,
        on_converted: Callable[[], Awaitable[None]],
    ) -> None:
        self._dispatcher, self._activity = dispatcher, activity
        self._in_background, self._on_converted = create_task, on_converted
        self._running: dict[Path, _Job] = {}
        self._failed: dict[Path, _Job] = {}
        """Both by the conversion's folder, which is another whenever the original changes."""
        self._turn = asyncio.Lock()
        self._held = Counter[str]()
        self._waiting = 0
        dispatcher.disk.watch_conversions(self._in_use, self._notice_removals)

    async def converted(self, model: Model, state: RequestState | None = None) -> Model:
        """The model, or what answers to its name once it has been converted. Call this for every
        use of a model, since the conversions that were used longest ago make room."""
        with self.holding(model):
            for _ in range(_MAX_ROUNDS):
                if not model.files.unconverted:
                    self._note_use(model)
                    return model
                jobs = [self._job_for(each) for each in model.files.unconverted]
                await self._wait_for(jobs, state or RequestState())
                await self._dispatcher.models.refresh(model.name)
                before, model = model, self._dispatcher.catalog.find(model.name).served
                failures = [job.failure for job in jobs if job.failure]
                if failures and model.files.unconverted == before.files.unconverted:
                    raise model.unavailable(failures[0])
        raise ModelChanged(f"the files of {model.name} keep changing while they are converted")

    @contextlib.contextmanager
    def holding(self, model: Model) -> Iterator[None]:
        """Within the block, its conversion does not make room for others."""
        self._held[model.name] += 1
        try:
            yield
        finally:
            self._held -= Counter([model.name])

    def progress_of(self, model: Model) -> ConversionProgress | None:
        jobs = (self._running.get(each.folder) for each in model.files.unconverted)
        return next((job.progress() for job in jobs if job), None)

    def forget_failures(self) -> None:
        self._failed.clear()

    def _job_for(self, original: Original) -> _Job:
        folder, now = original.folder, time.monotonic()
        self._failed = {key: job for key, job in self._failed.items() if job.retry_at > now}
        if job := self._running.get(folder) or self._failed.get(folder):
            return job
        job = self._running[folder] = _Job(original, Pull(original.spec, beside=True))
        job.task = self._in_background(self._run(job))
        return job

    async def _wait_for(self, jobs: list[_Job], state: RequestState) -> None:
        if self._waiting >= (limit := self._dispatcher.policy.max_queue):
            raise TooManyRequests(f"{limit} requests are waiting for conversions (maxQueue)")
        outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def end(error: OvswapError | None = None) -> None:
            if not outcome.done():
                outcome.set_exception(error) if error else outcome.set_result(None)

        ending = asyncio.create_task(asyncio.wait([job.task for job in jobs]))
        ending.add_done_callback(lambda _: end())
        self._waiting += 1
        state.record.stopwatch.enter("conversion")
        try:
            with state.on_cancel(end):
                await outcome
        finally:
            self._waiting -= 1
            ending.cancel()
        if any(job.task.cancelled() for job in jobs):
            raise ShuttingDown("the server is shutting down")

    async def _run(self, job: _Job) -> None:
        folder = job.original.folder
        try:
            try:
                await self._convert(job)
            except Exception as error:
                job.failure = cause_of(error)
            await self._on_converted()
            await self._dispatcher.models.note_conversion(folder, job.failure)
        finally:
            del self._running[folder]

    async def _convert(self, job: _Job) -> None:
        spec, disk = job.original.spec, self._dispatcher.disk
        repository = Repository.at(self._dispatcher.policy.repository)
        if not await read_disk(lambda: repository.needs_pull(spec)):
            return  # Another process has converted it.
        preview = await read_disk(lambda: preview_of(spec))
        size, is_cached = preview.converted_bytes, spec.conversion.is_cached
        if is_cached:
            await disk.check_conversion_fits(size, preview.scratch_bytes)
        async with self._turn, contextlib.AsyncExitStack() as stack:
            job.has_turn = True
            if is_cached:
                room = disk.room_for_conversion(job.original.folder, size, preview.scratch_bytes)
                await stack.enter_async_context(room)
                self._dispatcher.unload_excess_spills()
            file = spec.path and spec.path.name
            log.info("%s: Converting %s, to about %s", spec.name, file, format_size(size))
            await self._run_converter(job, await read_disk(lambda: repository.store_for(spec)))

    async def _run_converter(self, job: _Job, store: Repository) -> None:
        name, began = job.original.spec.name, time.monotonic()
        gibibytes = 1 + (job.original.size >> 30)
        limit = self._dispatcher.policy.load_timeout * gibibytes
        converter = asyncio.create_task(job.pull.exit_status(store))
        try:
            async with asyncio.timeout(limit):
                while not (await asyncio.wait([converter], timeout=_PROGRESS_SECONDS))[0]:
                    so_far = time_and_percent(time.monotonic() - began, job.progress().percent)
                    log.info("%s: still converting %s", name, so_far)
            failure = job.pull.progress()[0].removeprefix("ovswap: ")
            if not (status := converter.result()):
                log.info("%s: converted in %.1f s", name, time.monotonic() - began)
                return
            failure = failure if status > 0 else "its conversion was killed"
        except TimeoutError:
            failure = f"its conversion took over {limit:.0f} s; raise loadTimeout"
        finally:
            converter.cancel()
            await asyncio.wait([converter])
            await asyncio.to_thread(clear_abandoned_conversions)
        job.retry_at = time.monotonic() + _BACKOFF * (time.monotonic() - began)
        self._failed[job.original.folder] = job
        raise StoreError(failure)

    def _note_use(self, model: Model) -> None:
        if model.spec.worker.conversion.is_cached and (folder := model.files.folder):
            self._dispatcher.disk.note_conversion_use(folder)

    def _in_use(self) -> set[Path]:
        """A parked model's conversion is not, nor that of one which was loaded unasked."""
        catalog, slots = self._dispatcher.catalog, self._dispatcher.scheduler.slots
        names = {*self._held, *(state.record.model for state in self._activity.running.values())}
        models = [catalog.entries[name].served for name in names if name in catalog.entries]
        for slot in (slots[each] for each in self._dispatcher.supervisor.backends):
            is_unasked = slot.process.is_prewarm or slot.process.loaded_ahead
            if slot.is_active and slot.retired_at is None and not is_unasked:
                models.append(catalog.by_slot[slot.id])
        return {*self._running, *filter(None, (model.files.folder for model in models))}

    async def _notice_removals(self, folders: list[Path]) -> None:
        for name, entry in self._dispatcher.catalog.entries.items():
            if entry.newest.files.folder in folders:
                await self._dispatcher.models.refresh(name)


def clear_abandoned_conversions() -> None:
    for root in home.library_conversions_folder(), home.gguf_folder():
        Repository(root).clear_abandoned()
