"""Read one or more YAML files into a single document."""

import functools
import os
import re
from dataclasses import replace
from pathlib import Path

from ovswap.config.text_files import read_text
from ovswap.config.values import Value
from ovswap.config.yaml_documents import parse_yaml
from ovswap.errors import ConfigError, EmptyConfig

_VARIABLE = re.compile(r"\$\{env\.([A-Za-z_][A-Za-z0-9_]*)\}")
_PASTED_SPACES = re.compile(r"^[ \xa0]+|(?<=[:-])\xa0+", re.MULTILINE)
_DEFINED_ONCE = {"models", "groups", "profiles", "selectors", "peers", "matrix"}


def files_in(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.suffix.lower() in (".yaml", ".yml"))
    except OSError as error:
        raise ConfigError(f"cannot read {folder}: {error.strerror}") from error


def read_documents(files: list[Path]) -> Value:
    documents = [parse_yaml(_prepared(read_text(file)), file) for file in files]
    nonempty = [document for document in documents if document.entries()]
    if not nonempty:  # An editor that is saving leaves the file like this for a moment.
        raise EmptyConfig(f"{', '.join(map(str, files)) or 'the config folder'} is empty")
    return functools.reduce(_merge, nonempty)


def _prepared(text: str) -> str:
    # Text pasted from a web page has no-break spaces in its indentation and after its colons.
    text = _PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), text)
    return _VARIABLE.sub(_variable, text)


def _variable(match: re.Match[str]) -> str:
    """An unset or multi-line variable is left as it is: an error later, unless in a comment."""
    value = os.environ.get(match[1])
    if value is None or "\n" in value or "\r" in value:
        return match[0]
    return value.replace("\\", "\\\\").replace('"', '\\"')


def _merge(first: Value, second: Value) -> Value:
    if first.content is None or second.content is None:
        return second if first.content is None else first
    if isinstance(first.content, list) and isinstance(second.content, list):
        return replace(first, content=first.content + second.content)
    if isinstance(first.content, dict) and isinstance(second.content, dict):
        entries = dict(first.content)
        for key, value in second.content.items():
            if key in entries and first.key in _DEFINED_ONCE:
                raise value.error(f"already defined in {entries[key].file}")
            entries[key] = _merge(entries[key], value) if key in entries else value
        return replace(first, content=entries)
    if first.content != second.content:
        raise second.error(f"differs from the value in {first.file}")
    return first
