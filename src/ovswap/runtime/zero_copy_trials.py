"""Run the trials of importing without a copy, one at a time, while the whole server is idle."""

import asyncio
import contextlib
import logging
import os
from asyncio.subprocess import Process
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path

import msgspec

from ovswap.config import home
from ovswap.protocol.zero_copy import PROOF_FILE, ZeroCopyStatus, ZeroCopyTrial
from ovswap.runtime.monitoring.log_buffer import relay_output
from ovswap.runtime.planning.machine import has_spare_memory
from ovswap.runtime.planning.storage import StorageKeys
from ovswap.runtime.processes.spawning import spawn
from ovswap.system import host

log = logging.getLogger("ovswap")

_QUIET_SECONDS: float = 10
"""Before a blob's first try. It doubles for each later one."""
_MAX_TRIES = 5
"""For one blob, until the server is restarted."""
_HANG_SECONDS: float = 300
_POLL_SECONDS = 0.5
_PROCESS_BYTES = 1 << 30
_RESERVE_BYTES = 3 << 29
"""More than the free memory at which the scheduler starts to evict models."""
_INTERRUPTED = "made way for other work"


class _Verdict(msgspec.Struct):
    """As much of the proof file as the front reads."""

    problem: str | None


class ZeroCopyTrials:
    """A trial is a process of its own, which is killed as soon as the server has anything to do.

    It records a "no" before it risks anything, so a crash or a hang leaves that verdict behind.
    """

    def __init__(self, is_quiet: Callable[[], bool], activity: asyncio.Event) -> None:
        self._is_quiet = is_quiet
        self._activity = activity
        self._due: dict[str, tuple[str, ZeroCopyTrial]] = {}
        """Each trial and its model's name, by the blob."""
        self._has_due = asyncio.Event()
        self._tries = Counter[str]()

    def note_load(self, name: str, status: ZeroCopyStatus) -> None:
        if status.failure:
            log.warning("%s: its weights were copied after all: %s", name, status.failure)
        if (trial := status.due_trial) and self._tries[trial.blob] < _MAX_TRIES:
            self._due[trial.blob] = name, trial
            self._has_due.set()

    async def run_next(self) -> None:
        await self._has_due.wait()
        blob = next(iter(self._due))
        if not await self._stays_quiet(_QUIET_SECONDS * 2 ** self._tries[blob]):
            return
        name, trial = self._due.pop(blob)
        try:
            needed = 2 * await asyncio.to_thread(os.path.getsize, blob) + _PROCESS_BYTES
            if not (has_spare_memory(needed + _RESERVE_BYTES) and await self._try(name, trial)):
                self.note_load(name, ZeroCopyStatus(due_trial=trial))
        except OSError:  # The blob is still being written, found no room, or has been pruned.
            self._tries[blob] += 1
            self.note_load(name, ZeroCopyStatus(due_trial=trial))
        if not self._due:
            self._has_due.clear()

    async def _stays_quiet(self, seconds: float) -> bool:
        if not self._is_quiet():
            return False
        try:
            await asyncio.wait_for(self._activity.wait(), seconds)
        except TimeoutError:
            return self._is_quiet()
        return False

    async def _until_in_the_way(self) -> None:
        while has_spare_memory(_RESERVE_BYTES) and await self._stays_quiet(_POLL_SECONDS):
            pass

    async def _try(self, name: str, trial: ZeroCopyTrial) -> bool:
        """Whether it came to a verdict."""
        self._tries[trial.blob] += 1
        proof_file = Path(trial.blob).with_name(PROOF_FILE)
        log.info("%s: trying an import without a copy, while the server is idle", name)
        process = await spawn("ovswap.worker.text.zero_copy")
        answer = asyncio.create_task(_answer_of(process, name, trial))
        in_the_way = asyncio.create_task(self._until_in_the_way())
        ending = _INTERRUPTED  # Also if the server ends meanwhile.
        try:
            ended, _ = await asyncio.wait(
                [answer, in_the_way], timeout=_HANG_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if answer in ended:
                ending = host.describe_exit(await process.wait())
            elif not ended:
                ending = "hung"
        finally:
            in_the_way.cancel()
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            if ending == _INTERRUPTED:
                with contextlib.suppress(OSError):
                    proof_file.unlink()  # At once, since a server that is ending does not wait.
        verdict = await answer
        if not await asyncio.to_thread(proof_file.exists):
            log.info("%s: the trial without a copy %s, and has no verdict", name, ending)
            return False
        refusal = f"loads will go on copying the weights, because a trial without a copy {ending}"
        log.info("%s: %s", name, verdict or refusal)
        return True


def withdraw_approval(keys: StorageKeys) -> None:
    """Call when a worker has failed. If it did without a copy, loads copy until another trial."""
    proof_file = home.cache_folder() / keys.compiled_folder / PROOF_FILE
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if msgspec.json.decode(proof_file.read_bytes(), type=_Verdict).problem is None:
            proof_file.unlink()


async def _answer_of(process: Process, name: str, trial: ZeroCopyTrial) -> str:
    """The verdict in words, or nothing. The process has ended by then."""
    assert process.stdin and process.stdout and process.stderr
    process.stdin.write(msgspec.json.encode(trial))
    process.stdin.close()
    output = relay_output(process.stderr, lambda: name, deque(maxlen=0))
    verdict, *_ = await asyncio.gather(process.stdout.read(), output, process.wait())
    return verdict.decode()
