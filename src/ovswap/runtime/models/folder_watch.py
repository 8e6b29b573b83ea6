"""Learn of changes to models' folders from the system, instead of reading them all every second."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import ObservedWatch

from ovswap.runtime.maintenance import repeat

log = logging.getLogger("ovswap")

_POLL_SECONDS_PER_MODEL = 0.1
"""Reading a model's folder takes about a thousandth of this."""
_SETTLE_SECONDS = 0.3
_MIN_MODELS_TO_WATCH = 10
_CHANGES: list[type[events.FileSystemEvent]] = [
    *(events.FileCreatedEvent, events.FileDeletedEvent, events.FileMovedEvent),
    *(events.DirCreatedEvent, events.DirDeletedEvent, events.DirMovedEvent),
    events.FileClosedEvent,
]


class FolderWatch:
    """Calls `on_change` when files change near the models that `folders` gives. Network volumes
    send no notifications, so it also polls, at an interval that grows with the number of models."""

    def __init__(
        self,
        on_change: Callable[[], Awaitable[object]],
        folders: Callable[[], Collection[Path]],
        poll_seconds: float,
        root: Callable[[], Path | None] = lambda: None,
    ) -> None:
        """`root` is watched even while it holds no model."""
        self._on_change, self._folders, self._root = on_change, folders, root
        self._poll_seconds = poll_seconds
        self._changed = asyncio.Event()
        self._observer = Observer()
        self._watches: dict[Path, ObservedWatch | None] = {}

    async def run(self) -> None:
        self._observer.start()
        try:
            await self._wait()
            await repeat(self._on_change, self._wait)
        finally:
            self._observer.stop()

    async def _wait(self) -> None:
        folders, root = self._folders(), self._root()
        roots = {root} if root else _model_repositories(folders)
        if roots != self._watches.keys():
            await asyncio.to_thread(self._watch, roots, asyncio.get_running_loop())
        seconds = max(self._poll_seconds, len(folders) * _POLL_SECONDS_PER_MODEL)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds)
            await asyncio.sleep(_SETTLE_SECONDS)  # One call serves a burst of changes.
        self._changed.clear()

    def _watch(self, roots: set[Path], loop: asyncio.AbstractEventLoop) -> None:
        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has just closed.
                loop.call_soon_threadsafe(self._changed.set)

        for root in self._watches.keys() - roots:
            if watch := self._watches.pop(root):
                self._observer.unschedule(watch)
        for root in filter(Path.is_dir, roots - self._watches.keys()):
            try:
                self._watches[root] = self._observer.schedule(
                    _Handler(root, notify), str(root), recursive=True, event_filter=_CHANGES
                )
                notify()  # For what changed before the watch began.
            except OSError as error:
                log.warning("Changes in %s will be noticed late: %s", root, error)
                self._watches[root] = None


class _Handler(events.FileSystemEventHandler):
    """Leaves out hidden folders, where downloads are written."""

    def __init__(self, root: Path, notify: Callable[[], None]) -> None:
        self._root, self._notify = str(root), notify

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        paths = (str(each) for each in (event.src_path, event.dest_path) if each)
        inner = (Path(path.removeprefix(self._root)).parts for path in paths)
        if any(not any(part.startswith(".") for part in parts) for parts in inner):
            self._notify()


def _model_repositories(folders: Collection[Path]) -> set[Path]:
    """The parents that hold many models. Any other may be too large to watch, such as a home."""
    counts = Counter(folder.parent for folder in folders)
    return {parent for parent, count in counts.items() if count >= _MIN_MODELS_TO_WATCH}
