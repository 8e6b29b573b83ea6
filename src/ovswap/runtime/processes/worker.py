"""The front's handle on one worker process."""

import asyncio
import contextlib
import itertools
import logging
import time
import weakref
from collections import deque
from collections.abc import Callable

import msgspec

from ovswap.config import home
from ovswap.config.spec import Policy
from ovswap.errors import WorkerFailed
from ovswap.protocol.base import Cancel, Job, Message, Outcome
from ovswap.protocol.engines import ENGINES
from ovswap.protocol.frames import FRAME_HEADER, Report, decode_reports, frame, frame_order
from ovswap.protocol.handlers import Handling
from ovswap.protocol.loading import Fatal, Finish, Load, Loaded, Open, Started
from ovswap.protocol.parking import Awake, Spill, Spilled, SpillFailed, Wake
from ovswap.protocol.storage import DiskSpaceReply, DiskSpaceRequest, FilesChanged
from ovswap.protocol.text import Generate
from ovswap.runtime.monitoring.log_buffer import relay_output
from ovswap.runtime.processes.backend import Backend, Observer
from ovswap.runtime.processes.jobs import Inbox, Jobs
from ovswap.runtime.processes.spawning import spawn
from ovswap.runtime.processes.watchdog import Watchdog
from ovswap.system import host, kernel_cache

log = logging.getLogger("ovswap")

_ENVIRONMENT = {
    # Python's own allocator unmaps memory, which parking may be reading at that moment.
    "PYTHONMALLOC": "malloc",
    "OPENBLAS_NUM_THREADS": "1",
}
_MAX_FINISH_SECONDS = 60
_LAST_LINES = 80
"""Enough for a crash's dump of every thread."""


class Worker(Backend):
    """Sends one worker process its orders, and passes its reports to requests and the observer.

    It starts as a spare that has only imported its libraries, and `assign` gives it a model.
    """

    def __init__(self, *, may_park: bool = False) -> None:
        super().__init__("spare worker")
        self.may_park = may_park
        self.has_opened_devices = False
        self.on_disk_report: Callable[[DiskSpaceRequest | FilesChanged], None] | None = None
        """Set with the load. Whoever gets a `DiskSpaceRequest` has to call `allow`."""
        self._stores_conversations = False
        self.started: asyncio.Future[Started] = asyncio.get_running_loop().create_future()
        self._slot = -1
        self._observer: Observer | None = None
        self._policy = Policy()
        self._process: asyncio.subprocess.Process | None = None
        self._unsent: list[Message] = []
        self._inboxes: dict[int, Inbox] = {}
        self._numbers = itertools.count()
        self._awaited_spill: int | None = None
        self._wake_listeners: list[Callable[[float], None]] | None = None
        self._loading = self._frozen = self._has_answered = False
        self._on_cpu = True
        self._watchdog = Watchdog()
        self._has_handler = self._is_handler_stuck = False
        self._handled_job: int | None = None
        self._handler_ticks = 0
        self._streams: weakref.WeakSet[Inbox] = weakref.WeakSet()
        """The requests that generate, and so can be finished without the handler."""
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)

    @property
    def is_alive(self) -> bool:
        return self._cause is None

    @property
    def awaits_first_answer(self) -> bool:
        return bool(self._inboxes) and not self._has_answered

    def open(self, order: Open) -> None:
        self.has_opened_devices |= any(device != "CPU" for device in order.devices)
        self._send(order)

    def assign(self, slot: int, name: str, load: Load, policy: Policy, observer: Observer) -> None:
        self._slot, self._name, self._policy, self._observer = slot, name, policy, observer
        self._loading, self._on_cpu = True, load.device == "CPU"
        self._has_handler = load.handler is not None
        self.began = time.monotonic()
        self._send(load)

    def jobs(self) -> Jobs:
        return Jobs(self)

    def submit(self, job: Job, inbox: Inbox) -> int:
        if not self.is_alive:
            raise self._failure()
        number = next(self._numbers)
        if isinstance(job, Generate) and not self._is_handler_stuck:
            self._streams.add(inbox)
        # A job that is held back is retried on the next worker, when this one ends.
        if inbox in self._streams or not self._is_handler_stuck:
            self._send(msgspec.structs.replace(job, job=number))
        self._inboxes[number] = inbox
        self._awaited_spill = None
        return number

    def cancel(self, job: int) -> None:
        if self._inboxes.pop(job, None):
            self._send(Cancel(job=job))

    def spill(self, order: Spill) -> None:
        self._awaited_spill = next(self._numbers)
        self._send(msgspec.structs.replace(order, serial=self._awaited_spill))

    def wake(self, *, restore_latest_conversation: bool) -> None:
        self._awaited_spill = None
        self._wake_listeners = []
        self._send(Wake(restore_latest_conversation=restore_latest_conversation))

    def when_awake(self, listener: Callable[[float], None]) -> None:
        """If a wake is under way, call `listener` with its duration when it ends."""
        if self._wake_listeners is not None:
            self._wake_listeners.append(listener)

    def allow(self, is_granted: bool) -> None:
        """Answer a `DiskSpaceRequest`, even after `retire`, when a worker stores most."""
        if self._process and (pipe := self._process.stdin) and not pipe.is_closing():
            pipe.write(frame(DiskSpaceReply(is_granted=is_granted)))

    def freeze(self, *, frozen: bool) -> None:
        self._frozen = frozen
        super().freeze(frozen=frozen)

    def stop(self, cause: str) -> None:
        self._cause = self._cause or cause
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()

    def retire(self, cause: str) -> None:
        if not self._stores_conversations or self._inboxes or self._frozen:
            self.stop(cause)
        elif self.is_alive:
            self._send(Finish())
            self._cause = cause
            timer = asyncio.get_running_loop().call_later(_MAX_FINISH_SECONDS, self.stop, cause)
            self._life.add_done_callback(lambda _: timer.cancel())

    def watch(self) -> None:
        if self.is_alive and not self._frozen:
            self._watch_handler()
        is_spilling, is_finishing = self._awaited_spill is not None, not self.is_alive
        if not (self._loading or self._inboxes or is_spilling or is_finishing):
            self._watchdog.reset()
        elif self.pid and not self._frozen:
            deadline = self._policy.load_timeout if self._loading else self._policy.stall_timeout
            is_handling = self._has_handler if self._loading else self._handled_job is not None
            may_wait = is_handling or not self._on_cpu
            if problem := self._watchdog.tick(self.pid, deadline, may_wait=may_wait):
                # A load that is merely too slow would be as slow again.
                is_hung = self._watchdog.is_motionless or not self._loading
                self.has_crashed |= self.is_alive and is_hung
                self.stop(f"its worker {problem}" + (" while loading" if self._loading else ""))

    def _watch_handler(self) -> None:
        """End the worker if its handler overruns, since a thread cannot be killed. Running streams
        finish first. The request is not retried, since its handler may have had effects."""
        overrun = f"its handler did not return in {self._policy.stall_timeout:g} s (stallTimeout)"
        if self._handled_job is not None and not self._is_handler_stuck:
            self._handler_ticks += 1
            self._is_handler_stuck = self._handler_ticks > self._policy.stall_timeout
            if self._is_handler_stuck:
                if overdue := self._inboxes.pop(self._handled_job, None):
                    overdue.put_nowait(WorkerFailed(f"{self._name} failed: {overrun}"))
                for job, inbox in self._inboxes.items():
                    if inbox not in self._streams:
                        self._send(Cancel(job=job))  # Or it could run here, and again later.
        if self._is_handler_stuck and self._streams.isdisjoint(self._inboxes.values()):
            self.has_crashed = True
            self.stop(overrun)

    def _send(self, order: Message) -> None:
        if self._process is None:
            self._unsent.append(order)
        elif self._process.stdin and self.is_alive and not self._process.stdin.is_closing():
            for part in frame_order(order):
                self._process.stdin.write(part)

    async def _live(self) -> None:
        try:
            await self._run()
        except OSError as error:
            self._cause = self._cause or f"its worker could not be started: {error}"
        finally:
            self.stop("its worker was stopped")
            assert self._cause is not None
            if not self.started.done():
                cause = self._cause
                self.started.set_result(Started(parking_problem=cause, kernels_problem=cause))
            for inbox in self._inboxes.values():
                inbox.put_nowait(self._failure())
            self._inboxes.clear()
            if self._observer:
                self._observer.exited(self._slot, self._cause)

    async def _run(self) -> None:
        folder = str(home.spill_folder())
        environment = _ENVIRONMENT | (kernel_cache.limit_variables() if self.may_park else {})
        self._process = process = await spawn("ovswap.worker", folder, environment=environment)
        assert process.stdin and process.stdout and process.stderr
        self.pid = process.pid
        if self._cause:
            process.kill()
        for order in self._unsent:
            self._send(order)
        output = relay_output(process.stderr, lambda: self._name, self._last_lines)
        await asyncio.gather(self._read_reports(process.stdout), output)
        status = await process.wait()
        if self._cause is None:
            self._cause, self.has_crashed = f"its worker {host.describe_exit(status)}", True
            if self._last_lines:
                last_output = "\n".join(self._last_lines)
                log.error("%s: the worker's last output:\n%s", self._name, last_output)

    async def _read_reports(self, pipe: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (length,) = FRAME_HEADER.unpack(await pipe.readexactly(FRAME_HEADER.size))
                self._watchdog.reset()
                for report in decode_reports(await pipe.readexactly(length)):
                    self._receive(report)

    def _receive(self, report: Report) -> None:
        if isinstance(report, Outcome) and report.job == self._handled_job:
            self._handled_job = None
        match report:
            case Handling():
                self._handled_job, self._handler_ticks = report.job, 0
            case Outcome() if inbox := self._inboxes.get(report.job):
                inbox.put_nowait(report)
                self._has_answered = True
                if report.is_last:
                    del self._inboxes[report.job]
            case Awake():
                for listener in self._wake_listeners or ():
                    listener(report.seconds)
                self._wake_listeners = None
                if self._observer and not self._on_cpu:
                    self._observer.woke(self._slot, report.seconds)
            case DiskSpaceRequest() | FilesChanged() if self.on_disk_report:
                self.on_disk_report(report)
            case DiskSpaceRequest():
                self.allow(False)
            case Started():
                self.started.set_result(report)
            case Fatal():
                self.has_crashed |= (
                    self.is_alive and report.may_be_device_fault and not self._on_cpu
                )
                self.stop(report.cause)
            case Loaded() if self._observer:
                self._loading = False
                self._stores_conversations = ENGINES[report.engine].stores_conversations
                self._observer.loaded(self._slot, report)
            case Spilled() if self._observer and report.serial == self._awaited_spill:
                self._awaited_spill = None
                self._observer.spilled(self._slot, report)
            case SpillFailed() if self._observer:
                self._awaited_spill = None
                self._observer.cannot_park(self._slot, report.cause)
