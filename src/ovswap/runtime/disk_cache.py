"""The one owner of the compile caches and stored conversations, and of `diskBudget`."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ovswap.config import home
from ovswap.config.spec import Policy, ServedName
from ovswap.protocol.storage import FilesChanged, RoomWanted
from ovswap.runtime.cache_files.forgetting import forgotten_at
from ovswap.runtime.cache_files.keeper import Keeper
from ovswap.runtime.cache_files.layout import COMPILED, CONVERSATIONS
from ovswap.runtime.planning.storage import StorageKeys, conversations_of_name
from ovswap.system import links

log = logging.getLogger("ovswap")

T = TypeVar("T")

_LEFT_FREE = {CONVERSATIONS: 2 << 30, COMPILED: 256 << 20}
"""Of the disk, by a write of each kind."""
_ANSWER_SECONDS = 10
"""A worker waits for its answer, which the first count of a large store can hold up."""
_MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 1, 60
"""Between prunings. Timers stand still while a laptop sleeps, and other servers come and go."""


@dataclass(eq=False)
class _Writer:
    """One worker's dealings with the disk."""

    keys: StorageKeys
    allow: Callable[[bool], None]
    has_seen_prompts: bool
    is_forgotten: bool = False
    """It holds conversations from before an `ovswap forget`, and so may store no more."""
    reserved: RoomWanted | None = None


class DiskCache:
    """Grants workers room for each write, and deletes what has expired or is in the way.

    Workers prune nothing. The store is counted once, and then they report what they change. All
    file work is done by `Keeper` in one thread, in the order in which it was asked for.
    """

    def __init__(
        self,
        policy: Policy,
        spilled_bytes: Callable[[], int],
        on_forget: Callable[[list[int]], None],
    ) -> None:
        """After `ovswap forget`, `on_forget` gets the slots whose workers have seen prompts."""
        self.stored_bytes = 0
        self._policy = policy
        self._spilled_bytes = spilled_bytes
        self._on_forget = on_forget
        self._cache = home.cache_folder()
        self._keeper = Keeper(self._cache, home.servers_folder() / "cache")
        self._thread = ThreadPoolExecutor(1, "disk cache")
        self._served: set[StorageKeys] | None = None
        """None until the config is known, and until then nothing is deleted."""
        self._writers: dict[int, _Writer] = {}
        self._forgotten_at = forgotten_at(self._cache)
        self._next_expiry = math.inf
        self._is_pruning_due = asyncio.Event()
        self._answers: set[asyncio.Task[None]] = set()

    @property
    def room_for_spills(self) -> int:
        """Stored files give up to half of the budget back, or in time nothing could park."""
        budget = self._policy.disk_budget
        return max(budget // 2, budget - self.stored_bytes - self._reserved_bytes)

    def configure(
        self, policy: Policy, keys: Iterable[StorageKeys], names: Iterable[ServedName]
    ) -> None:
        self._policy = policy
        self._serve({*keys, *(writer.keys for writer in self._writers.values())})
        # An entry that now shares a worker keeps what it stored when it had its own.
        hosts = {
            conversations_of_name(spec.name): conversations_of_name(spec.base)
            for spec in names
            if spec.base and not spec.adapter
        }
        if hosts:
            self._in_background(self._keeper.hand_over, hosts)
        self._in_background(links.remove_orphaned_views, home.views_folder())
        self.prune_soon()

    def add_worker(
        self,
        slot: int,
        keys: StorageKeys,
        allow: Callable[[bool], None],
        *,
        restore_latest_conversation: bool,
    ) -> Callable[[RoomWanted | FilesChanged], None]:
        """Gives the receiver of its reports. `allow` answers its requests for room."""
        writer = self._writers[slot] = _Writer(
            keys, allow, has_seen_prompts=restore_latest_conversation
        )
        if self._served is not None and keys not in self._served:
            self._serve({*self._served, keys})
        return partial(self._receive, writer)

    def note_prompt(self, slot: int) -> None:
        if writer := self._writers.get(slot):
            writer.has_seen_prompts = True

    def worker_loaded(
        self, slot: int, in_use: list[StorageKeys], *, stores_conversations: bool
    ) -> None:
        """`in_use` has the keys of all of the model's versions. What others left is deleted."""
        if writer := self._writers.get(slot):
            folders = {keys.compiled_folder for keys in in_use}
            if stores_conversations:
                folders |= {keys.conversations_folder for keys in in_use}
            self._in_background(self._keeper.remove_outdated, folders)
            self._in_background(self._keeper.recount, writer.keys.compiled_folder)
            self.prune_soon()

    def worker_ended(self, slot: int) -> None:
        if (writer := self._writers.pop(slot, None)) is None:
            return
        keys, unfinished, writer.reserved = writer.keys, writer.reserved, None
        if unfinished and unfinished.for_conversation:
            clear_up = partial(self._keeper.clear_up, only_drafts=not writer.is_forgotten)
            self._in_background(clear_up, keys.conversations_folder)
        elif unfinished:
            clear_up = partial(self._keeper.clear_up, only_drafts=True)
            self._in_background(clear_up, keys.compiled_folder)
        else:
            self._in_background(self._keeper.recount, keys.compiled_folder)
        self._in_background(links.remove_orphaned_views, home.views_folder())
        self.prune_soon()

    def notice_forget(self) -> None:
        """Call before a worker is given a request. It costs one look at a file's time."""
        if (moment := forgotten_at(self._cache)) in (None, self._forgotten_at):
            return
        self._forgotten_at = moment
        slots = [slot for slot, writer in self._writers.items() if writer.has_seen_prompts]
        for slot in slots:
            self._writers[slot].is_forgotten = True
        self._in_background(self._keeper.recount_conversations)
        self.prune_soon()
        self._on_forget(slots)

    def prune_soon(self) -> None:
        self._is_pruning_due.set()

    async def until_pruning_is_due(self) -> None:
        # What is stored from now on lasts a whole lifetime.
        pause = min(self._next_expiry - time.time(), self._policy.conversation_ttl or math.inf)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(_MIN_PAUSE_SECONDS, min(pause, _MAX_PAUSE_SECONDS))):
                await self._is_pruning_due.wait()
        self._is_pruning_due.clear()

    async def prune(self) -> bool:
        """Whether the files are now within the budget, beside the spills and the reserved room."""
        if self._served is None:
            return False
        limit = self._policy.disk_budget - self._spilled_bytes() - self._reserved_bytes
        self.stored_bytes, self._next_expiry = await self._in_thread(self._keeper.prune, limit)
        return self.stored_bytes <= limit

    async def close(self) -> None:
        """Call once the workers have ended."""
        await self.prune()
        await self._in_thread(self._keeper.close)
        self._served = None

    @property
    def _reserved_bytes(self) -> int:
        return sum(each.reserved.size for each in self._writers.values() if each.reserved)

    def _serve(self, served: set[StorageKeys]) -> None:
        self._served = served
        folders = (f for keys in served for f in (keys.compiled_folder, keys.conversations_folder))
        self._in_background(self._keeper.serve, folders, self._policy.conversation_ttl)

    def _receive(self, writer: _Writer, report: RoomWanted | FilesChanged) -> None:
        self.notice_forget()
        if isinstance(report, RoomWanted):
            self._answers.add(answer := asyncio.create_task(self._answer(writer, report)))
            answer.add_done_callback(self._answers.discard)
        else:
            writer.reserved = None
            note = partial(self._keeper.note, keeps_conversations=not writer.is_forgotten)
            self._in_background(note, report.paths)
            self.prune_soon()

    async def _answer(self, writer: _Writer, wanted: RoomWanted) -> None:
        is_granted = False
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                is_granted = await self._make_room(writer, wanted)
        except TimeoutError:
            log.warning("A file was not stored, because the cache folder is slow to answer")
        finally:
            if not is_granted:
                writer.reserved = None
            writer.allow(is_granted)

    async def _make_room(self, writer: _Writer, wanted: RoomWanted) -> bool:
        if not self._may_write(writer, wanted):
            return False
        kind = CONVERSATIONS if wanted.for_conversation else COMPILED
        needed = wanted.size + self._reserved_bytes + _LEFT_FREE[kind]
        if not await self._in_thread(self._keeper.has_free, kind, needed):
            return False
        if wanted.size > self._policy.disk_budget - self._spilled_bytes() - self._reserved_bytes:
            return False  # Deleting everything would not help.
        writer.reserved = wanted
        return await self.prune() and self._may_write(writer, wanted)

    def _may_write(self, writer: _Writer, wanted: RoomWanted) -> bool:
        may_store = bool(self._policy.conversation_ttl) and not writer.is_forgotten
        return may_store or not wanted.for_conversation

    def _in_thread(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def _in_background(self, work: Callable[..., None], *arguments: Any) -> None:
        def attempt() -> None:
            try:
                work(*arguments)
            except Exception:
                log.exception("A background task failed")

        self._thread.submit(attempt)
