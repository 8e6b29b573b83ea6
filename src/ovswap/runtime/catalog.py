"""The configured models by name, each tied to one of the scheduler's slots."""

import itertools
import logging
import time
from dataclasses import dataclass, field
from pathlib import Path

from ovswap.config.spec import ModelSpec
from ovswap.errors import ModelUnavailable, OvswapError, UnknownModel
from ovswap.runtime.blueprint import Blueprint, Planner
from ovswap.scheduler.core import Scheduler
from ovswap.store.files import FileIdentity, file_identity
from ovswap.store.inspection import inspect_model
from ovswap.store.repository import Repository

log = logging.getLogger("ovswap")

_NAMES_IN_AN_ERROR = 50


@dataclass(eq=False)
class Model:
    """One set of files and settings. A change to either makes a new one."""

    spec: ModelSpec
    folder: Path
    identity: FileIdentity
    slot: int | None = None
    blueprint: Blueprint | None = None
    problem: str | None = None
    """Why it cannot be loaded, or why its process last ended badly."""
    created: int = field(default_factory=lambda: int(time.time()))
    tokenizer_digest: bytes | None = None

    @property
    def name(self) -> str:
        return self.spec.name

    def usable(self) -> Blueprint:
        if self.blueprint is None:
            raise self.unavailable()
        return self.blueprint

    def unavailable(self) -> ModelUnavailable:
        return ModelUnavailable(f"{self.name} cannot be loaded: {self.problem}")


class Catalog:
    def __init__(self, scheduler: Scheduler, planner: Planner) -> None:
        self.models: dict[str, Model] = {}
        self.by_slot: dict[int, Model] = {}
        """Includes models that have left the config but still have a process."""
        self._scheduler = scheduler
        self._planner = planner
        self._aliases: dict[str, str] = {}
        self._slot_ids = itertools.count()

    def replace_all(self, specs: tuple[ModelSpec, ...], planner: Planner, now: float) -> None:
        """Models whose files and settings stay the same keep their process."""
        self._planner = planner
        previous, self.models = self.models, {}
        for model in previous.values():
            self._retire(model, now)
        # Pinned models go first, because the others are sized to fit beside them.
        for spec in sorted(specs, key=lambda spec: not spec.pin):
            self.models[spec.name] = self._admit(spec, len(specs) - 1, previous.get(spec.name))
        self.models = {spec.name: self.models[spec.name] for spec in specs}
        self._aliases = {alias: spec.name for spec in specs for alias in spec.aliases}

    def find(self, name: str) -> Model:
        model = self.models.get(name) or self.models.get(self._aliases.get(name, name))
        if model is None:
            known = ", ".join(list(self.models)[:_NAMES_IN_AN_ERROR]) or "none"
            more = ", and more at /v1/models" if len(self.models) > _NAMES_IN_AN_ERROR else ""
            raise UnknownModel(f"there is no model {name[:200]!r}; the models are: {known}{more}")
        return model

    def refresh(self, model: Model, now: float) -> Model:
        """The model itself, or its successor if its files have changed."""
        if model.identity == file_identity(model.folder):
            return model
        log.info("%s: its files have changed", model.name)
        self._retire(model, now)
        del self.models[model.name]
        self.models[model.name] = self._admit(model.spec, len(self.models), model)
        return self.models[model.name]

    def remeasure(self, model: Model) -> None:
        """Correct the estimate once a load has been measured."""
        assert model.slot is not None
        blueprint = model.usable()
        model.blueprint = self._planner.plan(
            model.spec,
            blueprint.facts,
            model.identity,
            self._rooms(model),
            0,
            blueprint.load.kv_tokens,
        )
        if self._scheduler.slots[model.slot].retired_at is None:
            self._scheduler.configure(model.slot, model.blueprint.profile)

    def _retire(self, model: Model, now: float) -> None:
        if model.slot is not None:
            self._scheduler.retire(model.slot, now)

    def _admit(self, spec: ModelSpec, neighbours: int, previous: Model | None) -> Model:
        folder = Repository.at(self._planner.policy.repository).locate(spec)
        model = Model(spec, folder, file_identity(folder))
        try:
            if spec.source and not folder.exists():
                raise ModelUnavailable(f"it has not been pulled; run: ovswap pull {spec.source}")
            model.blueprint = self._planner.plan(
                spec, inspect_model(folder), model.identity, self._rooms(model), neighbours
            )
        except OvswapError as error:
            model.problem = str(error)
            if not previous or previous.problem != model.problem:
                log.error("%s", model.unavailable())
            return model
        if twin := self._retired_twin(model):
            twin.spec = spec
            self._scheduler.configure(twin.slot or 0, twin.usable().profile)
            self.remeasure(twin)
            return twin
        model.slot = next(self._slot_ids)
        self.by_slot[model.slot] = model
        self._scheduler.configure(model.slot, model.blueprint.profile)
        return model

    def _retired_twin(self, model: Model) -> Model | None:
        twins = [
            other
            for slot_id, other in self.by_slot.items()
            if other.usable().fingerprint == model.usable().fingerprint
            and (slot := self._scheduler.slots[slot_id]).retired_at is not None
            and (slot.has_process or slot.waiting or other.usable() == model.usable())
        ]
        return max(twins, key=lambda other: other.name == model.name, default=None)

    def _rooms(self, model: Model) -> dict[str, int]:
        rooms = dict(self._scheduler.limits.budgets)
        for other in self.models.values():
            if other.spec.pin and other.blueprint and other.name != model.name:
                rooms[other.blueprint.profile.pool] -= other.blueprint.profile.resident_bytes
        return rooms
