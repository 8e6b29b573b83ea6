"""Tell the scheduler how much may be parked on devices, and keep its findings across restarts."""

import contextlib
import logging
import time
from pathlib import Path

import msgspec

from ovswap.config import home
from ovswap.runtime.planning.machine import spare_commit
from ovswap.scheduler.core import Scheduler
from ovswap.scheduler.wake_judge import WakeRecord
from ovswap.store.files import write_atomically

log = logging.getLogger("ovswap")

_VERSION = 1
_MAX_ENTRIES = 2000
_RETRY_SECONDS = 30 * 86400
"""One bad moment should not turn parking off for the life of a driver."""


class _File(msgspec.Struct):
    version: int
    records: dict[str, WakeRecord]


class PagingMonitor:
    """The I/O around the scheduler's `WakeJudge` and its commit budget."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._file = home.wake_records_file()
        scheduler.wake_judge.records = read_wake_records(self._file)

    def read_commit_limit(self) -> bool:
        """Whether the system is near it."""
        self._scheduler.note_spare_commit(spare := spare_commit())
        return spare < 0

    def note_verdict(self, model: str, problem: str | None) -> None:
        if problem:
            log.warning("%s: it will be unloaded instead of parked, since %s", model, problem)
        else:
            log.info("%s: it will be parked again, since a load was no quicker", model)
        self.save()

    def save(self) -> None:
        write_wake_records(self._file, self._scheduler.wake_judge.records)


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
