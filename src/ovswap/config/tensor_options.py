"""The keys of a tensor model, in OVMS's notation."""

import json
import re
from collections.abc import Callable
from dataclasses import replace

from ovswap.config.spec import VersionPolicy, WorkerSpec
from ovswap.config.values import Section, Value, wrap
from ovswap.protocol.tensors import EVERY_INPUT, TensorOptions

OVMS_KEYS = {
    "shape": "shape",
    "batch": "batch_size",
    "layout": "layout",
    "requests": "nireq",
    "versions": "model_version_policy",
    "mean": "mean",
    "scale": "scale",
    "colours": "color_format",
    "datatypes": "precision",
}
OWN_KEYS = OVMS_KEYS | {"batch": "batchSize", "versions": "versions", "colours": "colorFormat"}

_SIZE = re.compile(r"-1|\?|([0-9]{1,9})(?::([0-9]{1,9}))?")
_LAYOUT_SIDE = r"(?:[A-Z?]|\.\.\.)+"
_DATATYPES = [
    *("BF16", "FP16", "FP32", "FP64"),
    *(f"{kind}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)),
]


def with_tensor_keys(model: WorkerSpec, entry: Section, keys: dict[str, str]) -> WorkerSpec:
    old = model.tensors
    options = TensorOptions(
        shapes=entry.read(keys["shape"], lambda v: _by_name(v, _shape), old.shapes),
        batch=entry.read(keys["batch"], _batch, old.batch),
        layouts=entry.read(keys["layout"], lambda v: _by_name(v, _layout), old.layouts),
        requests=entry.read(keys["requests"], _requests, old.requests),
        mean=entry.read(keys["mean"], _numbers, old.mean),
        scale=entry.read(keys["scale"], _numbers, old.scale),
        # OVMS writes the client's side second for colours, and first for precisions.
        colours=entry.read(keys["colours"], lambda v: _pair(v, ["RGB", "BGR"])[::-1], old.colours),
        datatypes=entry.read(keys["datatypes"], lambda v: _pair(v, _DATATYPES), old.datatypes),
    )
    versions = entry.read(keys["versions"], _version_policy, model.versions)
    return replace(model, tensors=options, versions=versions)


def _as_mapping(value: Value) -> Value:
    """A command line gives a mapping as JSON text."""
    if isinstance(value.content, str) and value.content.lstrip().startswith("{"):
        return wrap(value.parsed(json.loads), value.file, value.key, value.line)
    return value


def _by_name(value: Value, read: Callable[[Value], str]) -> dict[str, str]:
    value = _as_mapping(value)
    if isinstance(value.content, dict):
        return {name: read(each) for name, each in value.content.items()}
    return {EVERY_INPUT: read(value)}


def _items(value: Value) -> list[str]:
    if isinstance(value.content, list):
        return [each.text().strip() for each in value.content]
    return [each.strip() for each in value.text().strip().strip("()[]").split(",") if each.strip()]


def _shape(value: Value) -> str:
    items = _items(value)
    if [item.lower() for item in items] == ["auto"]:
        return "auto"
    return f"[{','.join(_size(value, item) for item in items)}]"


def _size(value: Value, text: str) -> str:
    match = _SIZE.fullmatch(text)
    if not match or (match[2] and int(match[1]) > int(match[2])):
        raise value.error(f"{text!r} is not a size such as 224, -1 or 200:500")
    return text.replace(":", "..") if match[1] else "?"


def _batch(value: Value) -> str | None:
    text = value.text().strip().lower()
    return None if text == "0" else text if text == "auto" else _size(value, text)


def _requests(value: Value) -> int:
    if value.integer() > 1024:
        raise value.error("must be at most 1024")
    return value.integer()


def _layout(value: Value) -> str:
    text = value.text().strip().upper()
    if not re.fullmatch(f"{_LAYOUT_SIDE}(:{_LAYOUT_SIDE})?", text):
        raise value.error(f"{value.text()!r} is not a layout such as NCHW or NHWC:NCHW")
    return text


def _numbers(value: Value) -> tuple[float, ...]:
    return tuple(replace(value, content=item).number() for item in _items(value))


def _pair(value: Value, known: list[str]) -> tuple[str, str]:
    first, _, second = value.text().partition(":")
    first, second = (replace(value, content=x).choice(known) for x in (first, second or first))
    return first, second


def _version_policy(value: Value) -> VersionPolicy:
    value = _as_mapping(value)
    if len(value.entries()) != 1 or not value.entries().keys() & {"latest", "specific", "all"}:
        raise value.error("expected one of 'latest', 'specific' and 'all'")
    ((kind, settings),) = value.entries().items()
    section = Section(settings, [])
    if kind == "specific":
        numbers = tuple(each.count() for each in section.require("versions").elements())
        if not numbers:
            raise settings.error("lists no versions")
        return VersionPolicy(specific=numbers)
    return VersionPolicy(section.read("num_versions", Value.count, 1) if kind == "latest" else None)
