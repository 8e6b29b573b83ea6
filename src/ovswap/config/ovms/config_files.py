"""Read config.json."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ovswap.config.ovms.classic_models import CLASSIC_KEYS, classic_model
from ovswap.config.ovms.graph_files import GRAPH_FILE
from ovswap.config.ovms.graph_models import find_graph, model_from_graph_file
from ovswap.config.spec import Coexistence, Config, ServedName
from ovswap.config.text_files import read_text, resolve_path
from ovswap.config.values import Section, Value, wrap
from ovswap.errors import ConfigError

LISTS = ("model_config_list", "mediapipe_config_list")

_CLOUD_PATH = re.compile(r"(s3|gs|az|azfs|azure)://")
_ALWAYS_LOADED = "permanent"


def parse_json(file: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_text(file))
    except json.JSONDecodeError as error:
        hint = "; write a path's backslashes twice, or as /" if "escape" in error.msg else ""
        if re.match(r"[/#`]|,?\s*[]}]", error.doc[error.pos :]):
            hint = "; JSON allows no comments, code fences or trailing commas"
        raise ConfigError(f"{file}, line {error.lineno}: {error.msg}{hint}") from None
    except (RecursionError, ValueError) as error:
        raise ConfigError(f"{file} is not usable JSON: {error}") from None
    if not isinstance(document, dict) or not document.keys() & LISTS:
        raise ConfigError(f"{file} has no model_config_list")
    return document


def read_ovms_config(file: Path, idle_timeout: float = 0) -> Config:
    top = Section(wrap(parse_json(file), file), [])
    idle_timeout = top.read("idle_unload_timeout_seconds", Value.seconds, idle_timeout)
    files, models, groups = [file], dict[str, ServedName](), dict[str, str]()
    for entry, is_graph in _entries(top):
        name = entry.require("name").text()
        if not name.strip():
            raise entry.require("name").error("is empty")
        if name in models:
            top.warnings.append(f"{entry.value.place}: {name} is listed twice; the first counts")
            continue
        groups[name] = entry.read("group_name", Value.text, f"only {name}")
        ttl = entry.read("idle_unload_timeout_seconds", Value.seconds, idle_timeout)
        models[name] = _model(name, entry, is_graph, files).with_worker(ttl=ttl or None)
        entry.warn_of_unknown_keys()
    for pipeline in top.elements("pipeline_config_list"):
        name = Section(pipeline, []).require("name").text()
        models.setdefault(name, ServedName.unusable(name, "DAG pipelines are not supported"))
    top.ignore("monitoring", "custom_node_library_config_list", "custom_loader_config_list")
    top.warn_of_unknown_keys()
    scheduled = tuple(_scheduled(m, groups, swapping=bool(idle_timeout)) for m in models.values())
    return Config(models=scheduled, warnings=tuple(dict.fromkeys(top.warnings)), files=tuple(files))


def _entries(top: Section) -> Iterator[tuple[Section, bool]]:
    for wrapper in top.elements("model_config_list"):
        yield Section(Section(wrapper, []).require("config"), top.warnings), False
    for entry in top.elements("mediapipe_config_list"):
        yield Section(entry, top.warnings), True


def _model(name: str, entry: Section, is_graph: bool, files: list[Path]) -> ServedName:
    location = entry.read("base_path", Value.text, name)
    graph_path = entry.read("graph_path", Value.text, GRAPH_FILE)
    base = resolve_path(location, entry.value.file.parent)
    files.append(resolve_path(graph_path, base))
    entry.ignore("subconfig", "allow_cache")
    stated = [value for value in map(entry.get, CLASSIC_KEYS) if value]
    if entry.get("custom_loader_options"):
        return ServedName.unusable(name, "custom loaders are not supported")
    if _CLOUD_PATH.match(location):
        return ServedName.unusable(name, f"cloud paths are not supported; download {location}")
    if graph := find_graph(base, graph_path):
        files.append(graph)
        entry.warnings += [f"{value.place}: has no effect on a graph" for value in stated]
        return model_from_graph_file(name, base, graph, entry.warnings)
    if is_graph:
        return ServedName.unusable(name, f"{files[-1]} does not exist", base)
    return classic_model(name, base, entry)


def _scheduled(model: ServedName, groups: dict[str, str], *, swapping: bool) -> ServedName:
    """With an idle timeout, one group is in memory at a time. Without, all are if they fit."""
    group = groups.get(model.name)
    if not swapping:
        return replace(model, preload="if it fits")
    if group == _ALWAYS_LOADED:
        return model.with_worker(pin=True)
    others = (name for name, other in groups.items() if other not in (group, _ALWAYS_LOADED))
    return model.with_worker(coexistence=Coexistence(conflicts_with=frozenset(others)))
