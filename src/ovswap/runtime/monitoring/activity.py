"""The running and the latest requests, for the page, the log and the metrics."""

import contextlib
import itertools
import logging
import re
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator

from ovswap.errors import Cancelled
from ovswap.runtime.monitoring.record import RequestRecord
from ovswap.runtime.request_state import RequestState

log = logging.getLogger("ovswap")

_MAX_RECORDS = 500
_MAX_CHARACTERS = 4000


def request_id(offered: object) -> str:
    """The client's own, if it is fit for a log and a header."""
    is_valid = isinstance(offered, str) and re.fullmatch(r"[!-~]{1,128}", offered)
    return str(offered) if is_valid else f"req_{secrets.token_hex(8)}"


class Activity:
    """The records of the requests that are running, and of the latest that have finished."""

    def __init__(self) -> None:
        self.running: dict[int, RequestState] = {}
        self.finished: deque[RequestRecord] = deque(maxlen=_MAX_RECORDS)
        self.listeners: list[Callable[[RequestRecord], None]] = []
        self.records_prompts = False
        self._ids = itertools.count(1)

    @contextlib.contextmanager
    def tracking(self, interface: str, route: str, own_id: str) -> Iterator[RequestState]:
        """The request is listed only once `note_model` has been called."""
        record = RequestRecord(route[:200], interface, own_id)
        try:
            yield RequestState(record)
        finally:
            if self.running.pop(record.id, None):
                record.ended_at, record.status = time.monotonic(), record.status or Cancelled.status
                self.finished.append(record)
                log.info("%s: %s", record.model, record.summary())
                for listener in self.listeners:
                    listener(record)

    def note_model(self, state: RequestState, name: str, version: int, task: str | None) -> None:
        record = state.record
        record.id = record.id or next(self._ids)
        record.model, record.version, record.task = name, version, task
        self.running[record.id] = state

    def records(self) -> list[RequestRecord]:
        return [*(state.record for state in self.running.values()), *self.finished]

    def note_prompt(self, record: RequestRecord, text: Callable[[], str]) -> None:
        if self.records_prompts:
            record.prompt = text()[-_MAX_CHARACTERS:]

    def set_record_prompts(self, wanted: bool, asked_by: str = "the config") -> None:
        if wanted != self.records_prompts:
            change = "started" if wanted else "stopped"
            log.warning("The recording of prompts was %s by %s", change, asked_by)
        self.records_prompts = wanted
        for record in () if wanted else self.records():
            record.prompt = None
