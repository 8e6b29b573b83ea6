"""Feeds events to the scheduler and carries out what it decides."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace

import msgspec

from ovswap.config import home
from ovswap.config.quantities import show_size
from ovswap.config.spec import Policy
from ovswap.errors import ModelChanged, ModelUnavailable, OvswapError, ShuttingDown, TooManyRequests
from ovswap.protocol.loading import Loaded
from ovswap.protocol.parking import Spilled
from ovswap.runtime.disk_cache import DiskCache
from ovswap.runtime.models.catalog import Catalog
from ovswap.runtime.models.model import Model
from ovswap.runtime.models.scan import Scan
from ovswap.runtime.models.served import History, ServedModels, read_disk
from ovswap.runtime.monitoring.sharing import Sharing
from ovswap.runtime.planning.machine import Machine, has_spare_memory
from ovswap.runtime.planning.placement import budgets_for
from ovswap.runtime.planning.planner import Planner
from ovswap.runtime.planning.storage import prefetch_files
from ovswap.runtime.processes.backend import Backend
from ovswap.runtime.processes.fleet import Fleet
from ovswap.runtime.processes.loads import account_of_load, load_order
from ovswap.runtime.processes.worker import Worker
from ovswap.runtime.request_state import RequestState
from ovswap.runtime.usage_history_file import UsageHistoryFile
from ovswap.scheduler.commands import (
    Dismissed,
    Forget,
    Grant,
    LoadAheadOutcome,
    Prefetch,
    Refusal,
    Refuse,
    Start,
)
from ovswap.scheduler.core import Scheduler
from ovswap.scheduler.slot import Limits, State
from ovswap.store.measurements import Measurement, Measurements

log = logging.getLogger("ovswap")


class Dispatcher:
    """Gives requests their leases, and joins the scheduler to the processes and the clock."""

    def __init__(self, policy: Policy) -> None:
        self.measurements = Measurements(home.cache_folder() / "measurements.json")
        self.scheduler = Scheduler(Limits(budgets={}))
        self.habits_file = UsageHistoryFile(home.habits_file(), self.scheduler.forecast)
        planner = Planner(Machine(()), policy, self.measurements)
        self.models = ServedModels(self.scheduler, planner, self.decide)
        self.fleet = Fleet(self, parking=self.policy.parking)
        self.disk = DiskCache(policy, lambda: self.spilled_bytes, self._replace_to_forget)
        self.activity = asyncio.Event()
        """Set when something happens that maintenance should follow, until it finds all quiet."""
        self.closed = False
        self._reported_spills: dict[int, int] = {}
        self._reloads: set[asyncio.Task[None]] = set()
        self._sharing = Sharing()
        self._tickets = itertools.count()
        self._answers: dict[int, asyncio.Future[Backend]] = {}
        self._leases_by_name = Counter[str]()
        self._job_tickets: set[int] = set()
        self._dismissals: dict[int, asyncio.Event] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._parking_problems: set[tuple[str, str]] = set()

    @property
    def policy(self) -> Policy:
        return self.models.planner.policy

    @property
    def catalog(self) -> Catalog:
        return self.models.catalog

    def configure(self, policy: Policy, machine: Machine, scans: dict[str, Scan]) -> None:
        has_less_disk = policy.disk_budget < self.policy.disk_budget
        wanted = [
            (scan.spec.worker, scan.default.facts) for scan in scans.values() if not scan.spec.base
        ]
        self.scheduler.limits = Limits(
            budgets=budgets_for(machine, policy, wanted),
            max_resident=policy.max_resident,
            max_wait=policy.max_wait,
            max_queue=policy.max_queue,
            prewarm=policy.prewarm,
            load_ahead=policy.load_ahead,
        )
        self.models.replace_all(scans, Planner(machine, policy, self.measurements))
        plans = [entry.served.worker_plan for entry in self.catalog.entries.values()]
        devices = {plan.load.device for plan in plans if plan}
        self.fleet.expect(devices, parking=policy.parking and not machine.parking_problem)
        slotted = (model.worker_plan for model in self.catalog.by_slot.values())
        keys = (plan.storage for plan in slotted if plan)
        self.disk.configure(policy, keys, (scan.spec for scan in scans.values()))
        self._share_disk()
        if has_less_disk:
            self._unload_excess_spills()
        self.activity.set()

    @property
    def spilled_bytes(self) -> int:
        """A spill under way counts as it was before, not as the most that it could become."""
        slots = (self.scheduler.slots[slot] for slot in self.fleet.backends)
        return sum(
            self._reported_spills.get(slot.id, 0) if slot.process.spilling else slot.process.disk
            for slot in slots
        )

    @property
    def is_quiet(self) -> bool:
        """Whether there is no request, and no process is loading, spilling or ending."""
        slots = (self.scheduler.slots[slot] for slot in self.fleet.backends)
        return not self._answers and all(
            slot.state in (State.RESIDENT, State.PARKED) and not slot.process.spilling
            for slot in slots
        )

    async def prune_disk(self) -> None:
        await self.disk.prune()
        if self.disk.room_for_spills > self.scheduler.limits.disk_budget:
            self.decide()

    async def save_habits(self) -> None:
        if self.policy.load_ahead and (content := self.habits_file.unsaved()):
            await asyncio.to_thread(self.habits_file.write, content)

    @contextlib.asynccontextmanager
    async def lease(
        self, model: Model, state: RequestState | None = None, *, for_job: bool = False
    ) -> AsyncIterator[Backend]:
        """Wait until the model is resident, and hold it there. Raises ModelChanged if the request
        has to be prepared again, for other files or settings."""
        if self.closed:
            raise ShuttingDown("the server is shutting down")
        self.disk.notice_forget()
        slot, was_served = self.models.slot_for_lease(model), self.catalog.is_served(model)
        if (limit := model.spec.concurrency_limit) and self._leases_by_name[model.name] >= limit:
            raise TooManyRequests(f"{model.name} has {limit} requests (concurrencyLimit)")
        self._leases_by_name[model.name] += 1
        ticket, state, arrival = next(self._tickets), state or RequestState(), time.monotonic()
        record = state.record
        answer = self._answers[ticket] = asyncio.get_running_loop().create_future()
        was_resident, was_alone = slot.state is State.RESIDENT, len(self._answers) == 1
        if for_job:
            self._job_tickets.add(ticket)
        self.scheduler.request(ticket, slot.id, arrival, state.client, state.keep_alive)
        try:
            with state.stoppable(
                lambda error: None if answer.done() else answer.set_exception(error)
            ):
                self.decide()
                if not slot.has_process and len(slot.waiting) == 1:
                    _prefetch(model)
                try:
                    backend = await answer
                except ModelUnavailable as failure:
                    await self.models.refresh(model.name)
                    has_made_way = was_served and not self.catalog.is_served(model)
                    if has_made_way or await read_disk(model.files.has_changed):
                        raise ModelChanged(str(failure)) from None
                    raise
            if for_job:
                self.disk.note_prompt(slot.id)
            # The switch begins once no other request is in the way.
            turn = arrival if was_alone else max(arrival, slot.process.resident_since)
            record.granted(arrival, switch_began=None if was_resident and turn == arrival else turn)
            if not was_resident and isinstance(backend, Worker):
                backend.when_awake(record.waited_for_wake)
            with self._sharing.holding(slot.id, record):
                yield backend
        finally:
            del self._answers[ticket]
            self._leases_by_name -= Counter([model.name])
            self._job_tickets.discard(ticket)
            self.scheduler.release(ticket, time.monotonic())
            self.decide()

    async def preload(self, model: Model) -> None:
        """Load a model that no request is waiting for. A failure is only logged."""
        try:
            async with self.lease(model):
                pass
        except OvswapError as error:
            if not (self.closed or self.models.history_of(model).failure):
                log.error("%s", error)

    async def dismiss(self, slot: int, *, unload: bool) -> None:
        if slot not in self.scheduler.slots:
            return
        grace = self.catalog.by_slot[slot].spec.worker.unload_timeout or self.policy.unload_timeout
        deadline = time.monotonic() + grace if unload else math.inf
        self.scheduler.dismiss(slot, unload=unload, deadline=deadline)
        done = self._dismissals.setdefault(slot, asyncio.Event())
        self.decide()
        await done.wait()

    def decide(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.closed:
            return
        now = time.monotonic()
        self._share_disk()
        for command in self.scheduler.decide(now):
            self.activity.set()
            model = self.catalog.by_slot[command.slot]
            match command:
                case Grant() | Refuse() if not self._is_awaited(command.ticket):
                    pass  # Its client has just gone.
                case Grant():
                    self._answers[command.ticket].set_result(self.fleet.backends[command.slot])
                case Refuse():
                    self._answers[command.ticket].set_exception(self._explain(command, model))
                case Dismissed() | Forget():
                    if done := self._dismissals.pop(command.slot, None):
                        done.set()
                    if isinstance(command, Forget):
                        self.models.forget(command.slot)
                case Start():
                    self._start(command, model)
                case LoadAheadOutcome():
                    self.fleet.timeline.settle(model.name, was_right=command.was_right)
                case Prefetch():
                    # The page cache would otherwise push out the weights that are in use.
                    if has_spare_memory(2 * model.usable().facts.weight_bytes):
                        _prefetch(model)
                case _:
                    self.fleet.carry_out(command, model)
        if self.scheduler.next_deadline < math.inf:
            delay = self.scheduler.next_deadline - now + 0.002
            self._timer = asyncio.get_running_loop().call_later(delay, self.decide)

    async def close(self) -> None:
        self.closed = True
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(ShuttingDown("the server is shutting down"))
        await asyncio.gather(self.fleet.close(), self.save_habits())
        await self.disk.close()
        for done in self._dismissals.values():
            done.set()

    def loaded(self, slot: int, report: Loaded) -> None:
        """Files that changed during the load may have given the worker another model's weights."""
        backend = self.fleet.backends[slot]

        def proceed(has_changed: asyncio.Future[bool]) -> None:
            if self.fleet.backends.get(slot) is not backend:
                return
            if has_changed.result():
                backend.stop("its files changed while it was loading")
            else:
                self._accept_load(slot, report)

        read_disk(self.catalog.by_slot[slot].files.has_changed).add_done_callback(proceed)

    def _accept_load(self, slot: int, report: Loaded) -> None:
        model, seconds = self.catalog.by_slot[slot], self.fleet.seconds_since_start(slot)
        work_seconds = sum(report.phases.values())
        phases = {"wait_for_process": max(0, seconds - work_seconds), **report.phases}
        report = msgspec.structs.replace(report, phases=phases)
        log.info("%s: loaded in %.1f s%s", model.name, seconds, account_of_load(model, report))
        self.fleet.timeline.note(model.name, "loaded", self.fleet.backends[slot].pid)
        if report.private_bytes is not None:
            self._remember(model, Measurement(report.private_bytes, work_seconds))
        self.scheduler.loaded(slot, time.monotonic())
        self.models.record(slot, History(report))
        self._remove_outdated_files(slot, model)
        self.decide()

    def _remove_outdated_files(self, slot: int, loaded: Model) -> None:
        if loaded.worker_plan and (entry := self.catalog.entries.get(loaded.name)):
            keys = [
                each.worker_plan.storage for each in (loaded, *entry.models) if each.worker_plan
            ]
            stores = loaded.worker_plan.load.capabilities.stores_conversations
            self.disk.worker_loaded(slot, keys, stores_conversations=stores)

    def grew(self, slot: int, size: int) -> None:
        model, seconds = self.catalog.by_slot[slot], self.scheduler.slots[slot].profile.load_seconds
        self._remember(model, Measurement(size, seconds))
        self.models.record(slot, self.models.history_of(model))
        self.decide()

    def _remember(self, model: Model, measurement: Measurement) -> None:
        assert model.plan is not None
        is_new = self.measurements.get(model.plan.fingerprint) is None
        self.measurements.remember(model.plan.fingerprint, measurement)
        if is_new and not (model.worker_plan and model.worker_plan.is_tenant):
            asyncio.get_running_loop().run_in_executor(None, self.measurements.save)

    def spilled(self, slot: int, report: Spilled) -> None:
        self.scheduler.spilled(slot, report.private_bytes, report.disk_bytes)
        self._reported_spills[slot] = report.disk_bytes
        self.disk.prune_soon()
        self.decide()

    def cannot_park(self, slot: int, cause: str) -> None:
        name = self.catalog.by_slot[slot].name
        if (key := (name, cause[:20])) not in self._parking_problems:
            self._parking_problems.add(key)
            log.warning("%s: cannot be parked, so it will be unloaded instead: %s", name, cause)
        self.scheduler.cannot_park(slot)
        self.decide()

    def exited(self, slot: int, cause: str) -> None:
        model, ended = self.catalog.by_slot[slot], self.scheduler.slots[slot]
        backend, history = self.fleet.remove(slot, model), self.models.history_of(model)
        if ended.state is not State.STOPPING and not self.closed:
            history = History(history.load, cause, backend.has_crashed)
            self.fleet.timeline.note(model.name, "failed", backend.pid, cause)
            log.error("%s: %s", model.name, cause)
        self.scheduler.exited(slot, time.monotonic())
        self._reported_spills.pop(slot, None)
        self.disk.worker_ended(slot)
        self.models.record(slot, history)
        self.decide()

    def _share_disk(self) -> None:
        """Spill files get what the compile caches and conversations leave of the budget."""
        if (room := self.disk.room_for_spills) != self.scheduler.limits.disk_budget:
            self.scheduler.limits = replace(self.scheduler.limits, disk_budget=room)

    def _unload_excess_spills(self) -> None:
        """A spill file cannot shrink, so those that a lower budget has no room for must go."""
        slots = [self.scheduler.slots[slot] for slot in self.fleet.backends]
        excess = sum(slot.process.disk for slot in slots) - self.disk.room_for_spills
        for slot in sorted(slots, key=lambda each: (each.is_active, each.last_used)):
            if excess > 0 and slot.process.disk:
                log.info("%s: unloading, since diskBudget has no room for it", slot.profile.name)
                self.scheduler.dismiss(slot.id, unload=True)
                excess -= slot.process.disk

    def _replace_to_forget(self, slots: list[int]) -> None:
        """Only a worker's end clears its caches, its tables of guesses and its spill file.

        Running requests finish first, and later ones wait for a new worker.
        """
        self.habits_file.keep_up()
        for slot in (self.scheduler.slots[each] for each in slots):
            model = self.catalog.by_slot[slot.id]
            if model.usable().facts.task != "text" and not slot.process.disk:
                continue
            log.info("%s: unloading, to forget its prompts", model.name)
            stays = slot.is_active and not slot.dismissal and self.catalog.is_served(model)
            self.scheduler.dismiss(slot.id, unload=True)
            if stays:
                self._reloads.add(reload := asyncio.create_task(self.preload(model)))
                reload.add_done_callback(self._reloads.discard)
        self.decide()

    def _is_awaited(self, ticket: int) -> bool:
        return ticket in self._answers and not self._answers[ticket].done()

    def _start(self, start: Start, model: Model) -> None:
        waiting = self.scheduler.slots[start.slot].waiting
        order = load_order(
            model,
            is_prewarm=start.prewarming,
            restore_latest_conversation=bool(start.expectation),
            job_follows=bool(waiting) and self._job_tickets.issuperset(waiting),
        )
        self.fleet.start(start, model, self.policy, order)
        if isinstance(worker := self.fleet.backends[start.slot], Worker) and model.worker_plan:
            worker.on_disk_report = self.disk.add_worker(
                start.slot,
                model.worker_plan.storage,
                worker.allow,
                restore_latest_conversation=bool(start.expectation),
            )

    def _explain(self, refuse: Refuse, model: Model) -> OvswapError:
        match refuse.refusal:
            case Refusal.FAILED:
                return self.models.failure_of(model)
            case Refusal.QUEUE_FULL:
                return TooManyRequests(f"{self.policy.max_queue} requests are waiting (maxQueue)")
            case Refusal.NEVER_FITS:
                profile = self.scheduler.slots[refuse.slot].profile
                return ModelUnavailable(
                    f"{model.name} needs {show_size(profile.resident_bytes)}, which a budget "
                    f"of {show_size(self.scheduler.limits.budgets[profile.pool])} does not leave "
                    "beside the pinned models; raise memoryBudget or unpin one"
                )


def _prefetch(model: Model) -> None:
    if plan := model.worker_plan:
        arguments = model.spec.worker.name, plan.facts.folder, plan.load.maps_weights
        asyncio.get_running_loop().run_in_executor(None, prefetch_files, *arguments)
