"""Keep the scheduler's habits across restarts."""

import contextlib
import logging
import time
from pathlib import Path

import msgspec

from ovswap.scheduler.forecast import Forecast
from ovswap.scheduler.usage_history import BaseRate, TransitionCounts, UsageHistory
from ovswap.store.files import write_atomically

log = logging.getLogger("ovswap")

_VERSION = 1


class _File(msgspec.Struct):
    version: int
    successors: list[tuple[tuple[str, ...], TransitionCounts]]
    surprises: dict[str, BaseRate]


class UsageHistoryFile:
    """Only a hint: a file that cannot be read or written means learning again."""

    def __init__(self, file: Path, forecast: Forecast) -> None:
        self._file = file
        self._forecast = forecast
        self._saved_at_request: int | None = None
        self._is_on_disk = False
        try:
            forecast.habits, self._is_on_disk = _decode(file.read_bytes()), True
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            log.warning("%s is ignored, and will be replaced: %s", file, error)
        self.keep_up()

    def keep_up(self) -> None:
        """Follow the calendar, which runs on while a laptop sleeps, and `ovswap forget`."""
        self._forecast.date_offset = time.time() - time.monotonic()
        if self._is_on_disk and not self._file.exists():
            self._forecast.forget()
            self._is_on_disk, self._saved_at_request = False, None

    def unsaved(self) -> str | None:
        """What to `write`, if there is news."""
        self.keep_up()
        if self._saved_at_request == self._forecast.requests_seen:
            return None
        self._saved_at_request, habits = self._forecast.requests_seen, self._forecast.habits
        content = _File(_VERSION, list(habits.successors.items()), habits.surprises)
        return msgspec.json.encode(content).decode()

    def write(self, content: str) -> None:
        with contextlib.suppress(OSError):
            write_atomically(self._file, content)
            self._is_on_disk = True


def _decode(content: bytes) -> UsageHistory:
    stored = msgspec.json.decode(content, type=_File)
    habits = UsageHistory(dict(stored.successors), stored.surprises)
    if stored.version != _VERSION:
        raise ValueError(f"it has version {stored.version}")
    if not habits.is_sound():
        raise ValueError("its counts are impossible")
    return habits
