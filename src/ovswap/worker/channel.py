"""The worker's end of the pipe. It has no reader thread, since none may work during a spill."""

import os
import threading
from collections import deque

from ovswap.protocol.frames import FRAME_HEADER, Order, Report, decode_order, frame
from ovswap.protocol.storage import DiskSpaceReply, DiskSpaceRequest
from ovswap.protocol.tensors import Infer
from ovswap.system import host


class Channel:
    """Takes over standard input and output. Only the main thread receives, and any may send."""

    def __init__(self) -> None:
        self._incoming = open(os.dup(0), "rb", buffering=0)  # noqa: SIM115
        self._outgoing = open(os.dup(1), "wb")  # noqa: SIM115
        os.dup2(2, 1)  # Libraries print; that must not land among the frames.
        with open(os.devnull, "rb") as null:  # Nor may a handler's child read our orders.
            os.dup2(null.fileno(), 0)
        self._send_lock = threading.Lock()
        self._deferred: deque[Order] = deque()

    def has_order(self, within: float = 0) -> bool:
        """Waits up to `within` seconds for one."""
        return bool(self._deferred) or host.has_input(self._incoming.fileno(), within)

    def receive(self) -> Order:
        order = self._deferred.popleft() if self._deferred else self._read_message()
        assert not isinstance(order, DiskSpaceReply)
        return order

    def request_disk_space(self, wanted: DiskSpaceRequest) -> DiskSpaceReply:
        """Ask for disk space, and wait. Orders that come first are kept for `receive`."""
        self.send([wanted])
        while not isinstance(message := self._read_message(), DiskSpaceReply):
            self._deferred.append(message)
        return message

    def _read_message(self) -> Order | DiskSpaceReply:
        (length,) = FRAME_HEADER.unpack(self._read(FRAME_HEADER.size))
        order: Order | DiskSpaceReply = decode_order(self._read(length))
        if isinstance(order, Infer):
            order.buffers[:] = map(self._read, order.buffers)
        return order

    def send(self, reports: list[Report]) -> None:
        if reports:
            content = frame(reports)
            with self._send_lock:
                self._outgoing.write(content)
                self._outgoing.flush()

    def _read(self, length: int) -> bytearray:
        content = bytearray(length)
        rest = memoryview(content)
        while rest:
            count = self._incoming.readinto(rest)
            if not count:
                raise EOFError
            rest = rest[count:]
        return content
