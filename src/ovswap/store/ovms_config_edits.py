"""Add to and remove from config.json, keeping whatever else it holds."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from ovswap.config.ovms.config_files import LISTS, parse_json
from ovswap.errors import ConfigError
from ovswap.store.files import write_atomically


def add_entry(file: Path, entry: dict[str, Any]) -> None:
    with _editing(file, create=True) as document:
        if any(_name(each) == entry["name"] for key in LISTS for each in document.get(key, ())):
            raise ConfigError(f"{file} already has a model named {entry['name']}")
        document.setdefault("model_config_list", []).append({"config": entry})


def remove_entry(file: Path, name: str) -> None:
    with _editing(file, create=False) as document:
        holders = [key for key in LISTS if name in map(_name, document.get(key, ()))]
        if not holders:
            raise ConfigError(f"{file} has no model named {name}")
        for key in holders:
            document[key] = [each for each in document[key] if _name(each) != name]


@contextlib.contextmanager
def _editing(file: Path, *, create: bool) -> Iterator[dict[str, Any]]:
    file = file.resolve()
    try:
        if create:
            file.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(file.with_name(f".{file.name}.lock")):
            document = {} if create and not file.exists() else parse_json(file)
            if not all(isinstance(document.get(key, []), list) for key in LISTS):
                raise ConfigError(f"{file}: the models should be in a list")
            yield document
            write_atomically(file, json.dumps(document, indent=4, ensure_ascii=False) + "\n")
    except OSError as error:
        raise ConfigError(f"cannot change {file}: {error.strerror}") from error


def _name(entry: Any) -> Any:
    inner = entry.get("config", entry) if isinstance(entry, dict) else None
    return inner.get("name") if isinstance(inner, dict) else None
