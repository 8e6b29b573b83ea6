"""Ask the front for space in the cache folders, and tell it which files have changed."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from ovswap.protocol.frames import Report
from ovswap.protocol.storage import DiskSpaceReply, DiskSpaceRequest, FilesChanged


class DiskBudget:
    """A worker's end of the disk budget. Until it is connected to a front, there is no limit."""

    def __init__(self) -> None:
        self._ask: Callable[[DiskSpaceRequest], DiskSpaceReply] = lambda _: DiskSpaceReply(
            is_granted=True
        )
        self._send: Callable[[list[Report]], None] = lambda _: None
        self._changed_paths: list[str] | None = None
        """Collected for one report, during a reservation."""

    def connect(
        self,
        ask: Callable[[DiskSpaceRequest], DiskSpaceReply],
        send: Callable[[list[Report]], None],
    ) -> None:
        self._ask, self._send = ask, send

    @contextlib.contextmanager
    def reserve(self, size: int, *, for_conversation: bool = False) -> Iterator[bool]:
        """Reserve `size` bytes until the `with` ends. Yields whether they were granted."""
        if not self._ask(DiskSpaceRequest(size=size, for_conversation=for_conversation)).is_granted:
            yield False
            return
        changed = self._changed_paths = []
        try:
            yield True
        finally:
            self._changed_paths = None
            self._send([FilesChanged(paths=changed)])

    def note_change(self, file: Path) -> None:
        if self._changed_paths is None:
            self._send([FilesChanged(paths=[str(file)])])
        else:
            self._changed_paths.append(str(file))


DISK_BUDGET = DiskBudget()
"""A process has one pipe to the front, whichever engine writes."""
