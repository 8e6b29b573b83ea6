"""One layer's keys or values, as blocks of raw bytes."""

import numpy as np
import openvino as ov

from ovswap.worker.devices import core


class HostBlocks:
    """The system gives a block its memory only when it is first written."""

    def __init__(self, kind: ov.Type, shape: list[int]) -> None:
        self.tensor = ov.Tensor(kind, shape)
        self._rows = self.tensor.data.reshape(shape[0], -1).view(np.uint8)
        self.block_bytes: int = self._rows.shape[1]

    def clear(self, block: int) -> None:
        """So that a block's file holds nothing of the sequence that had it before."""
        self._rows[block] = 0

    def read(self, block: int) -> memoryview:
        return memoryview(self._rows[block])

    def write(self, block: int, content: bytes | memoryview) -> None:
        self._rows[block] = np.frombuffer(content, np.uint8)


class DeviceBlocks:
    """The GPU plugin would accept an ordinary tensor too, and then give wrong results."""

    def __init__(self, device: str, kind: ov.Type, shape: list[int]) -> None:
        self.tensor = core().get_default_context(device).create_tensor(kind, ov.Shape(shape), {})
        zeros = ov.Tensor(kind, shape)
        zeros.data[:] = 0  # Attention multiplies unused places by zero, which a NaN would survive.
        self.tensor.copy_from(zeros)
        self._staging = HostBlocks(kind, [1, *shape[1:]])
        self._shape = shape
        self.block_bytes: int = self._staging.block_bytes

    def clear(self, block: int) -> None:
        """Do nothing, because zeroing a block would cost a transfer for each layer. Its unused
        rows keep an earlier sequence's values, and are stored with it."""

    def read(self, block: int) -> memoryview:
        self._region(block).copy_to(self._staging.tensor)
        return memoryview(bytes(self._staging.read(0)))

    def write(self, block: int, content: bytes | memoryview) -> None:
        self._staging.write(0, content)
        self._region(block).copy_from(self._staging.tensor)

    def _region(self, block: int) -> ov.RemoteTensor:
        begin, end = ov.Coordinate([block, 0, 0, 0]), ov.Coordinate([block + 1, *self._shape[1:]])
        return ov.RemoteTensor(self.tensor, begin, end)
