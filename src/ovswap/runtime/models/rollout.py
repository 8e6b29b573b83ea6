"""Try each new version in the background, while the one before it goes on answering."""

import asyncio
from pathlib import Path

from ovswap.runtime.dispatcher import Dispatcher
from ovswap.runtime.models.folder_watch import FolderWatch

_SETTLE_SECONDS = 0.5


class Rollout:
    """Only loads the new version. `reconcile` lets it take over once that has worked."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._tried: set[int] = set()
        self._lock = asyncio.Lock()

    def watch(self, poll_seconds: float) -> FolderWatch:
        def folders() -> list[Path]:
            models = (entry.newest for entry in self._dispatcher.catalog.entries.values())
            return [m.files.folder.parent for m in models if m.is_versioned and m.files.folder]

        return FolderWatch(self.try_new_versions, folders, poll_seconds)

    async def try_new_versions(self, *, retry_failed: bool = False) -> None:
        """With `retry_failed`, versions that have failed get another try."""
        models = self._dispatcher.models
        async with self._lock:
            await models.look_for_versions()
            self._tried = set() if retry_failed else self._tried & models.catalog.by_slot.keys()
            for name, entry in models.catalog.entries.items():
                slot = entry.newest.slot
                if entry.is_rolling_out and slot is not None and slot not in self._tried:
                    await self._try(name, slot)

    async def _try(self, name: str, slot: int) -> None:
        models = self._dispatcher.models
        await asyncio.sleep(_SETTLE_SECONDS)
        await models.refresh(name)
        entry = models.catalog.entries.get(name)
        if entry and entry.newest.slot == slot:  # Otherwise it is still being copied.
            self._tried.add(slot)
            await self._dispatcher.preload(entry.newest)
