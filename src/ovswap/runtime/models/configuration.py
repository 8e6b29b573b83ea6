"""Apply a config, at the start and on every reload."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any

from ovswap.config.api_keys import check_keys_kept
from ovswap.config.names import FIRST_MODEL
from ovswap.config.secrets import secrets_in
from ovswap.config.spec import Config, ModelSpec, ServedName
from ovswap.config.values import condensed
from ovswap.errors import BadRequest, ConfigError, OvswapError, StoreError, TooManyRequests
from ovswap.runtime.dispatcher import Dispatcher
from ovswap.runtime.models.catalog import Entry
from ovswap.runtime.models.config_watch import Stamps, has_changed, stamps_of
from ovswap.runtime.models.folder_watch import FolderWatch
from ovswap.runtime.models.pulls import Pull
from ovswap.runtime.models.served import read_disk
from ovswap.runtime.monitoring.activity import Activity
from ovswap.runtime.monitoring.logbook import SECRETS
from ovswap.runtime.monitoring.reloads import Reloads
from ovswap.runtime.planning.machine import Machine
from ovswap.store.claims import Claim, claim, claims_on, uses
from ovswap.store.offering import note_pulled_through, offered_models, would_offer
from ovswap.store.repository import Repository

log = logging.getLogger("ovswap")

_MAX_REMOVALS = 256
_REMEMBERED_PULLS = 20
_MAX_PULLS = 4
_STORE_POLL_SECONDS = 5


class Configuration:
    """Reads the config, adds the stored models and clients' pins, and has it applied."""

    def __init__(
        self,
        config: Config,
        read: Callable[[], Config] | None,
        dispatcher: Dispatcher,
        in_background: Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]],
        activity: Activity,
    ) -> None:
        self.removed_names: list[str] = []
        self._config = config
        self._read = read or (lambda: config)
        self._dispatcher = dispatcher
        self._in_background = in_background
        self._activity = activity
        self._machine = Machine(())
        self._stamps = stamps_of(config.files)
        self.pulls: dict[str, Pull] = {}
        self._pins: dict[str, bool] = {}
        self._offered: tuple[ServedName, ...] = ()
        self._claims: list[Claim] = []
        self.reloads = Reloads()
        self._warned: set[str] = set()
        self._pulls: dict[str, asyncio.Task[Any]] = {}
        self._preloads: set[asyncio.Task[list[str]]] = set()
        self._one_at_a_time = asyncio.Lock()

    async def start(self, machine: Machine) -> None:
        self._machine = machine
        if self._config.policy.record_prompts:
            self._activity.keep_prompts(True)
        await self._apply()
        if self._config.serves_store and not self._offered:
            log.info("No model has been pulled yet. To get one, run: ovswap pull %s", FIRST_MODEL)
        self._in_background(self._preload(list(self._dispatcher.catalog.entries), at_start=True))

    async def reload_if_changed(self) -> None:
        if await has_changed(self._stamps):
            await self._reread()

    async def follow_store(self) -> None:
        """Serve what has been pulled since the last look, and drop what has been removed."""
        if await read_disk(lambda: offered_models(self._config)) != self._offered:
            await asyncio.shield(self._in_background(self._apply()))
            self._dispatcher.decide()

    async def look_for(self, name: str) -> None:
        """Serve a model whose pull ended a moment ago. The cost does not depend on the store."""
        if await read_disk(lambda: would_offer(self._config, name)):
            await self.follow_store()

    def watch_store(self) -> FolderWatch:
        def folders() -> list[Path]:
            return [Path(each.folder) for each in self._claims if not each.is_listed]

        def root() -> Path | None:
            is_followed = self._config.serves_store or self._offered
            return Repository.at(self._config.policy.repository).root if is_followed else None

        return FolderWatch(self.follow_store, folders, _STORE_POLL_SECONDS, root)

    async def reload(self) -> None:
        # Shielded, because a reload that is dropped half-way would never be noticed again.
        failures = await asyncio.shield(self._in_background(self._reread()))
        for preload in list(self._preloads):  # The watcher may have begun these for this change.
            failures += await asyncio.shield(preload)
        if failures:
            raise ConfigError("; ".join(dict.fromkeys(failures)))

    async def pulled(self, name: str) -> None:
        if pulls := [self._pulls[each] for each in self._needed_by(name) if each in self._pulls]:
            await asyncio.wait(pulls)

    async def pin(self, name: str, *, pinned: bool) -> None:
        self._pins[name] = pinned
        await asyncio.shield(self._in_background(self._apply()))
        self._dispatcher.decide()

    def add(self, spec: ModelSpec) -> Pull:
        """Pull a model, and then serve it beside the configured ones."""
        if spec.name not in self._pulls and len(self._pulls) >= _MAX_PULLS:
            raise TooManyRequests(f"{_MAX_PULLS} models are being pulled already")
        return self._start_pull(spec, adds=True)

    def check_removable(self, store: Repository, model_id: str) -> None:
        """Blocks."""
        try:
            store.check_removable(model_id)
        except StoreError as error:
            raise BadRequest(str(error)) from None
        folder = store.folder(model_id)
        for user in *(each for each in self._claims if uses(each, folder)), *claims_on(folder):
            if user.is_listed:
                raise BadRequest(
                    f"{user.name} uses {model_id}, and is in the server's config; take it out first"
                )

    async def remove(self, store: Repository, model_id: str) -> None:
        await asyncio.to_thread(store.remove, model_id)
        await asyncio.to_thread(note_pulled_through, self._config, model_id, is_kept=False)
        await self.follow_store()

    async def _reread(self) -> list[str]:
        """Gives the problems that are new."""
        stamps = self._stamps = await read_disk(lambda: stamps_of(self._stamps))
        try:
            config, fresh_stamps, lacking = await read_disk(self._read_files)
        except ConfigError as error:
            self.reloads.refused(str(error))
            return [str(error)]
        self._stamps = {file: stamps.get(file, stamp) for file, stamp in fresh_stamps.items()}
        models, before = self._dispatcher.models, self._dispatcher.catalog.entries
        old_problems = set(map(models.problem_of, before.values()))
        failures, specs = [], []
        for spec in config.models:
            last = before[spec.name].served if spec.name in before else None
            if spec.problem and last and last.plan and last.spec.base == spec.base:
                failures.append(f"{spec.name} keeps its last good settings: {spec.problem}")
                log.error("%s", failures[-1])
                spec = last.spec
            specs.append(spec)
        if config.policy.record_prompts != self._config.policy.record_prompts:
            self._activity.keep_prompts(config.policy.record_prompts)
        self._config = replace(config, models=tuple(specs))
        for part in lacking:
            self._start_pull(part, adds=False)
        await self._apply()
        entries = self._dispatcher.catalog.entries
        gone = [name for name in (*self.removed_names, *before) if name not in entries]
        self.removed_names = gone[-_MAX_REMOVALS:]
        to_load = []
        for name, entry in entries.items():
            if entry.is_rolling_out or self._pulls.keys() & self._needed_by(name):
                continue
            if not (problem := models.problem_of(entry)):
                to_load += [name] if _has_new_worker(before.get(name), entry) else []
            elif entry.newest.plan:
                to_load.append(name)  # Its load failed, and a reload is another try.
            elif problem not in old_problems:
                failures.append(problem)
        self.reloads.accepted(failures)
        preload = self._in_background(self._preload(to_load, at_start=False))
        self._preloads.add(preload)
        preload.add_done_callback(self._preloads.discard)
        self._dispatcher.decide()
        return failures

    def _needed_by(self, name: str) -> list[str]:
        entry = self._dispatcher.catalog.entries.get(name)
        if entry is None:
            return [name]
        return [part.name for part in entry.newest.spec.parts]

    def _read_files(self) -> tuple[Config, Stamps, list[ModelSpec]]:
        """The config, the stamps of its files, and the models that have to be pulled."""
        config, lacking = self._read(), []
        check_keys_kept(self._config.policy, config.policy)
        for spec in config.stored_parts:
            with contextlib.suppress(OvswapError, OSError):  # Its scan will name the cause.
                lacking += [spec] if Repository.at(config.policy.repository).lacks(spec) else []
        return config, stamps_of(config.files), lacking

    async def _apply(self) -> None:
        async with self._one_at_a_time:
            config = self._config
            store = Repository.at(config.policy.repository)
            listed = await read_disk(lambda: tuple(store.with_clashes_refused(config.models)))
            offered = await read_disk(lambda: offered_models(config))
            config = replace(config, models=self._pinned((*listed, *offered)))
            SECRETS.update(secrets_in(config))
            for warning in (warnings := condensed(config.warnings)):
                if warning not in self._warned:
                    log.warning("%s", warning)
            self._warned.update(warnings)
            scans = await self._dispatcher.models.scan(config)
            self._dispatcher.configure(config.policy, self._machine, scans)
            self._offered = offered
            self._claims = await read_disk(lambda: _claims_of(config))
            await read_disk(lambda: claim(self._claims))

    def _pinned(self, models: tuple[ServedName, ...]) -> tuple[ServedName, ...]:
        pinned = {name for name, is_pinned in self._pins.items() if is_pinned}
        return tuple(
            spec.with_worker(
                pin=self._pins.get(spec.worker.name, spec.worker.pin),
                coexistence=replace(
                    spec.worker.coexistence,
                    conflicts_with=spec.worker.coexistence.conflicts_with - pinned,
                ),
            )
            if self._pins
            else spec
            for spec in models
        )

    def _start_pull(self, spec: ModelSpec, *, adds: bool) -> Pull:
        async def serve() -> None:
            if adds:
                await asyncio.to_thread(note_pulled_through, self._config, spec.name)
            await self._apply()
            self._dispatcher.decide()

        if spec.name not in self._pulls:
            ended = [name for name in self.pulls if name not in self._pulls]
            for name in ended[:-_REMEMBERED_PULLS]:
                del self.pulls[name]
            pull = self.pulls[spec.name] = Pull(spec, beside=not adds)
            repository = Repository.at(self._config.policy.repository)
            self._pulls[spec.name] = self._in_background(pull.run(repository, serve))
            self._pulls[spec.name].add_done_callback(lambda _: self._pulls.pop(spec.name))
        return self.pulls[spec.name]

    async def _preload(self, names: list[str], *, at_start: bool) -> list[str]:
        """Load those that are to be preloaded or that have fallen back. Gives their failures."""
        dispatcher, failures = self._dispatcher, list[str]()
        for name in names:
            if (entry := dispatcher.catalog.entries.get(name)) is None:
                continue
            model, spec = entry.newest, entry.newest.spec
            is_wanted = spec.worker.pin or spec.preload != "never" or entry.served is not model
            is_optional = at_start and spec.preload == "if there is room" and not spec.worker.pin
            if model.slot is None or not is_wanted:
                continue
            if not is_optional or dispatcher.scheduler.has_room_for(model.slot, time.monotonic()):
                await dispatcher.preload(model)
                entry = dispatcher.catalog.entries.get(name)
                failures += filter(None, [dispatcher.models.problem_of(entry) if entry else None])
        return failures


def _claims_of(config: Config) -> list[Claim]:
    store, claims = Repository.at(config.policy.repository), []
    for served in config.models:
        for part in served.parts:
            if part.source or part.path:
                with contextlib.suppress(OvswapError, OSError):
                    folder, stated = str(store.locate(part)), part.conversion
                    is_listed = not served.is_from_store
                    claims.append(
                        Claim(served.name, folder, is_listed, stated.weight_format, stated.revision)
                    )
    return claims


def _has_new_worker(before: Entry | None, entry: Entry) -> bool:
    old, new = before.newest if before else None, entry.newest
    return old is None or (old.slot, old.spec.worker.pin) != (new.slot, new.spec.worker.pin)
