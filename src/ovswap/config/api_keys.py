"""Read API keys, and refuse the mistakes that would leave a server without them."""

import re
from collections.abc import Iterator
from pathlib import Path

from ovswap.config.spec import Policy
from ovswap.config.text_files import read_text
from ovswap.config.values import Value, suggestion
from ovswap.errors import ConfigError

_SETTINGS = ("apiKeys", "adminKeys")


def read_key_file(path: Path) -> tuple[str, ...]:
    """One key a line."""
    keys = tuple(line.strip() for line in read_text(path).splitlines() if line.strip())
    if not keys:
        raise ConfigError(f"{path} holds no API key")
    return keys


def check_keys_in_place(document: Value) -> None:
    """Refuse a misspelt or misplaced key setting. A mere warning would leave the server open."""
    for name, value in document.entries().items():
        if name not in _SETTINGS and (hint := suggestion(name, _SETTINGS)):
            raise value.error(f"unknown key{hint}")
        for nested_name, nested in _settings_within(value):
            if re.fullmatch(r"(?i)(api|admin)[-_ ]?keys", nested_name):
                raise nested.error("belongs at the top level, with no indentation")


def check_keys_kept(running: Policy, reloaded: Policy) -> None:
    """Refuse a reload that drops or truncates keys, as reading a half-written file would."""
    old, new = ({*each.api_keys, *each.admin_keys} for each in (running, reloaded))
    if old and not new:
        raise ConfigError("the config has lost its apiKeys; to serve without keys, restart")
    if any(whole.startswith(part) for whole in old - new for part in new - old):
        raise ConfigError("one of the apiKeys has been cut short; if that is meant, restart")


def _settings_within(value: Value) -> Iterator[tuple[str, Value]]:
    if isinstance(value.content, dict):
        for name, nested in value.content.items():
            yield name, nested
            yield from _settings_within(nested)
