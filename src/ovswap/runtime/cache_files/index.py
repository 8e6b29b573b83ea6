"""A running total of the cache's files, and the order in which they are to go."""

import contextlib
import heapq
import math
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ovswap.runtime.cache_files import layout
from ovswap.system.private_files import UNFINISHED

_ABANDONED_SECONDS = 3600


class Pruned(NamedTuple):
    size: int
    """Of what is left."""
    next_expiry: float


class _Folder:
    """One model's files. Workers renew a file's time without a report, so the time is read again
    before the file is deleted."""

    def __init__(self, cache: Path, folder: str) -> None:
        self.size = 0
        self.sizes: dict[str, int] = {}
        self._cache, self._folder = cache, folder
        self._queue: list[tuple[float, str]] = []
        """A heap, by the last known use. It can still hold files that are gone."""
        self._undeletable: list[tuple[float, str]] = []

    @property
    def oldest_use(self) -> float:
        return self._queue[0][0] if self._queue else math.inf

    def record(self, name: str, status: os.stat_result | None) -> None:
        if status and name not in self.sizes:
            heapq.heappush(self._queue, (status.st_mtime, name))
        self.size -= self.sizes.pop(name, 0)
        if status:
            self.sizes[name] = status.st_size
            self.size += status.st_size

    def refresh(self, name: str) -> os.stat_result | None:
        status = None
        with contextlib.suppress(OSError):
            status = os.lstat(self._cache / self._folder / name)
        self.record(name, status)
        return status

    def remove(self, name: str) -> bool:
        if is_removed := layout.remove_file(self._cache, self._folder, name):
            self.record(name, None)
        return is_removed

    def remove_oldest(self) -> None:
        """Unless it turns out to have been used since, and so is no longer the oldest."""
        used_at, name = heapq.heappop(self._queue)
        if name in self.sizes and (status := self.refresh(name)):
            if status.st_mtime > used_at:
                heapq.heappush(self._queue, (status.st_mtime, name))
            elif not self.remove(name):
                self._undeletable.append((used_at, name))

    def retry_deletions(self) -> None:
        while self._undeletable:
            heapq.heappush(self._queue, self._undeletable.pop())


class FileIndex:
    """Knows each file's size and last use, so that a write costs no walk through the store.

    Not thread-safe. Folders are named as in `layout`.
    """

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._folders: dict[str, _Folder] = {}

    @property
    def folders(self) -> list[str]:
        return [name for name, folder in self._folders.items() if folder.sizes]

    @property
    def size(self) -> int:
        return sum(folder.size for folder in self._folders.values())

    def recount_all(self, kind: str) -> None:
        known = (each for each in self._folders if each.startswith(f"{kind}/"))
        for folder in {*known, *layout.model_folders(self._cache, kind)}:
            self.recount(folder)

    def recount(self, folder: str) -> None:
        files = self._folders[folder] = _Folder(self._cache, folder)
        abandoned_by = time.time() - _ABANDONED_SECONDS
        for name, status in layout.own_files(self._cache, folder):
            files.record(name, status)
            if UNFINISHED in name and status.st_mtime < abandoned_by:
                files.remove(name)
        if not files.sizes:
            del self._folders[folder]

    def note(self, folder: str, names: Iterable[str]) -> None:
        """These may have been written or removed."""
        files = self._folders.setdefault(folder, _Folder(self._cache, folder))
        for name in names:
            files.refresh(name)

    def remove(self, folder: str, is_chosen: Callable[[str], bool] = lambda _: True) -> None:
        if files := self._folders.get(folder):
            for name in list(filter(is_chosen, files.sizes)):
                files.remove(name)

    def prune(
        self, lifetime_of: Callable[[str], float | None], limit: int, used_before: float = math.inf
    ) -> Pruned:
        """Delete what has expired, then what was used longest ago, down to the limit.

        A folder whose lifetime is None is neither counted nor touched. Only files that were last
        `used_before` that time go for the limit's sake.
        """
        now, lifetimes = time.time(), dict[_Folder, float]()
        for name, folder in list(self._folders.items()):
            if not folder.sizes:
                del self._folders[name]
            elif (lifetime := lifetime_of(name)) is not None:
                lifetimes[folder] = lifetime
                folder.retry_deletions()
                while folder.oldest_use < (now - lifetime if lifetime else math.inf):
                    folder.remove_oldest()
        size = sum(folder.size for folder in lifetimes)
        while size > limit and lifetimes:
            folder = min(lifetimes, key=lambda each: each.oldest_use)
            if folder.oldest_use >= used_before:
                break
            size -= folder.size
            folder.remove_oldest()
            size += folder.size
        expiries = (folder.oldest_use + lifetime for folder, lifetime in lifetimes.items())
        return Pruned(size, min(expiries, default=math.inf))
