"""Run the clients and the faults together, and judge what happened."""

import asyncio
import contextlib
import itertools
import random
import re
import shutil
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from ovswap.bench.figures import MB, Figure
from ovswap.bench.samples import model_folders
from ovswap.bench.server import Server, serving
from ovswap.bench.soak.chats import API_KEYS, SECOND_NAME, Chat, Chats, select_chats
from ovswap.bench.soak.faults import FAULTED_MODELS, FaultInjector
from ovswap.bench.soak.questions import Answer, Failure, Question, agree, questions
from ovswap.store.files import folder_bytes
from ovswap.store.progress import Report, progress_line
from ovswap.system import host

CLIENTS = 16
_STATEFUL_BURST_CHATS = 8
_BURSTS_PER_UNLOAD = 16
_BURSTS_PER_HANG_UP = 5
_CHAT_KV_CACHE = "40MiB"  # Small, so that bursts fill it and long chats are evicted.
_MAX_LEAD = 0.05
"""How far the switches' progress may run ahead of the chats', or theirs ahead of it."""
_POLL_SECONDS = 0.25
_TIMEOUT_SECONDS = 300
_DESCRIPTOR_READINGS = 4
_DROPPED_SHARE = 0.03
_BACK_OFF_SECONDS = 4
_SWITCH_COUNT = re.compile(r'ovswap_model_changes_total\{change="(?:loading|woken)".*\} (\S+)')
_CHECKED = "checked chat replies"
_BAD_LINES = ("Unexpected failure", "A background task failed", "Exception in")


@dataclass(frozen=True)
class SoakOptions:
    switches: int
    chats: int
    """Replies to check, from the chats that share their openings."""
    seed: int
    pause: float
    """Seconds between faults."""
    fills_disk: bool


class Usage(NamedTuple):
    front_memory: float
    worker_memory: float
    descriptors: int
    processes: int
    disk: float


@dataclass
class Results:
    outcomes: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    faults: Counter[str] = field(default_factory=Counter)
    figures: list[Figure] = field(default_factory=list)


_PROBLEMS = {
    "wrong": "Wrong answers",
    "unclear": "Requests with no clear end",
    "bystander": "Failures of untouched models",
    "unretried": "Failures that a retry should have hidden",
}


def soak(options: SoakOptions, scratch: Path) -> Results:
    models: dict[str, dict[str, Any]] = {
        name: {"path": shutil.copytree(folder, scratch / "models" / name)}
        for name, folder in model_folders(scratch).items()
    }
    models["chat"]["kvCache"] = _CHAT_KV_CACHE
    models[SECOND_NAME] = models["chat"]  # The very same entry, so that they always share a worker.
    config = {
        "apiKeys": API_KEYS,
        "maxResident": 2,
        "maxWait": 0,
        "stallTimeout": 15,
        **dict.fromkeys(("prewarm", "loadAhead", "shareWorkers"), True),  # As users have them.
        "models": models,
    }
    with serving(config, scratch) as server, progress_line() as report:
        run = _Soak(options, server, config, scratch, report)
        asyncio.run(run.run())
    log = server.log.read_text(encoding="utf-8", errors="replace")
    errors = [line for line in log.splitlines() if any(bad in line for bad in _BAD_LINES)]
    run.results.problems += errors
    run.results.figures.append(
        Figure("Unexpected errors in the log", "", [len(errors)], "limit", 0)
    )
    return run.results


def _open_files(front: int, children: list[psutil.Process], clients: list[int]) -> Counter[str]:
    """What the descriptors are, where the system says, without the numbers that differ by run."""
    found = Counter[str]()
    for pid in front, *(each.pid for each in children):
        for link in Path(f"/proc/{pid}/fd").glob("*"):
            with contextlib.suppress(OSError):
                if pid != front or int(link.name) not in clients:
                    owner = "the front" if pid == front else "a child"
                    found[re.sub(r"\d+", "N", f"{link.readlink()}, in {owner}")] += 1
    return found


class _Soak:
    """Runs the clients and the faults, counts the outcomes, and measures growth in resources."""

    def __init__(
        self,
        options: SoakOptions,
        server: Server,
        config: dict[str, Any],
        scratch: Path,
        report: Report,
    ) -> None:
        self.results = Results()
        self._report = report
        self._options, self._server, self._scratch = options, server, scratch
        self._front = psutil.Process(server.process.pid)
        self._client = httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{server.port}",
            headers={"Authorization": f"Bearer {API_KEYS[0]}"},
            timeout=_TIMEOUT_SECONDS,
            trust_env=False,
        )
        self._rng = random.Random(options.seed)
        file = scratch / f"config-{server.port}.yaml"
        self._injector = FaultInjector(
            self._client,
            self._front,
            config,
            file,
            random.Random(options.seed),
            fills_disk=options.fills_disk,
        )
        self._faults = self._injector.rounds()
        self._answers: list[tuple[Question, Answer]] = []
        self._bursts = itertools.count()
        self._open_files: list[Counter[str]] = []
        self._switches = 0
        self._is_stopping = False

    async def run(self) -> None:
        usages = []
        async with self._client:
            chats = await select_chats(self._client)
            self._answers = [(each, await each.ask(self._client)) for each in questions()]
            with contextlib.suppress(httpx.TransportError):  # The front has gone; see below.
                # The first fifth lets caches and the heap reach their size.
                for share in 0.2, 1:
                    await self._run_until(share, chats)
                    usages.append(await self._usage())
                self.results.outcomes["switches"] = self._switches
                self.results.outcomes["different chats"] = len(chats)
                self.results.outcomes["retried"] = self._server.log.read_bytes().count(b", retried")
        self.results.faults = self._injector.counts
        figures = self.results.figures
        figures.append(Figure("Exits of the front", "", [len(usages) < 2], "limit", 0))
        for kind, measure in _PROBLEMS.items():
            figures.append(Figure(measure, "", [self.results.outcomes.pop(kind, 0)], "limit", 0))
        if len(usages) == 2:
            for name, unit, limit, before, after in zip(
                Usage._fields, ("MB", "MB", "", "", "MB"), (10, 40, 0, 0, 40), *usages, strict=True
            ):
                measure = f"Growth in {name.replace('_', ' ')}, from {before:.0f}"
                figures.append(Figure(measure, unit, [after - before], "limit", limit))
            if usages[1].descriptors > usages[0].descriptors:
                opened = self._open_files[1] - self._open_files[0]
                self.results.problems += [f"newly open: {each}" for each in opened.elements()]

    async def _run_until(self, share: float, chats: Chats) -> None:
        """Run until this share of both the switches and the chats is done."""
        self._is_stopping = False
        clients = [self._keep_asking(random.Random(self._rng.random())) for _ in range(CLIENTS)]
        asking = asyncio.gather(*clients, self._keep_chatting(chats), self._keep_counting())
        try:
            while min(self._switch_share, self._chat_share) < share and not asking.done():
                await asyncio.sleep(self._options.pause)
                if self._chats_lag and self._injector.chat_engine == "stateful":
                    await self._injector.rewrite_config()  # They would never catch up.
                else:
                    await next(self._faults)()
        finally:
            self._is_stopping = True
            await asking

    @property
    def _switch_share(self) -> float:
        return self._switches / self._options.switches

    @property
    def _chat_share(self) -> float:
        return self.results.outcomes[_CHECKED] / self._options.chats if self._options.chats else 1

    @property
    def _chats_lag(self) -> bool:
        return self._chat_share < min(1, self._switch_share - _MAX_LEAD)

    async def _keep_counting(self) -> None:
        while not self._is_stopping:
            text = (await self._client.get("/metrics")).text
            self._switches = round(sum(map(float, _SWITCH_COUNT.findall(text))))
            counts = f"{self._switches} switches, {self.results.outcomes[_CHECKED]} chats"
            self._report(counts, int(100 * min(1, self._switch_share, self._chat_share)))
            await asyncio.sleep(1)

    async def _keep_asking(self, rng: random.Random) -> None:
        weights = [question.weight for question, _ in self._answers]
        while not self._is_stopping:
            if self._chats_lag:
                await asyncio.sleep(_POLL_SECONDS)
                continue
            ((question, expected),) = rng.choices(self._answers, weights)
            is_dropped = rng.random() < _DROPPED_SHARE
            await self._check(question, expected, rng.uniform(0, 1) if is_dropped else None)

    async def _keep_chatting(self, chats: Chats) -> None:
        """Bursts of chats, spread over the whole run."""
        rng = random.Random(self._rng.random())
        while self._options.chats and not self._is_stopping:
            if self._chat_share > self._switch_share + _MAX_LEAD:
                await asyncio.sleep(_POLL_SECONDS)
                continue
            if self._injector.chat_engine == "stateful":  # It has no batches, so it is slow.
                few = rng.sample(chats.burst(rng), _STATEFUL_BURST_CHATS)
                await asyncio.gather(*map(self._check_chat, few))
                await asyncio.sleep(self._options.pause)
                continue
            number = next(self._bursts)
            if number % _BURSTS_PER_UNLOAD == 1:
                await self._client.post("/api/models/unload/chat")
                self.results.outcomes["bursts just after a load"] += 1
            else:
                await asyncio.gather(*(self._check(each, None) for each in chats.first_turns))
            if number % _BURSTS_PER_HANG_UP == 0:
                long = chats.long[number // _BURSTS_PER_HANG_UP % len(chats.long)]
                await self._hang_up_and_ask_again(long, rng.uniform(0.1, 0.7) * long.seconds)
            await asyncio.gather(*map(self._check_chat, chats.burst(rng)))

    async def _hang_up_and_ask_again(self, chat: Chat, seconds: float) -> None:
        if await self._check(chat.question, chat.word, seconds) == "dropped":
            self.results.outcomes["hang-ups on a long prompt"] += 1
        await self._check_chat(chat)

    async def _check_chat(self, chat: Chat) -> None:
        outcome = await self._check(chat.question, chat.word)
        self.results.outcomes[_CHECKED] += outcome in ("correct", "wrong")

    async def _check(
        self, question: Question, expected: Answer | None, hang_up_after: float | None = None
    ) -> str:
        """Ask, then count and return the outcome. With nothing expected, any answer will do."""
        began, detail = time.monotonic(), ""
        try:
            async with asyncio.timeout(hang_up_after or _TIMEOUT_SECONDS):
                answer = await question.ask(self._client)
            if expected is None:
                return "unchecked"
            outcome = "correct" if agree(expected, answer) else "wrong"
            detail = f"{str(answer)[:140]!r} instead of {str(expected)[:140]!r}"
        except Failure as failure:
            outcome, detail = self._classify_failure(question.model, failure, began), str(failure)
        except (httpx.HTTPError, ValueError, LookupError, TimeoutError) as error:
            was_dropped = hang_up_after and isinstance(error, TimeoutError)
            outcome, detail = "dropped" if was_dropped else "unclear", repr(error)
        self.results.outcomes[outcome] += 1
        if outcome in _PROBLEMS:
            moment = time.strftime("%H:%M:%S")
            self.results.problems.append(f"{moment} {outcome}: {question.model}: {detail[:300]}")
        if outcome not in ("correct", "dropped"):
            await asyncio.sleep(0.5)
        return outcome

    def _classify_failure(self, model: str, failure: Failure, began: float) -> str:
        """One worker's death excuses a failure only after output; before it, a retry hides one."""
        if model not in FAULTED_MODELS:
            return "bystander"
        deaths = sum(
            each.model == model and each.end > began - _BACK_OFF_SECONDS
            for each in self._injector.deaths
        )
        return "clear error" if deaths >= (1 if failure.had_output else 2) else "unretried"

    async def _usage(self) -> Usage:
        """With the untouched models parked and the others unloaded, so that readings compare."""
        for model in (await self._client.get("/api/models")).json()["models"]:
            verb = "park" if model["id"] in ("embed", "rerank") else "unload"
            await self._client.post(f"/api/models/{verb}/{model['id']}")
        await asyncio.sleep(4)  # The spare worker starts, and retired workers' idle work ends.
        states = (await self._client.get("/api/models")).json()["models"]
        spilled = sum(model["disk_bytes"] for model in states)
        children = self._front.children(recursive=True)
        counts = []
        for _ in range(_DESCRIPTOR_READINGS):  # One reading can catch a file that is being read.
            clients = [each.fd for each in self._front.connections() if each.status != "LISTEN"]
            handles = sum(host.open_handles(each.pid) for each in (self._front, *children))
            counts.append(handles - len(clients))
            await asyncio.sleep(_POLL_SECONDS)
        self._open_files.append(_open_files(self._front.pid, children, clients))
        # Whether the one compiled blob exists depends on the last fault, so it is left out.
        blobs = [file.stat().st_size for file in self._scratch.rglob("model.blob")]
        return Usage(
            front_memory=host.private_bytes(self._front.pid) / MB,
            worker_memory=sum(host.private_bytes(each.pid) for each in children) / MB,
            descriptors=min(counts),
            processes=len(children),
            disk=(spilled + folder_bytes(self._scratch / "home") - max(blobs, default=0)) / MB,
        )
