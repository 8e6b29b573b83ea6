"""OVMS's modes that change files and exit."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from ovswap.config.ovms.classic_models import CLASSIC_KEYS
from ovswap.config.ovms.flag_models import draft_folder, graph_from_flags, source_of, stated_task
from ovswap.config.ovms.flags import Flags
from ovswap.config.ovms.graph_files import GRAPH_FILE, graph_text
from ovswap.config.text_files import resolve_path
from ovswap.config.values import Value
from ovswap.errors import ConfigError
from ovswap.store.files import write_atomically
from ovswap.store.inspection import inspect_model
from ovswap.store.ovms_config_edits import add_entry, remove_entry
from ovswap.store.repository import Repository


def pull(flags: Flags, *, keep_graph: bool = False) -> None:
    from ovswap.store import pulling

    spec, repository = source_of(flags), Repository(flags.repository())
    if spec.task:
        graph_from_flags(flags, spec.task)  # A bad option should not wait for the download.
    again = flags.has("overwrite_models")
    folder = pulling.pull(spec, repository, again=again)
    if draft_id := flags.optional("draft_source_model", Value.text):
        draft_spec = replace(spec, name=draft_id, source=draft_id, is_draft=True)
        draft = pulling.pull(draft_spec, repository, again=again)
        _copy_atomically(draft, folder / draft_folder(draft_id))
    if not (keep_graph and (folder / GRAPH_FILE).exists()):
        _write_graph(flags, folder)
    print(f"Model: {spec.name} downloaded to: {folder}")


def configure(flags: Flags) -> None:
    folder = resolve_path(flags.require("model_path").text(), Path.cwd())
    _write_graph(flags, folder)
    print(f"Graph: {GRAPH_FILE} created in: {folder}")


def add_to_config(flags: Flags) -> None:
    file = _config_file(flags, "add_to_config")
    name = flags.require("model_name").text()
    # A relative --model_path is kept as given, which makes it relative to the config.
    base = flags.read("model_path", Value.text, str(flags.repository() / name))
    entry: dict[str, Any] = {"name": name, "base_path": base}
    for key in *CLASSIC_KEYS, "group_name":
        if value := flags.get(key):
            is_json = value.text().lstrip().startswith("{") or key == "nireq"
            entry[key] = value.parsed(json.loads) if is_json else value.text()
    add_entry(file, entry)
    print(f"Config updated: {file}")


def remove_from_config(flags: Flags) -> None:
    file = _config_file(flags, "remove_from_config")
    remove_entry(file, flags.require("model_name").text())
    print(f"Config updated: {file}")


def list_models(flags: Flags) -> None:
    repository = Repository(flags.repository())
    print("Available models to be served", f"Path: {repository.root}", sep="\n")
    for model_id in repository.model_ids():
        print(model_id)


def _write_graph(flags: Flags, folder: Path) -> None:
    task = inspect_model(folder, stated_task(flags)).task
    try:
        write_atomically(folder / GRAPH_FILE, graph_text(graph_from_flags(flags, task)))
    except OSError as error:
        raise ConfigError(f"cannot write {folder / GRAPH_FILE}: {error.strerror}") from error


def _copy_atomically(source: Path, target: Path) -> None:
    if not target.exists():
        copy = target.with_name(f".{target.name}")
        shutil.copytree(source, copy, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
        copy.rename(target)


def _config_file(flags: Flags, switch: str) -> Path:
    """The file to edit. Before OVMS 2025.4, the switch itself took the file or its folder."""
    stated = flags.path("config_path")
    if flags.require(switch).text() != "true":
        stated = flags.path(switch)
    path = stated or flags.repository()
    is_folder = path.is_dir() or (stated is None or (not path.exists() and not path.suffix))
    return path / "config.json" if is_folder else path
