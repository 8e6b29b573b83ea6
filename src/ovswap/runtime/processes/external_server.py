"""Another server, run as a child process."""

import asyncio
import contextlib
import logging
import time
from collections import deque

import psutil

from ovswap.config.secrets import hide
from ovswap.config.spec import PROCESS_ID, Launch
from ovswap.protocol.loading import Loaded
from ovswap.runtime.monitoring.log_buffer import SECRETS, relay_output
from ovswap.runtime.processes.backend import Backend, Observer
from ovswap.runtime.processes.spawning import spawn_command
from ovswap.runtime.processes.upstream_client import is_ready
from ovswap.system import host

log = logging.getLogger("ovswap")

_MAX_POLL_SECONDS = 0.5


class ExternalServer(Backend):
    """Runs a model's `cmd`, waits until its server answers, and ends all of it on request."""

    def __init__(
        self, slot: int, name: str, launch: Launch, grace: float, observer: Observer
    ) -> None:
        super().__init__(name)
        self._slot, self._launch = slot, launch
        self._grace = grace
        self._observer = observer
        self._stopping = asyncio.Event()
        self._peak_bytes: int | None = None
        self._last_lines: deque[str] = deque(maxlen=3)

    def stop(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._stopping.set()

    def watch(self) -> None:
        """Report its peak memory, since servers grow after they say that they are ready."""
        if self._peak_bytes is None or self._stopping.is_set():
            return
        if (size := self._memory()) > self._peak_bytes * 1.05:
            self._peak_bytes = size
            self._observer.grew(self._slot, size)

    async def _live(self) -> None:
        try:
            await self._run()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            self._cause = self._cause or f"{self._launch.arguments[0]} could not be run: {cause}"
        finally:
            self._observer.exited(self._slot, self._cause or "its command was stopped")

    async def _run(self) -> None:
        process, output = await self._spawn(self._launch.arguments)
        self.pid = process.pid
        with host.process_group(process.pid):
            exiting = asyncio.create_task(process.wait())
            others = [asyncio.create_task(w) for w in (self._await_ready(), self._stopping.wait())]
            try:
                await asyncio.wait([exiting, others[1]], return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in others:
                    task.cancel()
            if not exiting.done():
                await self._ask_to_stop(process.pid)
                await asyncio.wait([exiting], timeout=self._grace)
        status = await exiting
        await output
        # Every client sees the cause, and a server that was ready may have printed a prompt.
        is_quotable = self._last_lines and self._peak_bytes is None
        quoted = f": {' '.join(self._last_lines)}" if is_quotable else ""
        self._cause = self._cause or f"its command {host.describe_exit(status)}{quoted}"

    async def _spawn(
        self, arguments: tuple[str, ...]
    ) -> tuple[asyncio.subprocess.Process, asyncio.Task[None]]:
        process = await spawn_command(arguments, self._launch.environment)
        assert process.stdout
        relay = relay_output(process.stdout, lambda: self._name, self._last_lines)
        return process, asyncio.create_task(relay)

    async def _await_ready(self) -> None:
        url, timeout = self._launch.ready_url, self._launch.ready_timeout
        await asyncio.sleep(0.02 if url else 0.25)
        while url and not await is_ready(url):
            if (waited := time.monotonic() - self.began) > timeout:
                shown = hide(url, SECRETS)
                self.stop(f"{shown} did not answer 200 within {timeout:g} s (healthCheckTimeout)")
                return
            await asyncio.sleep(min(_MAX_POLL_SECONDS, 0.02 + waited / 20))
        self._peak_bytes = self._memory()
        seconds = time.monotonic() - self.began
        report = Loaded(private_bytes=self._peak_bytes, phases={"start": seconds}, engine="command")
        self._observer.loaded(self._slot, report)

    async def _ask_to_stop(self, pid: int) -> None:
        arguments = tuple(
            each.replace(PROCESS_ID, str(pid)) for each in self._launch.stop_arguments
        )
        if arguments:
            try:
                stopper, output = await self._spawn(arguments)
                with host.process_group(stopper.pid):
                    status = await asyncio.wait_for(stopper.wait(), self._launch.ready_timeout)
                await output
                if status == 0:
                    return
            except (OSError, ValueError, TimeoutError) as error:
                log.warning("%s: its stop command failed: %r", self._name, error)
        host.terminate_group(pid)

    def _memory(self) -> int:
        """Includes mapped files, since that is how most servers hold their weights."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            return sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))
        return 0
