"""The processes behind the scheduler's slots, and the spare worker."""

import asyncio
import time

from ovswap.config.spec import Policy
from ovswap.protocol.loading import Load, Started
from ovswap.runtime.models.model import Model
from ovswap.runtime.monitoring.timeline import Timeline
from ovswap.runtime.processes.backend import Backend, Observer
from ovswap.runtime.processes.external_server import ExternalServer
from ovswap.runtime.processes.shared_worker import SharedWorker, SharedWorkerModel
from ovswap.runtime.processes.worker import Worker
from ovswap.scheduler.commands import Park, Spill, Start, Stop, Suspend, Wake


class Fleet:
    """Starts, wakes, parks and stops processes as the scheduler commands."""

    def __init__(self, observer: Observer, *, parking: bool) -> None:
        self.backends: dict[int, Backend] = {}
        self.timeline = Timeline()
        self._observer = observer
        self._parking = parking
        self._spare: Worker | None = None
        self._spare_devices: list[str] = []
        self._shared: SharedWorker | None = None
        self._needs_own_worker: set[str] = set()
        """Small models that were loading when the shared worker died, and so may be the cause."""

    def expect(self, devices: set[str], *, parking: bool) -> None:
        """What the next spare workers should get ready for."""
        # A worker that may be parked should not carry a GPU's driver with it.
        self._spare_devices = [] if parking and "CPU" in devices else sorted(devices)
        self._parking = parking
        if parking and self._spare and not self._spare.may_park:
            self._spare.stop("parking has been turned on")

    async def first_report(self) -> Started:
        return await asyncio.shield(self.keep_spare().started)

    def keep_spare(self) -> Worker:
        if self._spare is None or not self._spare.is_alive:
            self._spare = Worker(self._spare_devices, may_park=self._parking)
        return self._spare

    def start(self, command: Start, model: Model, policy: Policy, load: Load | None) -> None:
        slot = command.slot
        if (
            load
            and model.usable().is_tenant
            and model.usable().fingerprint not in self._needs_own_worker
        ):
            if not (self._shared and self._shared.worker.is_alive):
                self._shared = SharedWorker(self._take_spare(), policy)
            self.backends[slot] = SharedWorkerModel(
                slot, model.name, load, self._shared, self._observer
            )
        elif load:
            backend = self._take_spare()
            backend.assign(slot, model.name, load, policy, self._observer)
            self.backends[slot] = backend
        else:
            assert model.spec.worker.launch is not None
            grace = model.spec.worker.unload_timeout or policy.unload_timeout
            self.backends[slot] = ExternalServer(
                slot, model.name, model.spec.worker.launch, grace, self._observer
            )
        reason = "prewarming" if command.prewarming else command.expectation
        pid, is_ahead = self.backends[slot].pid, bool(command.expectation)
        self.timeline.arriving(model.name, "loading", pid, reason, ahead=is_ahead)

    def carry_out(self, command: Stop | Wake | Park | Spill | Suspend, model: Model) -> None:
        backend = self.backends[command.slot]
        match command:
            case Stop():
                self.timeline.leaving(
                    model.name, "unloaded", backend.pid, command.reason, command.successor
                )
                backend.retire(f"it was unloaded ({command.reason})")
            case Suspend():
                backend.freeze(frozen=command.frozen)
            case Wake() if isinstance(backend, Worker):
                is_ahead = bool(command.expectation)
                backend.wake(restore_latest_conversation=is_ahead)
                self.timeline.arriving(
                    model.name, "woken", backend.pid, command.expectation, ahead=is_ahead
                )
            case Park():
                self.timeline.leaving(
                    model.name, "parked", backend.pid, command.reason, command.successor
                )
            case Spill() if isinstance(backend, Worker):
                backend.spill(
                    command.disk_limit, park=command.park, is_memory_needed=command.is_memory_needed
                )

    def remove(self, slot: int, model: Model) -> Backend:
        backend = self.backends.pop(slot)
        if isinstance(backend, SharedWorkerModel) and backend.crashed_while_loading:
            self._needs_own_worker.add(model.usable().fingerprint)
        return backend

    def watch(self) -> None:
        for backend in *self.backends.values(), *([self._shared.worker] if self._shared else ()):
            backend.watch()

    def _take_spare(self) -> Worker:
        worker, self._spare = self.keep_spare(), None
        return worker

    def seconds_since_start(self, slot: int) -> float:
        return time.monotonic() - self.backends[slot].began

    async def close(self) -> None:
        everyone = [*self.backends.values(), *filter(None, [self._spare])]
        everyone += [self._shared.worker] if self._shared else []
        for backend in everyone:
            backend.retire("the server is shutting down")
        await asyncio.gather(*(backend.ended() for backend in everyone))
