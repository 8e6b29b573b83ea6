"""Read config.yaml."""

from pathlib import Path
from typing import get_args

from ovswap.config.names import is_hub_id
from ovswap.config.spec import Config, Conversion, ModelSpec, Policy, WeightFormat
from ovswap.config.text_files import read_text
from ovswap.config.values import Section, Value
from ovswap.config.yaml_documents import parse_yaml
from ovswap.protocol import EngineName, Property

FORMAT_VERSION = 1


def read_config(file: Path) -> Config:
    warnings: list[str] = []
    top = Section(parse_yaml(read_text(file), file), warnings)
    if (version := top.get("version")) and version.count() > FORMAT_VERSION:
        raise version.mistake(f"this ovswap reads versions up to {FORMAT_VERSION}; upgrade it")
    policy = _policy(top)
    entries: dict[str, Value] = top.read("models", Value.entries, {})
    models = tuple(_model(name, Section(entry, warnings)) for name, entry in entries.items())
    owners: dict[str, str] = {}
    for model in models:
        for alias in model.aliases:
            if owners.setdefault(alias, model.name) != model.name:
                raise entries[model.name].mistake(f"{owners[alias]} has the alias {alias!r} too")
    top.warn_of_unknown_keys()
    return Config(models=models, policy=policy, warnings=tuple(warnings))


def _policy(top: Section) -> Policy:
    usual = Policy()
    return Policy(
        memory_budget=top.optional("memoryBudget", Value.size),
        max_resident=top.optional("maxResident", Value.count),
        max_wait=top.read("maxWait", Value.seconds, usual.max_wait),
        max_queue=top.read("maxQueue", Value.count, usual.max_queue),
        disk_budget=top.read("diskBudget", Value.size, usual.disk_budget),
        parking=top.read("parking", Value.flag, usual.parking),
        prewarm=top.read("prewarm", Value.flag, usual.prewarm),
        load_timeout=top.optional("loadTimeout", Value.seconds) or usual.load_timeout,
        stall_timeout=top.optional("stallTimeout", Value.seconds) or usual.stall_timeout,
        unload_timeout=top.optional("unloadTimeout", Value.seconds) or usual.unload_timeout,
        repository=top.optional("modelRepository", Value.path),
        api_keys=top.read("apiKeys", Value.texts, ()),
    )


def _model(name: str, entry: Section) -> ModelSpec:
    source, path = entry.get("source"), entry.get("path")
    if bool(source) == bool(path):
        raise entry.value.mistake("needs either 'source' (a hub id) or 'path' (a folder)")
    if source and not is_hub_id(source.text()):
        raise source.mistake("not a hub id such as ORG/NAME; a folder goes under 'path'")
    model = ModelSpec(
        name=name,
        source=source.text() if source else None,
        path=path.path() if path else None,
        conversion=Conversion(
            weight_format=entry.optional(
                "weightFormat", lambda v: v.choice(get_args(WeightFormat))
            ),
            trust_remote_code=entry.read("trustRemoteCode", Value.flag, False),
        ),
        aliases=entry.read("aliases", Value.texts, ()),
        device=entry.optional("device", Value.text),
        engine=entry.read("engine", lambda v: v.choice(("auto", *get_args(EngineName))), "auto"),
        kv_cache=entry.optional("kvCache", Value.size),
        properties=entry.read("properties", read_properties, {}),
        ttl=entry.optional("ttl", Value.seconds) or None,
        pin=entry.read("pin", Value.flag, False),
        preload=entry.read("preload", Value.flag, False),
        concurrency_limit=entry.optional("concurrencyLimit", Value.integer) or None,
    )
    entry.warn_of_unknown_keys()
    return model


def read_properties(value: Value) -> dict[str, Property]:
    return {
        key: entry.content if isinstance(entry.content, int | float) else entry.text()
        for key, entry in value.entries().items()
    }
