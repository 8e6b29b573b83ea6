"""The runtime as the API sees it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from ovswap.config.quantities import show_size
from ovswap.config.spec import Config, Policy
from ovswap.errors import OvswapError
from ovswap.runtime.catalog import Model
from ovswap.runtime.dispatcher import Dispatcher
from ovswap.runtime.machine import Machine, is_short_of_memory, list_devices
from ovswap.runtime.status import ModelStatus, status_of
from ovswap.runtime.worker import Jobs, Worker
from ovswap.scheduler.slot import HOST, State
from ovswap.text.tokenizer import Tokenizer, TokenizerCache

log = logging.getLogger("ovswap")


class Runtime:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.machine = Machine(())
        self._dispatcher = Dispatcher(config)
        self._tokenizers = TokenizerCache()
        self._ready = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def policy(self) -> Policy:
        return self.config.policy

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enters at once. Calls that need the machine's description wait for it."""
        self.in_background(self._run())
        try:
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self._dispatcher.close()
            self._dispatcher.measurements.save()

    def in_background(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    async def models(self) -> list[Model]:
        await self._ready.wait()
        return list(self._dispatcher.catalog.models.values())

    async def find(self, name: str) -> Model:
        """By name or alias."""
        await self._ready.wait()
        catalog = self._dispatcher.catalog
        return catalog.refresh(catalog.find(name), time.monotonic())

    def status(self, model: Model) -> ModelStatus:
        return status_of(model, self._dispatcher)

    async def tokenizer(self, model: Model) -> Tokenizer:
        if (tokenizer := self._tokenizers.find(model.tokenizer_digest)) is None:
            file = model.usable().facts.folder / "tokenizer.json"
            model.tokenizer_digest, tokenizer = await asyncio.to_thread(self._tokenizers.load, file)
        return tokenizer

    @contextlib.asynccontextmanager
    async def jobs(self, model: Model) -> AsyncIterator[Jobs]:
        async with self._dispatcher.lease(model) as worker:
            assert isinstance(worker, Worker)
            with worker.jobs() as jobs:
                yield jobs

    async def load(self, model: Model) -> None:
        async with self._dispatcher.lease(model):
            pass

    async def park(self, model: Model) -> None:
        """A model that cannot park is unloaded."""
        can_park = model.usable().profile.parked_bytes is not None
        if can_park and self.status(model).state in (State.COLD, State.FAILED):
            await self.load(model)
        if model.slot is not None:
            await self._dispatcher.dismiss(model.slot, unload=False)

    async def unload(self, model: Model) -> None:
        if model.slot is not None:
            await self._dispatcher.dismiss(model.slot, unload=True)

    async def _run(self) -> None:
        dispatcher = self._dispatcher
        (devices, problem), started = await asyncio.gather(
            list_devices(), dispatcher.fleet.first_report()
        )
        self.machine = Machine(devices, started.parking_problem, problem)
        dispatcher.configure(self.config, self.machine)
        self._ready.set()
        self._describe_machine()
        for model in await self.models():
            if model.blueprint and (model.spec.pin or model.spec.preload):
                self.in_background(self._preload(model))
        await asyncio.sleep(0)  # Let the preloads queue before idle work is chosen.
        while True:
            dispatcher.decide()
            await asyncio.sleep(1)
            await self._look_around()

    async def _look_around(self) -> None:
        dispatcher = self._dispatcher
        for backend in list(dispatcher.fleet.backends.values()):
            backend.watch()
        dispatcher.scheduler.note_memory(short=is_short_of_memory())
        slots = dispatcher.scheduler.slots
        if all(slots[slot].state is not State.LOADING for slot in dispatcher.fleet.backends):
            dispatcher.fleet.keep_spare()
        for slot in list(dispatcher.fleet.backends):
            model = dispatcher.catalog.by_slot.get(slot)
            if model and model.tokenizer_digest is None:  # Spare its first request the wait.
                with contextlib.suppress(OvswapError):
                    await self.tokenizer(model)

    async def _preload(self, model: Model) -> None:
        with contextlib.suppress(OvswapError):  # The failure has been logged.
            await self.load(model)

    def _describe_machine(self) -> None:
        budget = show_size(self._dispatcher.scheduler.limits.budgets[HOST])
        devices = ", ".join(device.name for device in self.machine.devices)
        log.info("Devices: %s. Memory budget: %s.", devices, budget)
        if self.machine.device_problem:
            log.warning("OpenVINO could not list its devices: %s", self.machine.device_problem)
        if self.policy.parking and self.machine.parking_problem:
            log.warning("Models will be unloaded, not parked: %s", self.machine.parking_problem)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A background task failed", exc_info=error)
