"""Fill in ${name} throughout a document."""

import re
from collections.abc import Mapping
from dataclasses import replace

from ovswap.config.command_lines import without_comments
from ovswap.config.spec import PROCESS_ID
from ovswap.config.values import Value, suggestion

MAX_CHARACTERS = 1 << 20

_REFERENCE = re.compile(r"\$\{((?:env\.)?[A-Za-z0-9_-]+)\}")
_NAME = re.compile(r"[A-Za-z0-9_-]{1,63}")
_RESERVED = ("PORT", "MODEL_ID", "PID")

Macros = Mapping[str, Value]


def read_macros(value: Value | None) -> dict[str, Value]:
    macros = value.entries() if value else {}
    for name, macro in macros.items():
        if not _NAME.fullmatch(name) or name in _RESERVED:
            raise macro.error("a macro's name is letters, digits, _ and -, and not a built-in's")
        if f"${{{name}}}" in macro.text():
            raise macro.error("a macro cannot use itself")
    return macros


def expand(value: Value, macros: Macros) -> Value:
    """Last macro first, so that each sees only those before it. Unknown names are left."""
    if isinstance(value.content, list):
        return replace(value, content=[expand(each, macros) for each in value.content])
    if isinstance(value.content, dict):
        entries = {
            _expand_text(replace(each, content=key), macros).text(): expand(each, macros)
            for key, each in value.content.items()
        }
        return replace(value, content=entries)
    if isinstance(value.content, str) and value.key.endswith((".cmd", ".cmdStop")):
        value = replace(value, content=without_comments(value.content))
    return _expand_text(value, macros)


def _expand_text(value: Value, macros: Macros) -> Value:
    for name, macro in reversed(list(macros.items())):
        text, reference = value.content, f"${{{name}}}"
        if not isinstance(text, str) or "${" not in text:
            break
        if text == reference:
            value = replace(value, content=macro.content, spelling=macro.spelling)
        elif text.count(reference) * len(macro.text()) + len(text) > MAX_CHARACTERS:
            raise value.error(f"its macros make it longer than {MAX_CHARACTERS:,} characters")
        elif reference in text:
            value = replace(value, content=text.replace(reference, macro.text()))
    return value


def check_expanded(value: Value, macros: Macros) -> None:
    if isinstance(value.content, dict | list):
        for each in value.content.values() if isinstance(value.content, dict) else value.content:
            check_expanded(each, macros)
        return
    for reference in _REFERENCE.finditer(value.text()):
        name = reference[1]
        if name.startswith("env."):
            raise value.error(f"the environment variable {name[4:]} is unset or has several lines")
        if name == "PORT":
            raise value.error("${PORT} can be used only in a model whose cmd uses it")
        if name in macros:
            raise value.error(f"the macro {name} has to be defined before the one that uses it")
        if not (reference[0] == PROCESS_ID and value.key.endswith(".cmdStop")):
            raise value.error(f"unknown macro {reference[0]}{suggestion(name, macros)}")
