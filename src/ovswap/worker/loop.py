"""Read orders, step the engine, send reports; spill when there is nothing else to do."""

import os
import time
from typing import assert_never

from ovswap.protocol import (
    Cancel,
    Job,
    Load,
    Loaded,
    Order,
    Progress,
    Report,
    Spill,
    Spilled,
    SpillFailed,
    Wake,
)
from ovswap.system import host
from ovswap.worker.channel import Channel
from ovswap.worker.engines import build_engine
from ovswap.worker.parking import Parking, ParkingError


class WorkerLoop:
    def __init__(self, channel: Channel, parking: Parking | None) -> None:
        self._channel = channel
        self._parking = parking
        self._spill: Spill | None = None
        order = channel.receive()
        assert isinstance(order, Load)
        began = time.perf_counter()
        self._engine = build_engine(order)
        built = time.perf_counter()
        self._engine.warm_up(thorough=order.unhurried)
        loaded = Loaded(
            private_bytes=host.private_bytes(os.getpid()),
            build_seconds=built - began,
            warm_up_seconds=time.perf_counter() - built,
        )
        channel.send([loaded])

    def run(self) -> None:
        while True:
            if self._channel.has_order() or not (self._engine.busy or self._spill):
                self._obey(self._channel.receive())
            elif self._engine.busy:
                self._channel.send(self._engine.step())
            elif self._spill:
                self._channel.send([self._spill_slice(self._spill)])

    def _obey(self, order: Order) -> None:
        match order:
            case Job():
                self._spill = None
                self._channel.send(self._engine.submit(order))
            case Cancel():
                self._engine.cancel(order.job)
            case Spill():
                self._spill = order
            case Wake():
                self._spill = None
                if self._parking:
                    self._parking.wake()
            case Load():
                raise RuntimeError("this worker already holds a model")
            case _:
                assert_never(order)

    def _spill_slice(self, order: Spill) -> Report:
        try:
            if self._parking is None:
                raise ParkingError("this worker cannot park")
            if not self._parking.spill_slice(order.disk_limit):
                return Progress()
            if order.park:
                self._parking.rest()
            report: Report = Spilled(
                serial=order.serial,
                private_bytes=host.private_bytes(os.getpid()),
                disk_bytes=self._parking.disk_bytes(),
            )
        except ParkingError as error:
            report = SpillFailed(cause=str(error))
        self._spill = None
        return report
