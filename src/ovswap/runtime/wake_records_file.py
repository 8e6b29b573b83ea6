"""What the scheduler has learned of parking on each device and driver, kept across restarts."""

import contextlib
import time
from pathlib import Path

import msgspec

from ovswap.scheduler.wake_judge import WakeRecord
from ovswap.store.files import write_atomically

_VERSION = 1
_MAX_ENTRIES = 2000
_RETRY_SECONDS = 30 * 86400
"""One bad moment should not turn parking off for the life of a driver."""


class _File(msgspec.Struct):
    version: int
    records: dict[str, WakeRecord]


def read_wake_records(file: Path) -> dict[str, WakeRecord]:
    """If the file is unusable, everything is measured again."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        stored = msgspec.json.decode(file.read_bytes(), type=_File)
        if stored.version == _VERSION:
            return {key: _unexpired(record) for key, record in stored.records.items()}
    return {}


def write_wake_records(file: Path, records: dict[str, WakeRecord]) -> None:
    kept = [(key, record) for key, record in records.items() if record != WakeRecord()]
    if kept or file.exists():
        with contextlib.suppress(OSError):
            content = msgspec.json.encode(_File(_VERSION, dict(kept[-_MAX_ENTRIES:])))
            write_atomically(file, content.decode())


def _unexpired(record: WakeRecord) -> WakeRecord:
    is_recent = time.time() - record.noted_at < _RETRY_SECONDS
    return record if is_recent else WakeRecord(load_seconds=record.load_seconds)
