"""The slow half of the disk cache: the file operations, which run in its thread."""

import contextlib
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from ovswap.runtime.cache_files import layout
from ovswap.runtime.cache_files.conversions import ConversionFiles
from ovswap.runtime.cache_files.index import FileIndex
from ovswap.runtime.cache_files.servers import ServerRegistry
from ovswap.system import host
from ovswap.system.private_files import UNFINISHED

_COMPILED_SECONDS = 90 * 86400


class CacheState(NamedTuple):
    size: int
    next_expiry: float
    held_bytes: int
    """The part of the size that is responses, or conversions which may not be deleted."""
    removed_conversions: list[Path]


class CacheCleaner:
    """Counts, moves and deletes cache files, but none that another server uses. Not thread-safe."""

    def __init__(self, cache: Path, notes: Path) -> None:
        self._cache = cache
        self.index = FileIndex(cache)
        self.responses = FileIndex(cache)
        """Apart from the other files, which can be made again and must not push them out."""
        self.conversions = ConversionFiles(cache / layout.LIBRARIES)
        self._servers = ServerRegistry(notes)
        self._conversation_ttl = 0.0
        self._has_counted = False

    def serve(self, folders: Iterable[str], conversation_ttl: float) -> None:
        self._conversation_ttl = conversation_ttl
        self._servers.serve({folder: self._own_lifetime(folder) for folder in folders})

    def prune(
        self, limit: int, responses_limit: int, in_use: Collection[Path], unfinished: Path | None
    ) -> CacheState:
        """Files and conversions go in one order, by their last use. The `unfinished` conversion is
        not counted, since the limit allows for it. Responses go only for their own limit's sake."""
        self._sync()
        responses = self.responses.prune(self._lifetime_of, responses_limit)
        limit -= responses.size
        conversions = [
            each for each in self.conversions.listed(in_use) if each.folder != unfinished
        ]
        converted, removed = sum(each.size for each in conversions), []
        for each in (each for each in conversions if each.is_spare):
            left = self.index.prune(self._lifetime_of, limit - converted, each.used_at).size
            if left + converted <= limit:
                break
            if self.conversions.remove(each.folder):
                converted -= each.size
                removed.append(each.folder)
        size, next_expiry = self.index.prune(self._lifetime_of, limit - converted)
        held = sum(each.size for each in conversions if not each.is_spare)
        size, next_expiry = size + converted, min(next_expiry, responses.next_expiry)
        return CacheState(size + responses.size, next_expiry, held + responses.size, removed)

    def free_disk(self, size: int, in_use: Collection[Path]) -> list[Path]:
        """Delete conversions until their disk has this much free. Gives their folders."""
        spare = (each.folder for each in self.conversions.listed(in_use) if each.is_spare)
        needed = (folder for folder in spare if self.free_bytes(layout.LIBRARIES) < size)
        return [folder for folder in needed if self.conversions.remove(folder)]

    def free_bytes(self, kind: str) -> int:
        """On the disk that holds this kind of file."""
        with contextlib.suppress(OSError):
            (self._cache / kind).mkdir(mode=0o700, parents=True, exist_ok=True)
            return shutil.disk_usage(self._cache / kind).free
        return 0

    def note(self, paths: list[str], *, is_forgotten: bool) -> None:
        """A worker has written or removed these files."""
        names: dict[str, set[str]] = {}
        for path in paths:
            parts = Path(path).relative_to(self._cache).parts
            names.setdefault("/".join(parts[:3]), set()).add("/".join(parts[3:]))
        for folder, own in names.items():
            self.index.note(folder, own)
            if layout.holds_conversations(folder) and is_forgotten:
                self.index.remove(folder, own.__contains__)

    def remove_unfinished(self, folder: str, *, delete_all: bool = False) -> None:
        """Delete the unfinished files of a worker that ended in the middle of a write."""
        self._sync()
        self.index.recount(folder)
        if delete_all or not self._servers.is_used_by_another(folder):
            self.index.remove(folder, lambda name: delete_all or UNFINISHED in name)

    def remove_outdated(self, in_use: set[str]) -> None:
        """Delete what these models' other weights or settings left."""
        self._sync()
        names = set(map(layout.name_folder, in_use))
        for folder in set(self.index.folders) - in_use:
            if layout.name_folder(folder) in names and not self._servers.is_used_by_another(folder):
                self.index.remove(folder)

    def move_conversations(self, new_names: dict[str, str]) -> None:
        """Move conversations from each old name's folder to its new name's."""
        self._sync()
        for folder in self.index.folders:
            new_name = new_names.get(layout.name_folder(folder))
            if new_name and not self._servers.is_used_by_another(folder):
                self._move(folder, f"{new_name}/{folder.rpartition('/')[2]}")

    def close(self) -> None:
        self._servers.release()

    def _move(self, folder: str, target: str) -> None:
        for name, _ in list(layout.own_files(self._cache, folder)):
            with contextlib.suppress(OSError):  # It can be read again.
                for parent in reversed(Path(target, name).parents[:-2]):
                    (self._cache / parent).mkdir(host.PRIVATE_SUBFOLDER_MODE, exist_ok=True)
                (self._cache / folder / name).replace(self._cache / target / name)
        self.index.remove(folder)
        self.index.recount(target)

    def _sync(self) -> None:
        """Update the index: all of it the first time, then the folders that other servers left."""
        left = self._servers.read_others()
        if not self._has_counted:
            self._has_counted = True
            for kind in layout.COMPILED, layout.CONVERSATIONS:
                self.index.recount_all(kind)
            self.responses.recount_all(layout.RESPONSES)
        else:
            for folder in filter(layout.is_model_folder, left):
                (self.responses if layout.holds_responses(folder) else self.index).recount(folder)
        self._servers.publish([*self.index.folders, *self.responses.folders])

    def _own_lifetime(self, folder: str) -> float:
        return self._conversation_ttl if layout.holds_prompts(folder) else _COMPILED_SECONDS

    def _lifetime_of(self, folder: str) -> float | None:
        return self._servers.lifetime_of(folder, self._own_lifetime(folder))
