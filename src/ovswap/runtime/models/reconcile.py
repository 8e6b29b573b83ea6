"""Work out what a new config or new files change. It reads no file or clock, and changes nothing.

The rules:

- A model whose files and settings stay the same keeps its slot, and so its process.
- The last good model of a name is kept until its successor has loaded. It answers again if the
  successor fails, and goes on answering while a new version is tried.
- An entry with a base has no slot of its own, and is made anew from that base's entry.
- A model that cannot be planned is an entry with a problem, and affects no other.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ovswap.config.spec import ServedName
from ovswap.errors import ModelUnavailable
from ovswap.runtime.models.catalog import Catalog, Entry
from ovswap.runtime.models.derived_entries import derived_entry, plan_for
from ovswap.runtime.models.model import Model
from ovswap.runtime.models.scan import ModelFiles, Scan, cause_of
from ovswap.runtime.planning.planner import Plan, Planner
from ovswap.scheduler.slot import HOST, ModelProfile, Slot, State


@dataclass(frozen=True)
class ReloadPlan:
    catalog: Catalog
    profiles: Mapping[int, ModelProfile]
    """The slots to add to the scheduler, or to correct."""
    retired: Mapping[int, bool]
    """The slots that are no longer wanted, and whether each has been replaced for good."""


def reconcile(
    old: Catalog,
    scans: Mapping[str, Scan],
    changed: Collection[str],
    planner: Planner,
    budgets: Mapping[str, int],
    slots: Mapping[int, Slot],
) -> ReloadPlan:
    """`scans` is the whole config. Only the `changed` names are planned again, unless one of them
    is pinned, since the others are sized to fit beside that."""
    hosts = {name: scan for name, scan in scans.items() if not scan.spec.base}
    old = replace(old, entries={n: e for n, e in old.entries.items() if not e.newest.spec.base})
    changed = [name for name in changed if name in hosts]
    if any(hosts[name].spec.worker.pin for name in changed):
        changed = hosts.keys()
    kept = {name: old.entries[name] for name in hosts.keys() - changed}
    draft = _Draft(old, hosts, kept, planner, budgets, slots)
    for name in sorted(changed, key=lambda name: not hosts[name].spec.worker.pin):
        draft.add_entry(hosts[name])
    plan = draft.finish()
    own = plan.catalog.entries
    entries = {
        name: derived_entry(scan, own[scan.spec.base]) if scan.spec.base else own[name]
        for name, scan in scans.items()
    }
    return replace(plan, catalog=replace(plan.catalog, entries=entries))


class _Draft:
    """The working state of one `reconcile`."""

    def __init__(
        self,
        old: Catalog,
        scans: Mapping[str, Scan],
        kept: dict[str, Entry],
        planner: Planner,
        budgets: Mapping[str, int],
        slots: Mapping[int, Slot],
    ) -> None:
        self._old, self._scans, self._planner, self._slots = old, scans, planner, slots
        self._entries = dict(kept)
        self._rooms = dict(budgets)
        """Each budget, less what is pinned."""
        self._unclaimed = {slot: m for slot, m in old.by_slot.items() if m.name not in kept}
        self._by_slot = dict(old.by_slot)
        self._profiles: dict[int, ModelProfile] = {}
        self._next_slot = old.next_slot
        for entry in kept.values():
            self._set_aside_room(entry.served)

    def add_entry(self, scan: Scan) -> None:
        versions = {number: self._model(scan.spec, each) for number, each in scan.versions.items()}
        newest = served = versions[scan.default.version]
        if last_good := self._last_good(scan, newest, versions):
            has_failed = newest.plan is None or self._slot(newest).failures > 0
            is_rollout = last_good.version != newest.version and _is_alike(last_good, scan.spec)
            if has_failed or (is_rollout and last_good.files in scan.intact):
                served = last_good
        if served not in versions.values():
            versions = {served.version: served}
        listed = {
            model: replace(model, versions=tuple(versions), is_versioned=scan.base is not None)
            for model in filter(None, (newest, last_good, *versions.values()))
        }
        for model, placed in listed.items():
            # A last good model that can be loaded again makes way. One whose files have gone
            # keeps its process, which is the only copy.
            if model in (newest, *versions.values()) or _has_lost_its_files(model, scan):
                self._place(placed, is_served=model is served)
            elif model.slot is not None and model.slot in self._old.by_slot:
                self._unclaimed[model.slot] = model
        self._set_aside_room(served)
        self._entries[scan.spec.name] = Entry(
            listed[newest],
            listed[served],
            last_good and listed[last_good],
            {number: listed[model] for number, model in versions.items()},
        )

    def finish(self) -> ReloadPlan:
        entries = {name: self._entries[name] for name in self._scans}
        retired = {
            slot: model.name in entries and _is_alike(model, entries[model.name].newest.spec)
            for slot, model in self._unclaimed.items()
            if self._slots[slot].retired_at is None
        }
        return ReloadPlan(Catalog(entries, self._by_slot, self._next_slot), self._profiles, retired)

    def _last_good(self, scan: Scan, newest: Model, versions: dict[int, Model]) -> Model | None:
        old = self._old.entries.get(scan.spec.name)
        if old is None or newest.is_remote or self._slot(newest).has_loaded:
            return None
        is_proven = self._slot(old.served).has_loaded
        model = old.served if is_proven or old.last_good is None else old.last_good
        if model.plan is None or model.slot == newest.slot:
            return None
        if _has_lost_its_files(model, scan):
            was_removed = not scan.default.identity
            if was_removed or not (self._slot(model).has_process and self._slot(model).has_loaded):
                return None
        elif not (is_proven or model is old.last_good or _is_alike(model, scan.spec)):
            return None  # Settings that never ran are no better than the new ones.
        same = (each for each in versions.values() if each.slot == model.slot)
        spec = model.spec.with_worker(pin=scan.spec.worker.pin)
        model = next(same, None) or self._model(spec, model.files)
        return model if model.plan else None

    def _model(self, spec: ServedName, files: ModelFiles) -> Model:
        if files.problem or (spec.worker.upstream and not spec.worker.launch):
            return Model(spec, files, problem=files.problem)
        try:
            plan, slot = self._plan_and_slot(spec, files)
        except Exception as error:
            return Model(spec, files, problem=cause_of(error))
        if slot is None:
            slot, self._next_slot = self._next_slot, self._next_slot + 1
        self._unclaimed.pop(slot, None)
        return Model(spec, files, plan, slot)

    def _plan_and_slot(self, spec: ServedName, files: ModelFiles) -> tuple[Plan, int | None]:
        selves = (m for m in self._unclaimed.values() if _is_alike(m, spec) and m.files == files)
        twin = next(filter(self._still_fits, selves), None)
        if twin is None or self._slot(twin).retired_at is not None:
            plan = self._plan(spec, files)
            twin = self._twin_of(spec, plan)
            if twin is None:
                return plan, None
        assert twin.plan is not None
        try:
            plan = self._plan(spec, files, twin if self._is_committed(twin) else None)
        except ModelUnavailable:
            if not self._slot(twin).has_loaded:
                raise
            plan = twin.plan  # It has fitted, whatever is estimated now.
        return plan, twin.slot

    def _plan(self, spec: ServedName, files: ModelFiles, running: Model | None = None) -> Plan:
        surroundings = self._scans[spec.name].surroundings
        if spec.worker.launch:
            return self._planner.plan_command(
                spec.worker, spec.worker.launch, self._rooms[HOST], surroundings
            )
        assert files.facts is not None
        neighbours, choices = len(self._scans) - 1, running.worker_plan if running else None
        plan = self._planner.plan(
            spec.worker, files.facts, files.identity, self._rooms, neighbours, choices, surroundings
        )
        return plan_for(spec, plan)

    def _twin_of(self, spec: ServedName, plan: Plan) -> Model | None:
        """A model with the very same worker: its own former self, or one that has been renamed."""
        twins = [
            model
            for model in self._unclaimed.values()
            if model.plan and model.plan.fingerprint == plan.fingerprint and self._still_fits(model)
            if model.name == spec.name or model.name not in self._scans
        ]
        return max(twins, key=lambda model: model.name == spec.name, default=None)

    def _still_fits(self, model: Model) -> bool:
        """A worker cannot shrink, so a budget lowered below its size means a new one."""
        plan = model.worker_plan
        return plan is None or plan.profile.resident_bytes <= self._rooms[plan.profile.pool]

    def _is_committed(self, model: Model) -> bool:
        """Whether a process, a waiting request or a retry relies on its engine and KV cache."""
        slot = self._slot(model)
        return slot.state is not State.COLD or bool(slot.waiting)

    def _place(self, model: Model, *, is_served: bool) -> None:
        if model.plan and model.slot is not None:
            self._by_slot[model.slot] = model
            on_standby = replace(model.plan.profile, pinned=False, prewarms=False)
            self._profiles[model.slot] = model.plan.profile if is_served else on_standby

    def _set_aside_room(self, model: Model) -> None:
        if model.plan and model.spec.worker.pin:
            self._rooms[model.plan.profile.pool] -= model.plan.profile.resident_bytes

    def _slot(self, model: Model) -> Slot:
        """What the scheduler knows of a model, which is nothing if the model is new."""
        slot = None if model.slot is None else self._slots.get(model.slot)
        return slot or Slot(-1, ModelProfile(name=model.name, resident_bytes=0))


def _has_lost_its_files(model: Model, scan: Scan) -> bool:
    return model.files.folder is not None and model.files not in scan.intact


def _is_alike(model: Model, spec: ServedName) -> bool:
    """Whether the model has these settings. A pin changes nothing about its worker."""
    return model.name == spec.name and model.spec.with_worker(pin=spec.worker.pin) == spec
