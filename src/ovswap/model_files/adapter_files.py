"""Read a LoRA adapter in PEFT's format, for the front and for workers."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
PROJECTION = r"__module\.([\w.]+\.\d+\.[\w.]+)/[\w:]+/MatMul"
"""The name of a layer's linear module in an exported graph. The group is the module's path."""

_TENSOR = re.compile(r"base_model\.model\.(.+\.\d+\..+)\.lora_([AB])\.weight")
_ELEMENT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication"),
    *("arrow_config", "kasa_config"),
)
_PLAIN_INITS = ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
"""The other initializations, such as PiSSA and LoftQ, change the base's weights too."""
_MAX_HEADER = 16 << 20
_MERGE = "merge it into its base with PEFT's merge_and_unload(), and serve that"


class StoredMatrix(NamedTuple):
    dtype: str
    shape: tuple[int, int]
    offset: int


class LowRankUpdate(NamedTuple):
    """A module's output gains `scale * up @ down @ input`."""

    down: StoredMatrix
    up: StoredMatrix
    scale: float


class AdapterFiles(NamedTuple):
    stamp: str
    base_name: str
    updates: dict[str, LowRankUpdate]
    chat_templates: Mapping[str, str] = {}
    special_tokens: Mapping[str, str] = {}


def stamp_of(folder: Path) -> str:
    """Changes whenever the adapter does."""
    files = [(folder / name).stat() for name in (CONFIG_FILE, WEIGHTS_FILE)]
    state = str(folder), [(each.st_size, each.st_mtime_ns) for each in files]
    return hashlib.sha256(repr(state).encode()).hexdigest()[:32]


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Opens no other file. Raises OSError, or ValueError if the adapter cannot be served."""
    if not (folder / WEIGHTS_FILE).exists() and (folder / "adapter_model.bin").exists():
        raise ValueError("its weights are a pickle; save it again with safe_serialization=True")
    try:
        config: dict[str, Any] = json.loads((folder / CONFIG_FILE).read_bytes())
        kind = config.get("peft_type")
    except (ValueError, AttributeError) as error:
        raise ValueError(f"{CONFIG_FILE} is not a JSON object: {error}") from None
    if variant := (kind or "no peft_type") if kind != "LORA" else _variant_of(config):
        raise ValueError(f"only plain LoRA is supported, and it has {variant}; {_MERGE}")
    return config


def read_adapter(folder: Path) -> AdapterFiles:
    """Reads no weights. Raises OSError, or ValueError with the cause."""
    config, stamp = read_adapter_config(folder), stamp_of(folder)
    pairs: dict[str, dict[str, StoredMatrix]] = {}
    for name, matrix in read_header(folder / WEIGHTS_FILE).items():
        if not (match := _TENSOR.fullmatch(name)) or len(matrix.shape) != 2:
            raise ValueError(f"it changes {name}, which is no layer's projection; {_MERGE}")
        pairs.setdefault(match[1], {})[match[2]] = matrix
    if not pairs:
        raise ValueError(f"{WEIGHTS_FILE} holds no weights")
    updates = {module: _update(module, pair, config) for module, pair in pairs.items()}
    return AdapterFiles(stamp, str(config.get("base_model_name_or_path") or ""), updates)


def _variant_of(config: dict[str, Any]) -> str | None:
    if (init := str(config.get("init_lora_weights"))).lower() not in _PLAIN_INITS:
        return f"init_lora_weights: {init}"
    return next((name for name in _VARIANTS if config.get(name)), None)


def read_header(file: Path) -> dict[str, StoredMatrix]:
    """Parsed by hand, since the safetensors library would bring NumPy into the front."""
    try:
        with file.open("rb") as content:
            length = int.from_bytes(content.read(8), "little")
            header = json.loads(content.read(min(length, _MAX_HEADER)))
        matrices = {
            name: StoredMatrix(each["dtype"], tuple(each["shape"]), 8 + length + start)
            for name, each in header.items()
            if name != "__metadata__"
            for start, _ in [each["data_offsets"]]
        }
        ends = [m.offset + math.prod(m.shape) * _ELEMENT_BYTES[m.dtype] for m in matrices.values()]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{file.name} is damaged, or holds no floating-point tensors") from None
    if (needed := max(ends, default=0)) > (size := file.stat().st_size):
        raise ValueError(f"{file.name} is cut short: it has {size:,} of {needed:,} bytes")
    return matrices


def _update(module: str, pair: dict[str, StoredMatrix], config: dict[str, Any]) -> LowRankUpdate:
    if len(pair) < 2 or not 0 < pair["A"].shape[0] == pair["B"].shape[1]:
        raise ValueError(f"the two matrices of {module} do not belong together")
    rank = pair["A"].shape[0]
    try:
        patterns = config.get("alpha_pattern") or {}
        own = (alpha for key, alpha in patterns.items() if re.match(rf"(.*\.)?({key})$", module))
        alpha = float(next(own, config.get("lora_alpha", 8)))
    except (TypeError, AttributeError, re.error) as error:
        raise ValueError(f"{CONFIG_FILE} has no usable lora_alpha: {error}") from None
    divisor = math.sqrt(rank) if config.get("use_rslora") else rank
    return LowRankUpdate(pair["A"], pair["B"], alpha / divisor)
