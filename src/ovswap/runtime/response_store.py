"""Keeps the Responses API's replies for the client that asked for them."""

import asyncio
import contextlib
import io
import logging
import math
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ovswap.errors import StoreError
from ovswap.runtime.cache_files import layout, response_files
from ovswap.runtime.cache_files.forgetting import forgotten_at
from ovswap.runtime.cache_files.response_files import Sections, UnreadableResponse
from ovswap.runtime.response_memory import Entry, ResponseMemory
from ovswap.system.private_files import mark_used

log = logging.getLogger("ovswap")

KEY = re.compile(r"[0-9a-f]{40}")
"""The digest of a model's name, which finds the folder, and then 96 bits that cannot be guessed."""


class Address(NamedTuple):
    """Where a response is kept. `owner` is a client scope's, and `key` matches `KEY`."""

    owner: str
    key: str

    @property
    def folder(self) -> str:
        return f"{layout.RESPONSES}/{self.key[:16]}"

    @property
    def file(self) -> str:
        return f"{self.owner or 'anyone'}/{self.key[16:]}.response"

    @property
    def name(self) -> str:
        return f"{self.folder}/{self.file}"


@dataclass
class Draft:
    """A response that is still being generated."""

    address: Address
    may_write: bool
    forgotten_at: int | None
    """The last `ovswap forget` before its request. After another one, it is not kept."""
    preview: Callable[[], Sections] = dict
    """What a reader is given until it is saved."""
    is_deleted: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class ResponseStore:
    """One file for each response, which the disk cache counts and prunes.

    What may not or cannot be written is kept in a little memory instead, until newer responses
    need the room. `read` and `renew` block, and may be called from any thread. Sections are given
    as functions, so that they too are encoded off the event loop.
    """

    def __init__(self, cache: Path, on_change: Callable[[str, str], None]) -> None:
        """`on_change` gets the folder and name of a file that may have been written or removed."""
        self.lifetime = 0.0
        self.disk_allowance = 0
        self._cache, self._on_change = cache, on_change
        self._memory = ResponseMemory()
        self._drafts: dict[Address, Draft] = {}
        self._last_problem = ""

    def draft(self, address: Address, *, may_write: bool = True) -> Draft:
        """Call before reading anything that the response is made from."""
        return Draft(address, may_write, forgotten_at(self._cache))

    @contextlib.contextmanager
    def generating(self, draft: Draft, preview: Callable[[], Sections]) -> Iterator[None]:
        """Within the block, a client that has been told its id can read, delete or await it."""
        draft.preview, self._drafts[draft.address] = preview, draft
        try:
            yield
        finally:
            del self._drafts[draft.address]
            draft.ended.set()

    async def until_generated(self, addresses: Iterable[Address]) -> None:
        for address in addresses:
            if draft := self._drafts.get(address):
                await draft.ended.wait()

    async def save(
        self, draft: Draft, sections: Callable[[], Sections], continued: Collection[Address]
    ) -> bool:
        """Whether it was kept. It renews the responses that it `continued`, which must last as long
        as it does. A cancelled call still waits for the write, so that no file goes uncounted."""
        saving = asyncio.ensure_future(asyncio.to_thread(self._save, draft, sections, continued))
        try:
            return await asyncio.shield(saving)
        finally:
            await asyncio.wait([saving])
            self._on_change(draft.address.folder, draft.address.file)

    def read(self, address: Address, *wanted: str) -> Sections:
        """Raises UnreadableResponse, which for another client's is the same as for none."""
        if (draft := self._drafts.get(address)) and self._is_wanted(draft):
            return draft.preview()
        if (entry := self._memory.get(address.name)) and self._is_current(entry):
            return response_files.decode(io.BytesIO(entry.content), address.name, wanted)
        try:
            with (self._cache / address.name).open("rb") as file:
                if self.lifetime and time.time() < os.fstat(file.fileno()).st_mtime + self.lifetime:
                    return response_files.decode(file, address.name, wanted)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise UnreadableResponse(f"cannot be read ({error.strerror})") from None
        raise UnreadableResponse("is not stored")

    def renew(self, addresses: Iterable[Address]) -> None:
        for address in addresses:
            if not self._memory.renew(address.name):
                mark_used(self._cache / address.name)

    async def delete(self, address: Address) -> bool:
        """Whether there was such a response, readable or not."""
        was_generating = False
        if (draft := self._drafts.get(address)) and self._is_wanted(draft):
            was_generating = draft.is_deleted = True
        was_stored = await asyncio.to_thread(self._delete, address)
        if was_stored:
            self._on_change(address.folder, address.file)
        return was_generating or was_stored

    def drop_expired(self) -> None:
        """Free the memory of what has expired or been forgotten."""
        self._memory.drop_oldest_while(lambda entry: not self._is_current(entry))

    def _save(
        self, draft: Draft, sections: Callable[[], Sections], continued: Collection[Address]
    ) -> bool:
        if not self._is_wanted(draft):
            return False
        content = response_files.encode(draft.address.name, sections())
        is_kept = self._write(draft, content) or self._memory.add(
            draft.address.name, content, draft.forgotten_at
        )
        self.renew(continued)
        if not self._is_wanted(draft):  # A deletion came during the write, and may have missed it.
            with contextlib.suppress(StoreError):
                self._delete(draft.address)
            return False
        return is_kept

    def _write(self, draft: Draft, content: bytes) -> bool:
        if not (draft.may_write and self.lifetime):
            return False
        problem = "" if len(content) <= self.disk_allowance else "diskBudget is too small"
        try:
            if not problem:
                response_files.write(self._cache / draft.address.name, content)
        except OSError as error:
            problem = error.strerror or type(error).__name__
        if problem and problem != self._last_problem:
            log.warning("A response was not written, and will not outlive a restart: %s", problem)
        self._last_problem = problem
        return not problem

    def _delete(self, address: Address) -> bool:
        entry = self._memory.pop(address.name)
        if not os.path.lexists(self._cache / address.name):
            return entry is not None and self._is_current(entry)
        if not layout.remove_file(self._cache, address.folder, address.file):
            raise StoreError("the response's file is in use or read-only, and was not deleted")
        return True

    def _is_wanted(self, draft: Draft) -> bool:
        return not draft.is_deleted and draft.forgotten_at == forgotten_at(self._cache)

    def _is_current(self, entry: Entry) -> bool:
        has_expired = time.time() >= entry.used_at + (self.lifetime or math.inf)
        return entry.forgotten_at == forgotten_at(self._cache) and not has_expired
