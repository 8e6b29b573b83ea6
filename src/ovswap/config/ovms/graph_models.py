"""Turn a graph's options into a `ServedName`."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import get_args

from ovswap.config.ovms.graph_files import GRAPH_FILE, Graph, read_graph
from ovswap.config.spec import RequestOptions, ServedName, WorkerOptions, WorkerSpec
from ovswap.config.text_files import resolve_path
from ovswap.config.values import Section, Value, wrap
from ovswap.errors import ConfigError
from ovswap.protocol.base import Property, Task
from ovswap.protocol.loading import Pooling, TextEngineOptions

_OLD_PROPERTIES = {
    "CPU_THROUGHPUT_STREAMS": "NUM_STREAMS",
    "GPU_THROUGHPUT_STREAMS": "NUM_STREAMS",
    "CPU_THREADS_NUM": "INFERENCE_NUM_THREADS",
}


def find_graph(base: Path, graph_path: str = GRAPH_FILE) -> Path | None:
    candidates = resolve_path(graph_path, base), base / "1" / GRAPH_FILE
    return next((file for file in candidates if file.is_file()), None)


def model_from_graph_file(name: str, base: Path, file: Path, warnings: list[str]) -> ServedName:
    try:
        return model_from_graph(name, base, read_graph(file, warnings), warnings)
    except ConfigError as error:
        return ServedName.unusable(name, str(error), base)


def model_from_graph(name: str, base: Path, graph: Graph, warnings: list[str]) -> ServedName:
    """Relative paths start from the model's `base`, wherever the graph's file is."""
    options = Section(graph.options, warnings)
    devices = options.read(graph.calculator.device_field, Value.text, "").split()
    device = devices[len(devices) // 2] if devices else None
    if len(set(devices)) > 1:
        warnings.append(f"{graph.options.place}: every stage will run on {device}")
    worker = WorkerSpec(
        name=name,
        path=resolve_path(options.require("models_path").text(), base),
        task=graph.calculator.task,
        device=device,
        properties=read_plugin_config(options),
    )
    return _READERS[graph.calculator.task](ServedName.of(worker), options, base)


def read_plugin_config(section: Section) -> dict[str, Property]:
    if (value := section.get("plugin_config")) is None:
        return {}
    if isinstance(value.content, str):
        parsed = value.parsed(lambda text: json.loads(text.strip() or "{}"))
        value = wrap(parsed, value.file, value.key, value.line)
    properties: dict[str, Property] = {}
    for key, entry in value.entries().items():
        if key == "DEVICE_PROPERTIES":  # A model has one device, so nesting by device adds nothing.
            for nested in entry.entries().values():
                properties |= nested.properties()
        else:
            properties |= replace(value, content={key: entry}).properties()
    return {
        _OLD_PROPERTIES.get(key, key): "AUTO" if str(each).endswith("THROUGHPUT_AUTO") else each
        for key, each in properties.items()
    }


def _text(model: ServedName, options: Section, base: Path) -> ServedName:
    properties = dict(model.worker.properties)
    draft = options.optional("draft_models_path", Value.text)
    both_parsers = options.optional("response_parser", Value.text)
    tool_parser = "hermes3" if both_parsers == "qwen3" else both_parsers
    pipeline = options.optional("pipeline_type", Value.text)
    if pipeline == "OMNI":
        raise options.require("pipeline_type").error("OMNI pipelines are not supported")
    if options.read("enable_tool_guided_generation", Value.flag, False):
        options.ignore("enable_tool_guided_generation")
    options.ignore("block_size", "cache_interval_multiplier", "chat_template_mode")
    options.ignore("cache_eviction_config", "sparse_attention_config", "draft_eagle3_mode")
    options.ignore("draft_cache_size", "draft_block_size", "draft_dynamic_split_fuse")
    options.ignore("draft_max_num_seqs", "draft_max_num_batched_tokens")
    tuning = TextEngineOptions(
        prefix_caching=options.read("enable_prefix_caching", Value.flag, True),
        max_sequences=options.read("max_num_seqs", Value.count, 256),
        max_batched_tokens=options.read("max_num_batched_tokens", Value.count, 256),
        split_prompts=options.read("dynamic_split_fuse", Value.flag, True),
        prompt_lookup=str(properties.pop("prompt_lookup", "")).lower() == "true",
        draft_path=str(resolve_path(draft, base)) if draft else None,
        draft_device=options.optional("draft_device", Value.text),
    )
    model = model.with_worker(
        properties=properties,
        tuning=tuning,
        engine="stateful" if pipeline in ("LM", "VLM") else "auto",
        kv_cache=options.read("cache_size", Value.integer, 0) << 30 or None,
    )
    chosen = RequestOptions(
        max_tokens=options.optional("max_tokens_limit", Value.count),
        max_beams=options.read("best_of_limit", Value.count, 20),
        tool_parser=options.read("tool_parser", Value.text, tool_parser) or None,
        reasoning_parser=options.optional("reasoning_parser", Value.text) or None,
    )
    return replace(model, options=chosen)


def _embeddings(model: ServedName, options: Section, base: Path) -> ServedName:
    pooling: Pooling | None = options.optional("pooling", lambda v: v.choice(get_args(Pooling)))
    model = model.with_worker(options=WorkerOptions(pooling=pooling, default_pooling="cls"))
    chosen = RequestOptions(
        normalize=options.read("normalize_embeddings", Value.flag, True),
        truncate=options.read("truncate", Value.flag, False),
    )
    return replace(model, options=chosen)


def _rerank(model: ServedName, options: Section, base: Path) -> ServedName:
    max_length = options.optional("max_position_embeddings", Value.count)
    model = model.with_worker(options=WorkerOptions(max_length=max_length))
    chosen = RequestOptions(max_chunks=options.read("max_allowed_chunks", Value.count, 10_000))
    return replace(model, options=chosen)


def _images(model: ServedName, options: Section, base: Path) -> ServedName:
    options.ignore("lora_adapters", "composite_lora_adapters", "num_images_per_prompt")
    sizes = [options.optional(key, _resolution) for key in ("default_resolution", "resolution")]
    guidance = options.optional("guidance_scale", Value.number)
    size = sizes[0] or sizes[1]
    model = model.with_worker(options=WorkerOptions(image_size=size, guidance=guidance))
    chosen = RequestOptions(
        max_image_size=options.read("max_resolution", _resolution, (4096, 4096)),
        max_images=options.read("max_num_images_per_prompt", Value.count, 10),
        steps=options.optional("default_num_inference_steps", Value.count),
        max_steps=options.read("max_num_inference_steps", Value.count, 100),
    )
    return replace(model, options=chosen)


def _transcription(model: ServedName, options: Section, base: Path) -> ServedName:
    words = options.read("enable_word_timestamps", Value.flag, False)
    return model.with_worker(options=WorkerOptions(word_timestamps=words))


def _speech(model: ServedName, options: Section, base: Path) -> ServedName:
    items = [Section(voice, []) for voice in options.elements("voices")]
    voices = {v.require("name").text(): resolve_path(v.require("path").text(), base) for v in items}
    slowest = options.read("speed_min", Value.number, 0.25)
    fastest = options.read("speed_max", Value.number, 4.0)
    return replace(model, options=RequestOptions(voices=voices, speed_range=(slowest, fastest)))


def _resolution(value: Value) -> tuple[int, int]:
    if not (match := re.match(r"\s*([0-9]{1,5})x([0-9]{1,5})\b", value.text())):
        raise value.error("expected a size such as 512x512")
    return int(match[1]), int(match[2])


_READERS: dict[Task, Callable[[ServedName, Section, Path], ServedName]] = {
    "text": _text,
    "embeddings": _embeddings,
    "rerank": _rerank,
    "images": _images,
    "transcription": _transcription,
    "speech": _speech,
}
