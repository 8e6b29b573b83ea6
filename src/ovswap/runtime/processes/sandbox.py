"""Child processes for input that could crash, spin or fill the memory of whatever handles it."""

import asyncio
import contextlib
import weakref
from asyncio.subprocess import Process

import msgspec

from ovswap.protocol.frames import FRAME_HEADER
from ovswap.protocol.sandbox import Answer
from ovswap.runtime.processes.spawning import spawn
from ovswap.runtime.processes.watchdog import cpu_seconds

_MIN_CPU_SHARE = 1 / 6
"""With less of a core than this, the time runs out by the clock."""
_MIN_TICKS = 30
_FROZEN_TICKS = 5
_MAX_IDLE = 2
_MAX_BUSY = 4


class SandboxTooSlow(Exception):
    pass


class SandboxDied(Exception):
    """It died on this question, and so did a new process."""


class Sandboxes:
    """A pool of processes that run one module and answer one question at a time each.

    Questions with the same key take turns, so one that spins delays only its own kind.
    """

    def __init__(
        self,
        module: str,
        *arguments: str,
        max_seconds: int,
        idle_seconds: float | None = None,
        environment: dict[str, str] | None = None,
    ) -> None:
        """`max_seconds` is CPU time, so that a busy or sleeping machine is not taken for a spin.
        After `idle_seconds` with no question, the processes end."""
        self._command, self._environment = (module, *arguments), environment
        self.max_seconds, self._idle_seconds = max_seconds, idle_seconds
        self._idle: list[Process] = []
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._max_busy = asyncio.Semaphore(_MAX_BUSY)
        self._asking: set[asyncio.Task[Answer | Exception]] = set()
        self._expiry: asyncio.Task[None] | None = None

    async def prepare(self) -> None:
        """Start a process now, so that the first question need not wait for one."""
        if not (self._idle or self._asking):
            with contextlib.suppress(OSError):
                self._keep(await self._start())

    async def ask(self, question: msgspec.Struct, key: str) -> Answer:
        """Raises SandboxTooSlow or SandboxDied."""
        line = msgspec.json.encode(question) + b"\n"
        lock = self._locks.setdefault(key, asyncio.Lock())
        await lock.acquire()
        # Some clients cancel very often, and that should not cost a process each time.
        task = asyncio.create_task(self._ask(line))
        self._asking.add(task)
        task.add_done_callback(self._asking.discard)
        task.add_done_callback(lambda _: lock.release())
        if isinstance(answer := await asyncio.shield(task), Exception):
            raise answer
        return answer

    async def close(self) -> None:
        tasks = [*self._asking, *filter(None, [self._expiry])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, *map(_end, self._idle), return_exceptions=True)

    async def _ask(self, line: bytes) -> Answer | Exception:
        """A failure is returned, since there may be nobody left to catch it."""
        async with self._max_busy:
            for is_retry in False, True:
                process = None
                try:
                    is_new = is_retry or not self._idle
                    process = await self._start() if is_new else self._idle.pop()
                    answer = await _exchange(process, line, self.max_seconds)
                    if answer and len(self._idle) < _MAX_IDLE:
                        self._keep(process)
                        process = None
                    return answer or SandboxTooSlow()
                except (OSError, EOFError, RuntimeError):  # It has died, or been frozen.
                    continue
                finally:
                    if process:
                        await _end(process)
        return SandboxDied()

    async def _start(self) -> Process:
        no_output = asyncio.subprocess.DEVNULL
        return await spawn(*self._command, environment=self._environment, stderr=no_output)

    def _keep(self, process: Process) -> None:
        self._idle.append(process)
        if self._expiry:
            self._expiry.cancel()
        if self._idle_seconds:
            self._expiry = asyncio.create_task(self._expire(self._idle_seconds))

    async def _expire(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        while self._idle:
            await _end(self._idle.pop())


async def _exchange(process: Process, line: bytes, max_seconds: int) -> Answer | None:
    """None if it takes too long."""
    assert process.stdin and process.stdout
    process.stdin.write(line)
    readings: list[float] = []
    for _ in range(ticks := max(_MIN_TICKS, round(max_seconds / _MIN_CPU_SHARE))):
        try:
            async with asyncio.timeout(1):
                header = await process.stdout.readexactly(FRAME_HEADER.size)
        except TimeoutError:
            readings.append(cpu_seconds(process.pid))
            if readings[-1] - readings[0] + 1 >= max_seconds:
                return None
            if readings[-_FROZEN_TICKS:] == readings[-1:] * _FROZEN_TICKS:
                raise
            continue
        async with asyncio.timeout(ticks):
            content = await process.stdout.readexactly(*FRAME_HEADER.unpack(header))
        return msgspec.msgpack.decode(content, type=Answer)
    return None


async def _end(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    assert process.stdin
    process.stdin.close()
    await process.wait()
