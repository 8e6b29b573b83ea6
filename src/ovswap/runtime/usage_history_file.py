"""Keep the scheduler's usage history across restarts."""

import contextlib
import logging
import time
from pathlib import Path

import msgspec

from ovswap.scheduler.predictor import Predictor
from ovswap.scheduler.usage_history import BaseRate, TransitionCounts, UsageHistory
from ovswap.store.files import write_atomically

log = logging.getLogger("ovswap")

_VERSION = 1


class _File(msgspec.Struct):
    version: int
    successors: list[tuple[tuple[str, ...], TransitionCounts]]
    surprises: dict[str, BaseRate]


class UsageHistoryFile:
    """Reads and writes habits.json. If either fails, the history is only learned again."""

    def __init__(self, file: Path, predictor: Predictor) -> None:
        self._file = file
        self._predictor = predictor
        self._saved_at_request: int | None = None
        self._is_on_disk = False
        try:
            predictor.history, self._is_on_disk = _decode(file.read_bytes()), True
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            log.warning("%s is ignored, and will be replaced: %s", file, error)
        self.refresh()

    def refresh(self) -> None:
        """Notice `ovswap forget`, and follow the wall clock, which runs during a sleep."""
        self._predictor.wall_clock_offset = time.time() - time.monotonic()
        if self._is_on_disk and not self._file.exists():
            self._predictor.forget()
            self._is_on_disk, self._saved_at_request = False, None

    def unsaved(self) -> str | None:
        """What to `write`, if the history has changed."""
        self.refresh()
        if self._saved_at_request == self._predictor.requests_seen:
            return None
        self._saved_at_request, history = self._predictor.requests_seen, self._predictor.history
        content = _File(_VERSION, list(history.transitions.items()), history.base_rates)
        return msgspec.json.encode(content).decode()

    def write(self, content: str) -> None:
        with contextlib.suppress(OSError):
            write_atomically(self._file, content)
            self._is_on_disk = True


def _decode(content: bytes) -> UsageHistory:
    stored = msgspec.json.decode(content, type=_File)
    history = UsageHistory(dict(stored.successors), stored.surprises)
    if stored.version != _VERSION:
        raise ValueError(f"it has version {stored.version}")
    if not history.is_valid():
        raise ValueError("its counts are impossible")
    return history
