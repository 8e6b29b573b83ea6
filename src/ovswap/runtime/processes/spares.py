"""Workers that have done all of a load that needs no model, and wait for one."""

from collections.abc import Collection

from ovswap.protocol.loading import Load, Open
from ovswap.runtime.processes.worker import Worker


class Spares:
    """Keeps one spare, or two where CPU models that may park are served beside others.

    A spill needs every thread at rest, so such a model's worker should not carry a GPU's driver.
    """

    def __init__(self, *, parking: bool) -> None:
        self._parking = parking
        self._general: Worker | None = None
        self._for_devices: Worker | None = None
        self._is_split = False
        self._order = Open()

    @property
    def workers(self) -> list[Worker]:
        return list(filter(None, [self._general, self._for_devices]))

    def prepare_for(self, loads: Collection[Load], *, parking: bool) -> None:
        on_devices = [load for load in loads if load.device != "CPU"]
        may_spill = parking and len(on_devices) < len(loads)
        was_split, self._is_split = self._is_split, may_spill and bool(on_devices)
        devices = sorted({load.device for load in (on_devices if parking else loads)})
        order = Open(devices=devices, engines=sorted({load.engine for load in on_devices}))
        is_new = order != self._order or was_split != self._is_split
        self._order, self._parking = order, parking
        if self._general and parking and not self._general.may_park:
            self._general.stop("parking has been turned on")
        if self._general and may_spill and self._general.has_opened_devices:
            self._general.stop("it has a driver that a CPU model should not carry")
        if self._for_devices and not self._is_split:
            self._for_devices.stop("one spare is enough now")
        if is_new and (ready := self._for_devices if self._is_split else self._general):
            ready.open(order)

    def drop_device_contexts(self) -> None:
        """Call when a device has failed, since a driver's reset can spoil older contexts."""
        for spare in self.workers:
            if spare.has_opened_devices:
                spare.stop("a device has failed")

    def replenish(self) -> Worker:
        """Start those that are missing. Gives the one that any model can use."""
        if self._is_split and not (self._for_devices and self._for_devices.is_alive):
            self._for_devices = Worker()
            self._for_devices.open(self._order)
        return self._replenish_general()

    def take(self, load: Load) -> Worker:
        if load.device != "CPU" and self._for_devices and self._for_devices.is_alive:
            worker, self._for_devices = self._for_devices, None
        else:
            worker, self._general = self._replenish_general(), None
        return worker

    def _replenish_general(self) -> Worker:
        if self._general is None or not self._general.is_alive:
            self._general = Worker(may_park=self._parking)
            if not self._is_split:
                self._general.open(self._order)
        return self._general
