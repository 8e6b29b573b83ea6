"""Read config.yaml."""

import itertools
from dataclasses import replace
from pathlib import Path

from ovswap.config.api_keys import check_keys_in_place
from ovswap.config.native.coexistence import read_coexistence
from ovswap.config.native.documents import files_in, read_documents
from ovswap.config.native.entries import EntryContext, read_derived, read_entry
from ovswap.config.native.macros import Macros, check_expanded, expand, read_macros
from ovswap.config.native.sharing import fit_workers_to_names, share_equal_workers
from ovswap.config.native.upstreams import read_peers
from ovswap.config.spec import Coexistence, Config, Policy, ServedName
from ovswap.config.values import Section, Value, suggestion

FORMAT_VERSION = 1

_NO_EFFECT = (
    *("logTimeFormat", "logRequests", "metricsMaxInMemory", "captureBuffer", "store"),
    *("performance", "ui", "upstream", "profiles", "selectors"),
)
_MIN_READY_TIMEOUT = 15


def read_yaml_config(file: Path | None, folder: Path | None = None) -> Config:
    """The folder's files are merged in after the file."""
    files = [*filter(None, [file]), *(files_in(folder) if folder else ())]
    raw = read_documents(files)
    check_keys_in_place(raw)
    macros = read_macros(raw.entries().get("macros"))
    expanded = {
        key: value if key in ("models", "macros") else expand(value, macros)
        for key, value in raw.entries().items()
    }
    top = Section(replace(raw, content=expanded), [])
    top.get("macros")
    if (version := top.get("version")) and version.count() > FORMAT_VERSION:
        raise version.error(f"this ovswap reads versions up to {FORMAT_VERSION}; upgrade it")
    for key in "apiKeys", "adminKeys", "peers", "modelRepository", "hooks":
        if value := top.get(key):
            check_expanded(value, macros)
    policy = _policy(top)
    models = _with_preloads(_models(top, macros, policy, files), top)
    if top.read("shareWorkers", Value.flag, True):
        models = share_equal_workers(models)
    models = fit_workers_to_names(models)
    models += read_peers(top, [name for m in models for name in (m.name, *m.aliases)])
    top.ignore(*_NO_EFFECT)
    top.warn_of_unknown_keys()
    return Config(
        models=tuple(models),
        policy=policy,
        warnings=tuple(dict.fromkeys(top.warnings)),
        files=(*files, *filter(None, [folder])),
    )


def _policy(top: Section) -> Policy:
    default = Policy()
    levels = ("debug", "info", "warn", "warning", "error")
    outputs = ("proxy", "upstream", "both", "none")
    for key in *top.elements("apiKeys"), *top.elements("adminKeys"):
        if not key.text() or " " in key.text():
            raise key.error("a key cannot be empty or hold spaces")
    return Policy(
        memory_budget=top.optional("memoryBudget", Value.size),
        max_resident=top.optional("maxResident", Value.count),
        max_wait=top.read("maxWait", Value.seconds, default.max_wait),
        max_queue=top.read("maxQueue", Value.count, default.max_queue),
        max_body_size=min(top.read("maxBodySize", Value.size, default.max_body_size), 2 << 30),
        disk_budget=top.read("diskBudget", Value.size, default.disk_budget),
        parking=top.read("parking", Value.flag, default.parking),
        park_devices=top.read("parkDevices", Value.flag, default.park_devices),
        prewarm=top.read("prewarm", Value.flag, default.prewarm),
        load_ahead=top.read("loadAhead", Value.flag, default.load_ahead),
        load_timeout=top.optional("loadTimeout", Value.seconds) or default.load_timeout,
        stall_timeout=top.optional("stallTimeout", Value.seconds) or default.stall_timeout,
        unload_timeout=top.optional("unloadTimeout", Value.seconds) or default.unload_timeout,
        conversation_ttl=top.read("conversationTTL", Value.seconds, default.conversation_ttl),
        repository=top.optional("modelRepository", Value.path),
        api_keys=top.texts("apiKeys"),
        admin_keys=top.texts("adminKeys"),
        allowed_origins=top.texts("allowedOrigins"),
        allowed_hosts=top.texts("allowedHosts"),
        record_prompts=top.read("recordPrompts", Value.flag, False),
        media_domains=top.texts("allowedMediaDomains"),
        media_folders=tuple(map(Value.path, top.elements("allowedMediaFolders"))),
        list_aliases=top.read("includeAliasesInList", Value.flag, False),
        log_level=top.read("logLevel", lambda value: value.choice(levels), default.log_level),
        log_model_output=top.optional("logToStdout", lambda v: v.choice(outputs)) in outputs[1:3],
    )


def _models(top: Section, macros: Macros, policy: Policy, files: list[Path]) -> list[ServedName]:
    context = EntryContext(
        ttl=top.read("globalTTL", Value.seconds, 0.0),
        announce_loading=top.read("sendLoadingState", Value.flag, False),
        ready_timeout=max(_MIN_READY_TIMEOUT, top.read("healthCheckTimeout", Value.seconds, 120.0)),
        repository=policy.repository,
        files=files,
    )
    entries = top.entries("models")
    ports = itertools.count(top.read("startPort", Value.count, 5800))
    models: dict[str, ServedName] = {}
    owners: dict[str, str] = {}
    # Ports are handed out by name, and an entry's base has to be read before it.
    for name in sorted(entries, key=lambda name: ("base" in entries[name].entries(), name)):
        value = entries[name]
        keys = dict(value.entries())
        entry_macros = read_macros(keys.pop("macros", None))
        entry_macros = {"MODEL_ID": replace(value, content=name), **macros, **entry_macros}
        value = expand(replace(value, content=keys), entry_macros)
        command = value.entries().get("cmd")
        port = next(ports) if command and "${PORT}" in command.text() else None
        if port:
            value = expand(value, {"PORT": replace(value, content=port)})
        check_expanded(value, entry_macros)
        entry = Section(value, top.warnings)
        if base := entry.get("base"):
            models[name] = read_derived(name, entry, _base(base, models), context)
        else:
            models[name] = read_entry(name, entry, port, context)
        for alias in models[name].aliases:
            if owners.setdefault(alias, name) != name:
                raise value.error(f"{owners[alias]} has the alias {alias!r} too")
    rules = read_coexistence(top, entries)
    pinned = {name for name, model in models.items() if model.worker.pin}
    for name in entries:
        rule = rules.get(name, Coexistence())
        rule = replace(rule, conflicts_with=rule.conflicts_with - pinned)
        models[name] = models[name].with_worker(coexistence=rule)
    return [models[name] for name in entries]


def _base(value: Value, models: dict[str, ServedName]) -> ServedName:
    bases = {name: each for name, each in models.items() if not (each.base or each.worker.upstream)}
    if value.text() not in bases:
        hint = suggestion(value.text(), bases)
        raise value.error(f"expected the name of an entry with 'source' or 'path'{hint}")
    return bases[value.text()]


def _with_preloads(models: list[ServedName], top: Section) -> list[ServedName]:
    hooks = top.section("hooks")
    on_startup = hooks.section("on_startup")
    names = {name: model.name for model in models for name in (*model.aliases, model.name)}
    wanted = set()
    for value in on_startup.elements("preload"):
        if value.text() not in names:
            top.warnings.append(f"{value.place}: no such model{suggestion(value.text(), names)}")
        wanted.add(names.get(value.text()))
    hooks.warn_of_unknown_keys()
    on_startup.warn_of_unknown_keys()
    return [replace(m, preload="always") if m.name in wanted else m for m in models]
