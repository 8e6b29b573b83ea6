"""One entry under `models`, its macros already filled in."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import msgspec

from ovswap.config.names import is_hub_id
from ovswap.config.native.upstreams import read_rewrite, with_command
from ovswap.config.ovms.recognition import model_started_by
from ovswap.config.spec import Listing, ModelSpec, ServedName, WeightFormat, WorkerSpec
from ovswap.config.tensor_options import OWN_KEYS, with_tensor_keys
from ovswap.config.text_files import read_text
from ovswap.config.values import Section, Value
from ovswap.errors import ConfigError
from ovswap.protocol.base import Task
from ovswap.protocol.engines import EngineName
from ovswap.protocol.loading import Pooling


@dataclass(frozen=True, kw_only=True)
class EntryContext:
    """What an entry needs from the rest of the file."""

    ttl: float
    announce_loading: bool
    ready_timeout: float
    repository: Path | None
    files: list[Path]
    """Each file that an entry reads is added, so that it is watched too."""


def read_entry(name: str, entry: Section, port: int | None, context: EntryContext) -> ServedName:
    source, path, command = entry.get("source"), entry.get("path"), entry.get("cmd")
    entry.get("base")  # So that a misspelling of it gets a hint.
    if sum(map(bool, (source, path, command))) != 1:
        raise entry.value.error(
            "needs one of 'source' (a hub id), 'path' (a folder or file), 'base' or 'cmd'"
        )
    if adapter := entry.get("adapter"):
        raise adapter.error("an adapter needs 'base', the name of the entry that it adapts")
    if source and not is_hub_id(source.text()):
        raise source.error("not a hub id such as ORG/NAME; a folder goes under 'path'")
    hub_id, folder = source.text() if source else None, path.path() if path else None
    model = ServedName.of(WorkerSpec(name=name, source=hub_id, path=folder))
    if command:
        model = with_command(model, entry, port, context.ready_timeout)
        assert model.worker.launch is not None
        environment, repository = model.worker.launch.environment, context.repository
        ovms = model_started_by(command, environment, repository, entry.warnings, context.files)
        model = ovms.renamed(name) if ovms else model
    if not model.worker.launch:
        worker = with_tensor_keys(_with_engine_keys(model.worker, entry), entry, OWN_KEYS)
        model = replace(model, worker=_with_speculation(worker, entry))
        model = _with_request_keys(model, entry, context.files)
    model = _with_scheduling(_with_names(model, entry, context), entry, context)
    entry.ignore("compat", "healthCheckTimeout")
    entry.warn_of_unknown_keys()
    return model


def read_derived(name: str, entry: Section, base: ServedName, context: EntryContext) -> ServedName:
    """An entry with `base`, which starts with that entry's settings."""
    model = replace(base, name=name)
    if adapter := entry.get("adapter"):
        source, path = _hub_id_or_folder(adapter)
        own = ModelSpec(name=f"the adapter of {name}", source=source, path=path, is_adapter=True)
        model = replace(model, adapter=own)
    model = _with_names(_with_request_keys(model, entry, context.files), entry, context)
    entry.warn_of_unknown_keys(f"; the worker's settings are those of {base.name}")
    return model


def _hub_id_or_folder(value: Value) -> tuple[str | None, Path | None]:
    is_source = is_hub_id(value.text()) and not os.path.exists(value.path())
    return (value.text(), None) if is_source else (None, value.path())


def _with_request_keys(model: ServedName, entry: Section, files: list[Path]) -> ServedName:
    options = model.options
    voices = {name: value.path() for name, value in entry.entries("voices").items()}
    options = replace(
        options,
        max_tokens=entry.read("maxTokens", Value.count, options.max_tokens),
        tool_parser=entry.read("toolParser", Value.text, options.tool_parser),
        reasoning_parser=entry.read("reasoningParser", Value.text, options.reasoning_parser),
        normalize=entry.read("normalize", Value.flag, options.normalize),
        truncate=entry.read("truncate", Value.flag, options.truncate),
        prompts={**options.prompts, **entry.read("prompts", _prompts, {})},
        steps=entry.read("steps", Value.count, options.steps),
        voices={**options.voices, **voices},
    )
    return replace(
        _with_chat_template(model, entry, files),
        options=options,
        context_length=entry.read("contextLength", Value.count, model.context_length),
        system_prompt=entry.read("systemPrompt", Value.text, model.system_prompt),
        defaults={**model.defaults, **_request_defaults(entry)},
    )


def _prompts(value: Value) -> dict[str, str]:
    for prompt in value.entries().values():
        # Without quotes, YAML reads the usual `query: ` as a key, and drops a last space.
        if not isinstance(prompt.content, str):
            raise prompt.error('expected a text in quotes, such as "query: "')
    return {name: prompt.text() for name, prompt in value.entries().items()}


def _request_defaults(entry: Section) -> dict[str, Any]:
    # A chat prefers the longer name, which as a default would beat a client's `max_tokens`.
    return {
        "max_tokens" if key == "max_completion_tokens" else key: value.plain()
        for key, value in entry.entries("defaults").items()
    }


def _with_engine_keys(model: WorkerSpec, entry: Section) -> WorkerSpec:
    options = model.options
    options = replace(
        options,
        pooling=entry.read("pooling", lambda v: v.choice(get_args(Pooling)), options.pooling),
        word_timestamps=entry.read("wordTimestamps", Value.flag, options.word_timestamps),
    )
    engines: tuple[Any, ...] = ("auto", *get_args(EngineName))
    formats, old = get_args(WeightFormat), model.conversion
    conversion = replace(
        old,
        vocoder=entry.read("vocoder", Value.text, old.vocoder),
        weight_format=entry.read("weightFormat", lambda v: v.choice(formats), old.weight_format),
        trust_remote_code=entry.read("trustRemoteCode", Value.flag, False),
    )
    return replace(
        model,
        conversion=conversion,
        task=entry.read("task", lambda value: value.choice(get_args(Task)), model.task),
        options=options,
        device=entry.read("device", Value.text, model.device),
        engine=entry.read("engine", lambda value: value.choice(engines), model.engine),
        handler=entry.optional("handler", Value.path),
        kv_cache=entry.read("kvCache", Value.size, model.kv_cache),
        mapped_weights=entry.read("mappedWeights", Value.flag, model.mapped_weights),
        properties={**model.properties, **entry.section("properties").value.properties()},
    )


def _with_speculation(model: WorkerSpec, entry: Section) -> WorkerSpec:
    draft = entry.get("draftModel")
    if not entry.read("speculation", Value.flag, True):
        off = {"speculation": False, "prompt_lookup": False, "draft_path": None}
        return replace(model, tuning=msgspec.structs.replace(model.tuning, **off))
    if draft is None:
        return model
    source, path = _hub_id_or_folder(draft)
    tuning = msgspec.structs.replace(model.tuning, draft_path=str(path) if path else None)
    return replace(model, tuning=tuning, draft_source=source)


def _with_chat_template(model: ServedName, entry: Section, files: list[Path]) -> ServedName:
    """Like a missing model folder, a file that cannot be read fails its own entry alone."""
    if (value := entry.get("chatTemplate")) is None:
        return model
    if "{%" in value.text() or "{{" in value.text():
        return replace(model, problem=f"{value.place}: name a file that holds the template")
    files.append(file := value.path())
    try:
        template = read_text(file)
    except ConfigError as error:
        return replace(model, problem=f"{value.place}: {error}")
    if not template.strip():
        return replace(model, problem=f"{value.place}: {file} is empty")
    return replace(model, chat_template=template)


def _with_names(model: ServedName, entry: Section, context: EntryContext) -> ServedName:
    rewrite = read_rewrite(entry)
    if model.worker.launch:  # Its requests are only forwarded.
        fields = {f"{key}?": value for key, value in _request_defaults(entry).items()}
        rewrite = replace(rewrite, overwrite={**fields, **rewrite.overwrite})
    aliases = (*entry.texts("aliases"), *rewrite.overwrite_by_name)
    entry.ignore("capabilities")
    limit = entry.read("concurrencyLimit", Value.integer, model.concurrency_limit)
    return replace(
        model,
        aliases=tuple(alias for alias in dict.fromkeys(aliases) if alias != model.name),
        listing=Listing(
            title=entry.read("name", Value.text, ""),
            description=entry.read("description", Value.text, ""),
            hidden=entry.read("unlisted", Value.flag, False),
            metadata=entry.read("metadata", Value.plain_entries, {}),
        ),
        rewrite=rewrite,
        concurrency_limit=limit or None,
        announce_loading=entry.read("sendLoadingState", Value.flag, context.announce_loading),
    )


def _with_scheduling(model: ServedName, entry: Section, context: EntryContext) -> ServedName:
    ttl = entry.read("ttl", lambda v: context.ttl if v.text() == "-1" else v.seconds(), context.ttl)
    preload = entry.read("preload", Value.flag, False)
    return replace(model, preload="always" if preload else "never").with_worker(
        ttl=ttl or None,
        pin=entry.read("pin", Value.flag, False),
        unload_timeout=entry.optional("unloadTimeout", Value.seconds) or None,
    )
