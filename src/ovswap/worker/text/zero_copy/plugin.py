"""What OpenVINO's GPU plugin needs in order to share a blob's pages, and whether it did so."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ovswap.protocol.zero_copy import ZERO_COPY_VARIABLE, is_xe2_or_later
from ovswap.worker.cache_files.mapping import ReadOnlyMapping
from ovswap.worker.devices import core

_PAGE_BYTES = 4096


class ImportedBlob(NamedTuple):
    compiled: Any
    mapping: ReadOnlyMapping | None
    """It has to outlive the compiled model. None if the plugin has copied all that it needs."""
    is_zero_copy: bool


def users_choice() -> bool | None:
    value = os.environ.get(ZERO_COPY_VARIABLE)
    return value.upper() in ("YES", "ON", "TRUE", "1") if value else None


def is_one_gpu(device: str) -> bool:
    return bool(re.fullmatch(r"GPU(\.\d+)?", device))


def supports_zero_copy(device: str) -> bool:
    """The plugin's own condition: an integrated GPU from Xe2 on, with unified shared memory."""
    if not is_one_gpu(device):
        return False
    return (
        is_xe2_or_later(core().get_property(device, "DEVICE_ARCHITECTURE"))
        and "INTEGRATED" in str(core().get_property(device, "DEVICE_TYPE"))
        and "GPU_USM_MEMORY" in core().get_property(device, "OPTIMIZATION_CAPABILITIES")
    )


def pad_to_page(file: BinaryIO) -> None:
    """The plugin makes one buffer as long as the file. A driver may copy one that ends mid-page."""
    file.write(bytes(-file.seek(0, os.SEEK_END) % _PAGE_BYTES))


def import_blob(
    blob: Path, device: str, properties: dict[str, Any], *, zero_copy: bool | None
) -> ImportedBlob:
    """For any device but the CPU. With None, the plugin does as it did last, or else copies."""
    mapping = ReadOnlyMapping(blob)
    try:
        if not is_one_gpu(device):  # Another plugin may go on reading the blob.
            return ImportedBlob(
                core().import_model(mapping.tensor, device, properties), mapping, False
            )
        before = _buffer_bytes(device)
        with _variable_set_to(zero_copy):
            compiled = core().import_model(mapping.tensor, device, properties)
    except BaseException:
        mapping.close()  # Windows would not let a damaged blob be deleted.
        raise
    if _buffer_bytes(device) - before >= mapping.size:
        return ImportedBlob(compiled, mapping, True)
    mapping.close()
    return ImportedBlob(compiled, None, False)


def _buffer_bytes(device: str) -> int:
    """A shared blob counts here in whole, whereas copied weights are in unified shared memory."""
    return int(core().get_property(device, "GPU_MEMORY_STATISTICS")["cl_mem"])


@contextlib.contextmanager
def _variable_set_to(value: bool | None) -> Iterator[None]:
    users_value = os.environ.get(ZERO_COPY_VARIABLE)
    if value is not None:
        os.environ[ZERO_COPY_VARIABLE] = "YES" if value else "NO"
    try:
        yield
    finally:
        os.environ.pop(ZERO_COPY_VARIABLE, None)
        if users_value is not None:
            os.environ[ZERO_COPY_VARIABLE] = users_value
