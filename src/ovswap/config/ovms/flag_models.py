"""The model that an OVMS command line describes."""

import json
from pathlib import Path
from typing import Any, get_args

from ovswap.config.names import is_hub_id
from ovswap.config.ovms.classic_models import classic_model
from ovswap.config.ovms.flags import GRAPH_FLAGS, PROPERTY_FLAGS, Flags
from ovswap.config.ovms.graph_files import GRAPH_FILE, Graph, graph_from_options
from ovswap.config.ovms.graph_models import (
    find_graph,
    model_from_graph,
    model_from_graph_file,
    read_plugin_config,
)
from ovswap.config.ovms.graph_schema import CALCULATORS, MESSAGES, field_names
from ovswap.config.spec import Conversion, ModelSpec, ServedName, WeightFormat
from ovswap.config.values import Value
from ovswap.protocol.base import Task

_FIELD_OF = {"normalize": "normalize_embeddings", "draft_source_model": "draft_models_path"}


def stated_task(flags: Flags) -> Task | None:
    tasks = {calculator.task_flag: calculator.task for calculator in CALCULATORS}
    return flags.optional("task", lambda value: tasks[value.choice(tasks)])


def source_of(flags: Flags) -> ModelSpec:
    source = flags.get("source_model") or flags.get("model_name") or flags.require("source_model")
    if not is_hub_id(source.text()):
        raise source.error("not a hub id such as ORG/NAME")
    if gguf := flags.get("gguf_filename"):
        raise gguf.error(f"pull a GGUF file with: ovswap pull {source.text()}:QUANTIZATION")
    weights = flags.optional("weight-format", lambda value: value.choice(get_args(WeightFormat)))
    vocoder = flags.read("vocoder", Value.text, Conversion.vocoder)
    hub_id, conversion = source.text(), Conversion(weight_format=weights, vocoder=vocoder)
    return ModelSpec(name=hub_id, source=hub_id, task=stated_task(flags), conversion=conversion)


def draft_folder(draft_id: str) -> str:
    return draft_id.replace("/", "-")


def graph_from_flags(flags: Flags, task: Task) -> Graph:
    calculator = next(each for each in CALCULATORS if each.task == task)
    fields = field_names(calculator.options)
    booleans = MESSAGES[calculator.options].get("bool", "").split()
    options: dict[str, Any] = {"models_path": "./"}
    if task == "text":
        options["enable_prefix_caching"] = True
    for flag in GRAPH_FLAGS:
        field = _FIELD_OF.get(flag, flag)
        if field in fields and (value := flags.get(flag)):
            options[field] = value.flag() if field in booleans else value.text()
    for field, spell in ("pooling", str.upper), ("draft_models_path", draft_folder):
        if field in options:
            options[field] = spell(options[field])
    if device := flags.optional("target_device", Value.text):
        options[calculator.device_field] = device
    properties = read_plugin_config(flags)
    for flag in *PROPERTY_FLAGS, "cache_dir":
        if text := flags.optional(flag, Value.text):
            properties[flag.upper()] = int(text) if text.isdecimal() else text
    if properties:
        options["plugin_config"] = json.dumps(properties, ensure_ascii=False)
    return graph_from_options(calculator, options, flags.value.file)


def single_model(flags: Flags, repository: Path, files: list[Path]) -> ServedName:
    """What `--model_path` or `--source_model` would serve."""
    source = source_of(flags) if flags.get("source_model") else None
    named = flags.get("model_name") or flags.get("source_model") or flags.require("model_name")
    name = named.text()
    base = flags.path("model_path") or repository / (source.name if source else name)
    files.append(base / GRAPH_FILE)
    task = stated_task(flags)
    if task is None and flags.value.entries().keys() & GRAPH_FLAGS:
        task = _infer_task(flags)
    if task:
        model = model_from_graph(name, base, graph_from_flags(flags, task), flags.warnings)
    elif graph := find_graph(base):
        model = model_from_graph_file(name, base, graph, flags.warnings)
        device = flags.read("target_device", Value.text, model.worker.device)
        model = model.with_worker(device=device)
    else:
        model = classic_model(name, base, flags)
    if source and not base.exists():
        return model.with_worker(path=None, source=source.source, conversion=source.conversion)
    return model


def with_cache_folder(model: ServedName, flags: Flags) -> ServedName:
    """A graph's own CACHE_DIR wins."""
    folder = flags.path("cache_dir")
    if folder is None:
        return model
    return model.with_worker(properties={"CACHE_DIR": str(folder), **model.worker.properties})


def _infer_task(flags: Flags) -> Task:
    """The task whose options include most of the given flags."""
    given = {_FIELD_OF.get(flag, flag) for flag in flags.value.entries() if flag in GRAPH_FLAGS}
    return max(CALCULATORS, key=lambda each: len(given & set(field_names(each.options)))).task
