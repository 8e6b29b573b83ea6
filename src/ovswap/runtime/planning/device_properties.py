"""The OpenVINO properties that a model is compiled with: its own, and what its device needs."""

from ovswap.config.spec import WorkerSpec
from ovswap.protocol.base import ENCODER_TASKS, Property
from ovswap.protocol.engines import EngineCapabilities
from ovswap.runtime.planning.placement import Placement
from ovswap.store.inspection import ModelFacts

NPU_PROMPT_TOKENS, NPU_REPLY_TOKENS = 1024, 128

_NPU_CHUNK_TOKENS = 1024
_NPU_PROPERTIES = ("MAX_PROMPT_LEN", "MIN_RESPONSE_LEN", "GENERATE_HINT", "PREFILL_HINT", "NPU")
# OpenVINO's core, GenAI and our engines read these themselves, so no device lists them.
_LIBRARY_PROPERTIES = ("CACHE_", "ENABLE_MMAP", "ATTENTION_BACKEND", "STATIC_")
# The NPU plugin refuses its prefix cache beside either of these.
_NPU_OTHER_CACHES = ("NPUW_LLM_ENABLE_BLOCK_BASED_KV_CACHE", "NPUW_LLM_ENABLE_CONTINUOUS_PREFILL")


def configured_properties(spec: WorkerSpec, device: str) -> dict[str, Property]:
    """Other devices refuse an NPU's properties, and --device can move a model off an NPU."""
    return {
        name: value
        for name, value in spec.properties.items()
        if device == "NPU" or not name.startswith(_NPU_PROPERTIES)
    }


def properties_for(
    spec: WorkerSpec, facts: ModelFacts, placement: Placement, engine: EngineCapabilities
) -> dict[str, Property]:
    properties = configured_properties(spec, placement.name)
    if placement.replaces:
        # OpenVINO's AUTO passes on only those that the device knows, and a device refuses others.
        properties = {
            name: value
            for name, value in properties.items()
            if name in placement.main.properties
            or name.startswith(_LIBRARY_PROPERTIES + _NPU_PROPERTIES)
        }
    if placement.name == "CPU" and not engine.imports_cpu_blobs:
        # The CPU plugin would import these blobs wrongly, or fail and rewrite one at every load.
        properties.pop("CACHE_DIR", None)
    if facts.classifier and placement.name == "CPU" and "EXECUTION_MODE_HINT" not in properties:
        # In bf16, which newer CPUs default to, an unsure model's scores move by up to 0.04.
        properties.setdefault("INFERENCE_PRECISION_HINT", "f32")
    if placement.main.kind == "GPU" and facts.task == "text":
        if facts.short_rope_length and not engine.follows_long_rope:
            # LongRoPE's angles need f32, and only our own engines can widen just those.
            properties.setdefault("INFERENCE_PRECISION_HINT", "f32")
        # Left alone, the plugin gives int4 weights a 4-bit KV cache, which changes the output.
        properties.setdefault("KV_CACHE_PRECISION", placement.main.precision_with(properties))
    if facts.voice:
        # In 16 bits, Piper's durations overflow and Kokoro's sound changes.
        properties.setdefault("INFERENCE_PRECISION_HINT", "f32")
        # The plugin would keep about 10 MB for each length of sentence.
        properties.setdefault("CPU_RUNTIME_CACHE_CAPACITY", 0)
    if placement.name == "NPU":
        properties |= _npu_properties(spec, facts, properties)
    return properties


def _npu_properties(
    spec: WorkerSpec, facts: ModelFacts, given: dict[str, Property]
) -> dict[str, Property]:
    """An NPU compiles for fixed shapes. The engines take the shapes out of the properties."""
    options = spec.options
    if facts.task in ENCODER_TASKS:
        length = int(given.get("MAX_PROMPT_LEN") or options.max_length or NPU_PROMPT_TOKENS)
        return {"MAX_PROMPT_LEN": min(length, facts.context_length)}
    if facts.task == "images":
        width, height = options.image_size or (0, 0)  # The engine knows the model's own size.
        guidance = {} if options.guidance is None else {"STATIC_GUIDANCE": options.guidance}
        return {"STATIC_WIDTH": width, "STATIC_HEIGHT": height, **guidance, **given}
    # The cache is keyed by token ids, which do not tell one picture from another.
    is_plain_text = facts.task == "text" and not (facts.vision or spec.draft)
    # It works only where prefill takes several chunks, and is emptied for each other client.
    chunk = int(given.get("NPUW_LLM_PREFILL_CHUNK_SIZE", _NPU_CHUNK_TOKENS))
    is_useful = is_plain_text and int(given.get("MAX_PROMPT_LEN", NPU_PROMPT_TOKENS)) > chunk
    if is_useful and spec.tuning.prefix_caching and given.keys().isdisjoint(_NPU_OTHER_CACHES):
        return {"NPUW_LLM_ENABLE_PREFIX_CACHING": "YES", **given}
    return {}
