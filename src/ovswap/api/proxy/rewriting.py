"""Apply a model's configured changes to a request."""

import re
from typing import Any

from ovswap.config.spec import Rewrite

_MODEL_PART = re.compile(rb'(?i)(; *name="?model"?\r\n(?:[^\r\n]+\r\n)*\r\n)([^\r\n]*)')


def rewrite_fields(fields: dict[str, Any], rewrite: Rewrite, name: str) -> dict[str, Any]:
    """Leaves `fields` as it is, since a request may be prepared more than once."""
    for key in rewrite.remove:
        if key != "model":
            fields = _without(fields, *key.split("."))
    by_name = rewrite.overwrite_by_name.get(name, {})
    for key, value in *rewrite.overwrite.items(), *by_name.items():
        path = key.removesuffix("?").split(".")
        if path[0] != "model" and not (key.endswith("?") and _has(fields, *path)):
            fields = _with(fields, value, *path)
    return fields


def _has(holder: Any, key: str, *deeper: str) -> bool:
    value = holder.get(key) if isinstance(holder, dict) else None
    return _has(value, *deeper) if deeper else value is not None


def _without(holder: Any, key: str, *deeper: str) -> Any:
    if not isinstance(holder, dict) or key not in holder:
        return holder
    if deeper:
        return {**holder, key: _without(holder[key], *deeper)}
    return {name: value for name, value in holder.items() if name != key}


def _with(holder: Any, value: Any, key: str, *deeper: str) -> dict[str, Any]:
    holder = holder if isinstance(holder, dict) else {}
    return {**holder, key: _with(holder.get(key), value, *deeper) if deeper else value}


def name_in_form(content: bytes) -> str:
    part = _MODEL_PART.search(content)
    return part[2].decode(errors="replace") if part else ""


def rename_in_form(content: bytes, name: str) -> bytes:
    return _MODEL_PART.sub(lambda part: part[1] + name.encode(), content, count=1)
