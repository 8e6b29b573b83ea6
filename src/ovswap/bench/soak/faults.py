"""The faults that a soak injects, into its own server's workers and its own folder's files."""

import asyncio
import contextlib
import functools
import itertools
import json
import math
import os
import random
import shutil
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

FAULTED_MODELS = ("chat", "whisper", "resnet")
"""The other models are left alone, and so may never fail."""

_CHANGES = {"loading": "loading", "parking": "parked", "waking": "woken"}
_MAX_PHASE_WAIT_SECONDS = 15
_POLL_SECONDS = 0.02
_FULL_DISK_SECONDS = 4


@dataclass
class WorkerDeath:
    """When a worker was killed or frozen, and when it was gone or thawed."""

    model: str
    start: float
    end: float = math.inf


class FaultInjector:
    """Kills and freezes workers, rewrites the config, replaces files and fills the disk."""

    def __init__(
        self,
        client: httpx.AsyncClient,
        server: psutil.Process,
        config: dict[str, Any],
        config_file: Path,
        rng: random.Random,
        *,
        fills_disk: bool,
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.deaths: list[WorkerDeath] = []
        self.chat_engine = "auto"
        self._client, self._server, self._rng = client, server, rng
        self._config, self._config_file = config, config_file
        self._fills_disk = fills_disk
        self._engines = itertools.cycle(("stateful", "auto", "batched", "paged"))

    def rounds(self) -> Iterator[Callable[[], Awaitable[None]]]:
        """Every kind of fault, again and again, each time in a new order."""
        phases = (*_CHANGES, "generating")
        faults: list[Callable[[], Awaitable[None]]] = [
            functools.partial(self._kill_or_freeze, how, phase)
            for how, phase in itertools.product(("kill", "freeze"), phases)
        ]
        faults += [self.rewrite_config, self._replace_files, self._fill_disk]
        while True:
            yield from self._rng.sample(faults, len(faults))

    async def _kill_or_freeze(self, how: str, phase: str) -> None:
        model = "chat" if phase == "generating" else self._rng.choice(FAULTED_MODELS)
        if phase == "loading":
            await self._client.post(f"/api/models/park/{model}")
        with contextlib.suppress(TimeoutError, psutil.NoSuchProcess):
            async with asyncio.timeout(_MAX_PHASE_WAIT_SECONDS):
                worker = psutil.Process(await self._wait_for_phase(model, phase))
            if worker.ppid() != self._server.pid:
                return
            self.deaths.append(death := WorkerDeath(model, time.monotonic()))
            try:
                worker.kill() if how == "kill" else worker.suspend()
                self.counts[f"{how} while {phase}"] += 1
                # Most freezes pass, like a stalled disk. The rest are left to the watchdog.
                deadline = self._rng.choice((1, 2, 60)) + time.monotonic()
                while worker.is_running() and time.monotonic() < deadline:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
                worker.resume()
            finally:
                death.end = time.monotonic()

    async def _wait_for_phase(self, model: str, phase: str) -> int:
        """Give the pid of the model's worker as soon as it enters the phase."""
        events = (await self._client.get("/api/timeline")).json()["events"]
        seen = events[-1]["number"] if events else 0
        if phase == "loading":
            await self._client.post(f"/api/models/unload/{model}")
        while True:
            if phase == "generating":
                states = (await self._client.get("/api/models")).json()["models"]
                pids = [each["pid"] for each in states if each["id"] == model and each["running"]]
            else:
                events = (await self._client.get(f"/api/timeline?after={seen}")).json()["events"]
                seen = events[-1]["number"] if events else seen
                wanted = model, _CHANGES[phase]
                pids = [each["pid"] for each in events if (each["model"], each["change"]) == wanted]
            if pid := next(filter(None, pids), None):
                return int(pid)
            await asyncio.sleep(_POLL_SECONDS)

    async def rewrite_config(self) -> None:
        """Half of the file first, as an editor may leave it; then one model changed, one added."""
        models = self._config["models"]
        models["chat"]["engine"] = self.chat_engine = next(self._engines)
        if models.pop("extra", None) is None:
            models["extra"] = {"path": models["resnet"]["path"], "batchSize": 2}
        text = json.dumps(self._config, default=str)
        for content in text[: len(text) // 2], text:
            self._config_file.write_text(content, encoding="utf-8")
            await self._client.post("/v1/config/reload")
        self.counts["rewrite the config"] += 1

    async def _replace_files(self) -> None:
        folder = Path(self._config["models"][self._rng.choice(FAULTED_MODELS)]["path"])
        with contextlib.suppress(PermissionError):  # Windows, if the file is mapped.
            for file in await asyncio.to_thread(_model_files, folder):
                await asyncio.to_thread(shutil.copyfile, file, copy := folder / "copy")
                os.replace(copy, file)
            self.counts["replace a model's files"] += 1

    async def _fill_disk(self) -> None:
        """Without a spare volume, make the workers' writes fail instead."""
        if self._fills_disk:
            filler = self._config_file.with_name("filler")
            try:
                await asyncio.to_thread(_write_until_full, filler)
                await asyncio.sleep(_FULL_DISK_SECONDS)
            finally:
                filler.unlink(missing_ok=True)
            self.counts["fill the disk"] += 1
        elif sys.platform == "linux":
            workers = self._server.children()
            _limit_files(workers, 0)
            try:
                await asyncio.sleep(_FULL_DISK_SECONDS)
            finally:
                _limit_files(workers, psutil.RLIM_INFINITY)
            self.counts["fail the workers' writes"] += 1


def _model_files(folder: Path) -> list[Path]:
    return [file for end in ("bin", "xml") for file in folder.glob(f"*model.{end}")]


def _write_until_full(path: Path) -> None:
    with contextlib.suppress(OSError), path.open("wb", buffering=0) as file:
        if sys.platform == "linux":
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(path).free * 99 // 100)
            file.seek(0, os.SEEK_END)
        while True:
            file.write(bytes(1 << 20))


def _limit_files(processes: list[psutil.Process], size: int) -> None:
    if sys.platform == "linux":
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))
