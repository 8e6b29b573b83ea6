"""Pull models while serving, in a subprocess that neither slows nor swells the front."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from ovswap.config.spec import ModelSpec
from ovswap.errors import BadRequest, NotFound, OvswapError, TooManyRequests
from ovswap.runtime.monitoring.log_buffer import relay_output
from ovswap.runtime.processes.spawning import kill_with_descendants, spawn
from ovswap.store.progress import percent_in
from ovswap.store.repository import Repository
from ovswap.system import host

log = logging.getLogger("ovswap")

InBackground = Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]

_MAX_RUNNING, _MAX_FINISHED = 4, 20
_ERROR_PREFIX = "ovswap: "


@dataclass
class Pull:
    """One run of `ovswap pull`, and how far it has got."""

    spec: ModelSpec
    beside: bool = False
    """Whether a stored copy of another format or revision stays, rather than being replaced."""
    is_repair: bool = False
    """Whether the stored copy is made again, as it was first made."""
    state: Literal["pulling", "done", "failed", "cancelled"] = "pulling"
    last_line: deque[str] = field(default_factory=lambda: deque(maxlen=1))
    is_cancelled: asyncio.Event = field(default_factory=asyncio.Event)

    def progress(self) -> tuple[str, int | None]:
        """Its present step, and how many percent of that are done, if it says."""
        line = "".join(self.last_line).strip()
        return line, percent_in(line)

    def as_json(self) -> dict[str, Any]:
        step, percent = self.progress()
        if step.startswith(_ERROR_PREFIX):  # An error is told once, when the pull has ended.
            step = "" if self.state == "pulling" else step.removeprefix(_ERROR_PREFIX)
        progress = {"state": self.state, "step": step, "percent": percent}
        return {"model": self.spec.name, **progress, "repair": self.is_repair}

    async def run(self, repository: Repository, serve: Callable[[], Awaitable[None]]) -> None:
        """It counts as done only once `serve` has made the model available."""
        log.info("%s: %s", self.spec.name, "repairing" if self.is_repair else "pulling")
        try:
            if not await self.exit_status(repository):
                await serve()
                self.state = "done"
                return
            if self.is_cancelled.is_set():
                await asyncio.to_thread(_clear_work, self.spec, repository)
                self.state = "cancelled"
                self.last_line.clear()
                log.info("%s: its pull was cancelled", self.spec.name)
                return
        except (OSError, OvswapError) as error:
            self.last_line.append(str(error))
        self.state = "failed"
        log.error("%s: %s", self.spec.name, "".join(self.last_line))

    async def exit_status(self, repository: Repository) -> int:
        spec, conversion = self.spec, self.spec.conversion
        arguments = ["pull", "--repository", str(conversion.into or repository.root)]
        if conversion.weight_format:
            arguments += ["--weight-format", conversion.weight_format]
        arguments += [f"--revision={conversion.revision}"] if conversion.revision else []
        arguments += ["--beside"] if self.beside else []
        arguments += ["--repair"] if self.is_repair else []
        arguments += ["--cached"] if conversion.is_cached else []
        arguments += ["--device", spec.device] if spec.device else []
        arguments += ["--trust-remote-code"] if conversion.trust_remote_code else []
        arguments += ["--vocoder", conversion.vocoder]
        arguments += ["--task", spec.task] if spec.task else []
        # In an empty folder, since an id would be taken for a folder of the same name.
        (empty := repository.root / ".empty").mkdir(parents=True, exist_ok=True)
        process = await spawn(
            "ovswap",
            *(*arguments, "--", spec.source or str(spec.path)),
            folder=empty,
            stdout=asyncio.subprocess.DEVNULL,
        )
        assert process.stdin and process.stderr
        process.stdin.close()

        async def end_if_cancelled() -> None:
            await self.is_cancelled.wait()
            await kill_with_descendants(process)

        canceller = asyncio.create_task(end_if_cancelled())
        try:
            with host.process_group(process.pid):
                await relay_output(process.stderr, lambda: spec.name, self.last_line)
                status = await process.wait()
            if self.is_cancelled.is_set():
                await canceller
            return status
        except asyncio.CancelledError:
            await process.wait()  # It has been killed, and holds its lock until it has ended.
            raise
        finally:
            canceller.cancel()


def _clear_work(spec: ModelSpec, repository: Repository) -> None:
    store = repository.store_for(spec)
    if model_id := store.stored_id(spec):
        store.clear_abandoned(model_id)
        # The repair of an extra copy works under that copy's id.
        store.clear_abandoned(store.id_at(store.locate(spec)))


class Pulls:
    """The pulls that are running, at most one for a name, and the latest that have finished."""

    def __init__(self, create_task: InBackground) -> None:
        self.by_name: dict[str, Pull] = {}
        self._running: dict[str, asyncio.Task[Any]] = {}
        self._in_background = create_task

    def running(self, names: Iterable[str]) -> list[asyncio.Task[Any]]:
        return [self._running[name] for name in names if name in self._running]

    def check_limit(self, name: str) -> None:
        if name not in self._running and len(self._running) >= _MAX_RUNNING:
            raise TooManyRequests(f"{_MAX_RUNNING} models are being pulled already")

    def start(self, pull: Pull, store: Repository, serve: Callable[[], Awaitable[None]]) -> Pull:
        """If that name is being pulled already, this gives the earlier pull."""
        if (name := pull.spec.name) not in self._running:
            finished = [each for each in self.by_name if each not in self._running]
            for each in finished[:-_MAX_FINISHED]:
                del self.by_name[each]
            self.by_name.pop(name, None)  # The newest comes last.
            self.by_name[name] = pull
            self._running[name] = self._in_background(pull.run(store, serve))
            self._running[name].add_done_callback(lambda _: self._running.pop(name))
        return self.by_name[name]

    async def cancel(self, name: str) -> Pull:
        """Returns once it has ended. One that was all but finished may end as done."""
        pull = self._find(name)
        if running := self.running([name]):
            pull.is_cancelled.set()
            await asyncio.wait(running)
        return pull

    def dismiss(self, name: str) -> Pull:
        if self._find(name).state == "pulling":
            raise BadRequest(f"{name} is still being pulled; cancel that first")
        return self.by_name.pop(name)

    def _find(self, name: str) -> Pull:
        if name not in self.by_name:
            raise NotFound(f"there is no pull of {name[:200]!r}")
        return self.by_name[name]
