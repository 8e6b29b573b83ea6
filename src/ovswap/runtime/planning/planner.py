"""Work out, from a model's spec and files, how it would be loaded and what that would cost."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import msgspec

from ovswap.config.spec import Launch, Policy, WorkerSpec
from ovswap.protocol.base import ENCODER_TASKS, TENSOR_TASKS
from ovswap.protocol.engines import ENGINES, EngineName
from ovswap.protocol.loading import ClassifierOptions, HandlerFile, Load, TextEngineOptions
from ovswap.runtime.planning import engine_choice, sizing
from ovswap.runtime.planning.cache_key import fingerprint_of, load_fingerprint
from ovswap.runtime.planning.device_properties import (
    NPU_PROMPT_TOKENS,
    NPU_REPLY_TOKENS,
    configured_properties,
    properties_for,
)
from ovswap.runtime.planning.machine import Machine
from ovswap.runtime.planning.placement import Placement, place, place_model
from ovswap.runtime.planning.storage import DiskFacts, StorageKeys, storage_keys
from ovswap.scheduler.slot import ModelProfile, Paging
from ovswap.store.files import FileIdentity
from ovswap.store.inspection import ModelFacts
from ovswap.store.measurements import Measurement, Measurements

_LOAD_BYTES_PER_SECOND = 150 << 20
_MIN_DEVICE_LOAD_SECONDS, _MAX_IMPORT_BYTES_PER_SECOND = 0.3, 5e9
"""Twice as quick as any cached load that has been published."""
_MAX_PARKED_NEIGHBOURS = 4
_EMPTY_DISK = DiskFacts()


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a model would be run, and what the scheduler should expect that to cost."""

    fingerprint: str
    """The same for the same files and settings, whatever the model is called."""
    profile: ModelProfile


@dataclass(frozen=True, kw_only=True)
class WorkerPlan(Plan):
    """The plan for a model that one of our workers runs."""

    facts: ModelFacts
    load: Load
    storage: StorageKeys
    chosen_engine: engine_choice.EngineChoice
    uses_shared_worker: bool = False
    """Whether it runs in the worker that small tensor models share."""
    context_cap: int | None = None
    """The `context_length` of the name that the plan is used under."""

    @property
    def engine_reason(self) -> str:
        return self.chosen_engine.reason

    def public_engine_name(self, loaded: str | None = None) -> str:
        """What users are told. `loaded` is the worker's engine, which may be a fallback."""
        return loaded if loaded and loaded != self.load.engine else self.chosen_engine.public_name

    @property
    def encodes_pictures(self) -> bool:
        """Whether its engine needs a prompt that has its pictures' tokens."""
        return self.load.capabilities.encodes_pictures and self.facts.pictures is not None

    @property
    def context_length(self) -> int:
        limit = engine_choice.context_limit(self.facts, self.load.engine)
        limit = min(limit, self.context_cap or limit)
        return min(limit, self.load.kv_tokens or self.load.max_length or 0)

    @property
    def longest_prompt(self) -> int:
        if self.load.device == "NPU":
            compiled_for = int(self.load.properties.get("MAX_PROMPT_LEN", NPU_PROMPT_TOKENS))
            return min(compiled_for, self.context_length - 1)
        return self.context_length - 1


@dataclass(frozen=True)
class Planner:
    """Chooses each model's device, engine and KV cache. It reads no file."""

    machine: Machine
    policy: Policy
    measurements: Measurements
    fallbacks_taken: Mapping[str, EngineName] = field(default_factory=dict)
    """By fingerprint, the engine that a model last ran on, if that was not the one chosen."""

    def plan(
        self,
        spec: WorkerSpec,
        facts: ModelFacts,
        identity: FileIdentity,
        budgets: dict[str, int],
        neighbours: int,
        running: WorkerPlan | None = None,
        disk: DiskFacts = _EMPTY_DISK,
    ) -> WorkerPlan:
        """`budgets` is each pool's, less what is pinned. A `running` process keeps its choices."""
        placement = place_model(self.machine, spec, facts)
        device, pool = placement.name, placement.main.pool
        can_park = self._can_park(spec, placement)
        choice = engine_choice.choose_engine(spec, facts, placement)
        kv_tokens = None
        if running:
            choice, kv_tokens = running.chosen_engine, running.load.kv_tokens
        engine = ENGINES[choice.engine]
        properties = properties_for(spec, facts, placement, engine)
        longest = engine_choice.context_limit(facts, choice.engine)
        max_length = min(spec.options.max_length or longest, longest)
        if device == "NPU" and facts.task in ENCODER_TASKS:
            max_length = int(properties["MAX_PROMPT_LEN"])
        maps_weights = engine_choice.suits_native_kernels(spec, facts, placement, engine)
        load = Load(
            path=str(facts.model_file or facts.folder),
            task="tensors" if facts.voice else facts.task,  # Its files are a tensor model's.
            engine=choice.engine,
            fallbacks=engine_choice.fallbacks_of(choice.engine, spec, facts),
            device=device,
            kv_tokens=0,
            tuning=self._tuning(spec, facts, disk.draft),
            properties=properties,
            maps_weights=maps_weights and self.machine.kernels is not None,
            vocabulary_size=facts.vocabulary_size,
            vision=facts.vision,
            short_rope_length=facts.short_rope_length,
            pooling=spec.options.pooling or facts.pooling,
            max_length=max_length,
            word_timestamps=spec.options.word_timestamps
            or (facts.task == "transcription" and device == "CPU"),  # There it costs little.
            tensors=spec.tensors if facts.task in TENSOR_TASKS else None,
            classifier=_classifier_options(facts),
            handler=HandlerFile(str(spec.handler), str(facts.folder)) if spec.handler else None,
        )
        as_public = msgspec.structs.replace(load, engine=choice.public_name)
        filed_under = fingerprint = load_fingerprint(as_public, spec.kv_cache, identity)
        if engine.stores_conversations:
            filed_under = _conversations_key(load, spec, placement, identity)
        if device == "CPU" and self.machine.thread_limit:
            # Unpinned, or every container on the node would take the same cores.
            threads = self.machine.thread_limit
            limits = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
            load = msgspec.structs.replace(load, properties=limits | load.properties)
        measured = self.measurements.get(fingerprint)
        # A process's own size says nothing of what a GPU or NPU driver holds for it.
        private_bytes = measured.private_bytes if measured and device == "CPU" else None
        actual = msgspec.structs.replace(
            load, engine=self.fallbacks_taken.get(fingerprint, load.engine)
        )
        footprint = sizing.estimate(facts, actual, placement.main, private_bytes, disk.draft)
        capacity = _capacity(placement, load, budgets)
        state_rows = sizing.choose_state_rows(footprint, facts, load, capacity)
        footprint = replace(
            footprint, state_rows=running.load.state_rows if running else state_rows
        )
        if uses_shared_worker := sizing.can_share(spec, facts, device):
            kv_tokens, can_park = 0, False
        elif facts.task != "text":
            kv_tokens = 0
            sizing.check_fits(footprint, capacity)
        elif kv_tokens is None or actual.engine != load.engine:  # Its tokens may be larger.
            parked = min(neighbours, _MAX_PARKED_NEIGHBOURS) if can_park and device == "CPU" else 0
            fitting = sizing.choose_kv_tokens(footprint, facts, spec, capacity, parked)
            kv_tokens = min(fitting, kv_tokens or fitting)
            if device == "NPU":
                kv_tokens = _npu_context(load)
        size = footprint.resident_bytes(kv_tokens)
        if uses_shared_worker:
            size = sizing.shared_model_bytes(facts, private_bytes)
        keys = storage_keys(spec.name, filed_under, placement, maps_weights=load.maps_weights)
        is_mapped = load.maps_weights and actual.capabilities.maps_weights
        mapped_bytes = facts.graph.quantized_bytes if is_mapped else 0
        paging = None
        if can_park and device != "CPU":
            committed = footprint.fixed_bytes if actual.capabilities.releases_kv_cache else size
            seconds = _MIN_DEVICE_LOAD_SECONDS + facts.weight_bytes / _MAX_IMPORT_BYTES_PER_SECOND
            paging = Paging(
                device=f"{device} {placement.hardware}",
                model=fingerprint,
                committed_bytes=committed,
                min_load_seconds=seconds,
            )
        profile = replace(
            _profile(spec),
            on_cpu=device == "CPU",
            pool=pool,
            resident_bytes=min(size, budgets[pool]),
            parked_bytes=sizing.PARKED_BYTES if can_park else None,
            paging=paging,
            needs_free_device=self.policy.park_devices and device != "CPU" and not paging,
            spill_bytes=0 if paging else facts.weight_bytes - mapped_bytes,
            mapped_bytes=mapped_bytes,
            needs_compiling=load.uses_compile_cache and keys.compiled not in disk.compiled,
            load_seconds=_load_seconds(facts, measured),
            max_running=spec.tuning.max_sequences if actual.capabilities.batches else 1,
        )
        return WorkerPlan(
            facts=facts,
            fingerprint=fingerprint,
            load=msgspec.structs.replace(
                load,
                kv_tokens=kv_tokens,
                sliding_tokens=footprint.sliding_tokens,
                fallback_kv_tokens=footprint.unshrunk_tokens(kv_tokens),
                state_rows=footprint.state_rows,
            ),
            storage=keys,
            profile=profile,
            chosen_engine=choice,
            uses_shared_worker=uses_shared_worker,
        )

    def plan_command(self, spec: WorkerSpec, launch: Launch, budget: int, disk: DiskFacts) -> Plan:
        fingerprint = fingerprint_of(launch, spec.upstream)
        measured = self.measurements.get(fingerprint)
        if launch.memory is not None and launch.memory > budget:
            raise sizing.never_fits(launch.memory, sizing.Capacity(budget))
        size = measured.private_bytes if measured else disk.named_bytes
        profile = replace(
            _profile(spec),
            resident_bytes=min(size, budget) if launch.memory is None else launch.memory,
            load_seconds=measured.load_seconds if measured else 10,
            may_load_unrequested=False,
            needs_free_device=self.policy.park_devices,
            max_running=self.policy.max_queue,
            address=spec.upstream.url if spec.upstream else None,
        )
        return Plan(fingerprint=fingerprint, profile=profile)

    def _can_park(self, spec: WorkerSpec, placement: Placement) -> bool:
        # A handler may start threads, and none may run during a spill.
        if not self.policy.parking or spec.handler:
            return False
        if placement.name == "CPU":
            return not self.machine.parking_problem
        return self.policy.park_devices and placement.name == placement.main.name

    def _tuning(
        self, spec: WorkerSpec, facts: ModelFacts, draft: ModelFacts | None
    ) -> TextEngineOptions:
        device = spec.tuning.draft_device
        if device:
            device = place(self.machine, replace(spec, device=device), "text").name
        path = str(draft.folder) if draft else None
        takes_adapters = spec.tuning.takes_adapters and facts.takes_adapters
        return msgspec.structs.replace(
            spec.tuning, draft_path=path, draft_device=device, takes_adapters=takes_adapters
        )


def _classifier_options(facts: ModelFacts) -> ClassifierOptions | None:
    if not (classifier := facts.classifier):
        return None
    return ClassifierOptions(
        label_count=len(classifier.labels),
        pad_id=classifier.pad_id,
        image_processor_folder=str(facts.folder) if classifier.takes_images else None,
    )


def _conversations_key(
    load: Load, spec: WorkerSpec, placement: Placement, identity: FileIdentity
) -> str:
    """Conversations are filed under what was configured, not what was chosen for the device.

    Speculation, a handler and inputs for adapters change no KV value, and the kernels only round it
    in another way. The engines' names are those in users' stored keys.
    """
    device = placement.replaces or placement.name
    tuning = msgspec.structs.replace(
        spec.tuning, speculation=True, prompt_lookup=False, draft_path=None, draft_device=None
    )
    tuning = msgspec.structs.replace(tuning, takes_adapters=False)
    properties = configured_properties(spec, device)
    filed = msgspec.structs.replace(
        load, engine="stateful", device=device, tuning=tuning, properties=properties, handler=None
    )
    filed = msgspec.structs.replace(filed, maps_weights=False)
    fallback = None if spec.engine == "stateful" else "batched"
    return load_fingerprint(filed, spec.kv_cache, identity, fallback)


def _profile(spec: WorkerSpec) -> ModelProfile:
    return ModelProfile(
        name=spec.name,
        resident_bytes=0,
        ttl=None if spec.pin else spec.ttl,
        pinned=spec.pin or spec.coexistence.protected,
        coexistence=spec.coexistence,
    )


def _capacity(placement: Placement, load: Load, budgets: dict[str, int]) -> sizing.Capacity:
    main = placement.main
    if "MODEL_DISTRIBUTION_POLICY" in load.properties and len(placement.devices) > 1:
        pools = {device.pool for device in placement.devices}  # Its layers are shared among them.
        return sizing.Capacity(sum(budgets[pool] for pool in pools), placement.name)
    if main.shared_memory and main.shared_memory <= budgets[main.pool]:
        return sizing.Capacity(main.shared_memory, main.name)
    return sizing.Capacity(budgets[main.pool], main.name if main.own_memory else None)


def _npu_context(load: Load) -> int:
    """An NPU's context is fixed when the model is compiled."""
    prompt = load.properties.get("MAX_PROMPT_LEN", NPU_PROMPT_TOKENS)
    return int(prompt) + int(load.properties.get("MIN_RESPONSE_LEN", NPU_REPLY_TOKENS))


def _load_seconds(facts: ModelFacts, measured: Measurement | None) -> float:
    return measured.load_seconds if measured else 1 + facts.weight_bytes / _LOAD_BYTES_PER_SECOND
