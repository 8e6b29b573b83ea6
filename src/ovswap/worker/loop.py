"""Read orders, step the engine, send reports; spill when there is nothing else to do."""

import os
from typing import assert_never

from ovswap.protocol.base import Cancel, Job, JobFailed, Outcome, Progress
from ovswap.protocol.engines import ENGINES
from ovswap.protocol.frames import Order, Report
from ovswap.protocol.handlers import Postprocess, Preprocess
from ovswap.protocol.loading import Fatal, Finish, Load, Open
from ovswap.protocol.parking import Spill, Spilled, SpillFailed, Wake
from ovswap.protocol.text import Generate
from ovswap.system import host
from ovswap.worker.cache_files.disk_budget import DISK_BUDGET
from ovswap.worker.channel import Channel
from ovswap.worker.handlers.text import TextHandler
from ovswap.worker.loading import get_ready, load_engine
from ovswap.worker.mapped.weights_file import mapped_weights
from ovswap.worker.parking import Parking, ParkingError
from ovswap.worker.parking.device import DeviceParking
from ovswap.worker.parking.wake_timer import WakeTimer
from ovswap.worker.weights.guard import WEIGHTS_CHANGED, WeightGuard

_QUIET_SECONDS = 1


class WorkerLoop:
    """Loads a worker's one model, and then serves the front's orders on a single thread."""

    def __init__(self, channel: Channel, parking: Parking | None) -> None:
        self._channel = channel
        self._parking = parking
        self._spill: Spill | None = None
        self._wake_timer: WakeTimer | None = None
        while isinstance(order := channel.receive(), Open):
            get_ready(order, channel.has_order)
        assert isinstance(order, Load)
        DISK_BUDGET.connect(channel.request_disk_space, channel.send)
        self._weights = WeightGuard(order)
        self._handler: TextHandler | None = None
        if order.handler and order.task == "text":
            self._handler = TextHandler(order.handler, channel.send)
        with self._weights.loading():
            self._engine, loaded = load_engine(order)
        self._takes_adapters = ENGINES[loaded.engine].takes_adapters
        self._engine.send, self._engine.reloading = self._send, self._weights.loading
        on_cpu = order.device == "CPU"
        self._device_parking = None if on_cpu else DeviceParking(self._engine, parking)
        channel.send([loaded])

    def run(self) -> None:
        engine = self._engine
        while True:
            if self._channel.has_order():
                self._handle(self._channel.receive())
            elif engine.busy and (engine.needs_steps or self._spill):
                self._send(engine.step())
            elif engine.has_unsaved_state and not self._parks_first():
                if self._spill or not self._channel.has_order(within=_QUIET_SECONDS):
                    self._check_weights()
                    engine.save_some()
            elif self._spill:
                self._channel.send([self._continue_spill(self._spill)])
            else:
                self._handle(self._channel.receive())

    def _parks_first(self) -> bool:
        return bool(self._spill and self._spill.park) and not self._engine.saving_delays_parking

    def _send(self, reports: list[Report]) -> None:
        self._check_weights()
        if (waking := self._wake_timer) and any(isinstance(each, Outcome) for each in reports):
            self._wake_timer, reports = None, [waking.report(), *reports]
        self._channel.send(reports)

    def _check_weights(self) -> None:
        """End the worker before it sends or stores anything that came from changed weights."""
        if not self._weights.is_intact():
            self._channel.send([Fatal(cause=WEIGHTS_CHANGED, may_be_device_fault=False)])
            os._exit(1)

    def _handle(self, order: Order) -> None:
        match order:
            case Preprocess() | Postprocess():
                assert self._handler is not None
                self._handler.submit(order)
            case Generate() if order.adapter and not self._takes_adapters:
                cause = "an adapter needs the paged engine, and its base fell back to another"
                self._channel.send([JobFailed(job=order.job, cause=cause)])
            case Job():
                self._spill = None
                self._check_weights()  # Reading a file that was cut short would be a SIGBUS.
                self._channel.send(self._engine.submit(order))
            case Cancel():
                self._engine.cancel(order.job)
                if self._handler:
                    self._handler.cancel(order.job)
            case Spill():
                self._spill = order
            case Wake():
                self._spill = None
                self._wake(restores=order.restore_latest_conversation)
            case Finish():
                while self._engine.has_unsaved_state:
                    self._check_weights()
                    self._engine.save_some()
                raise EOFError
            case Load() | Open():
                raise RuntimeError("this worker already holds a model")
            case _:
                assert_never(order)

    def _wake(self, *, restores: bool) -> None:
        if self._device_parking:
            self._check_weights()
            if awake := self._device_parking.wake(restore_latest_conversation=restores):
                self._channel.send([awake])
        elif self._parking:
            self._wake_timer = WakeTimer(self._parking, everything=restores)

    def _continue_spill(self, order: Spill) -> Report:
        try:
            if self._device_parking:
                self._check_weights()
                report: Report = self._device_parking.spill(order)
            else:
                report = self._spill_slice(order)
        except ParkingError as error:
            report = SpillFailed(cause=str(error))
        if not isinstance(report, Progress):
            self._spill = None
        return report

    def _spill_slice(self, order: Spill) -> Spilled | Progress:
        if self._parking is None:
            raise ParkingError("this worker cannot park")
        if not self._parking.spill_slice(order.disk_limit):
            return Progress()
        if order.park:
            self._parking.park(mapped_weights(), is_memory_needed=order.is_memory_needed)
        return Spilled(
            serial=order.serial,
            private_bytes=host.private_bytes(os.getpid()),
            disk_bytes=self._parking.disk_bytes(),
        )
