"""Read the layers that sentence-transformers puts after a pooling, for the front and for workers.

Each has a folder of its own, which `modules.json` names, and is no part of the transformer.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ovswap.model_files.adapter_files import StoredMatrix, read_header
from ovswap.model_files.tokenizer_files import tokenizer_folder

MODULES_FILE = "modules.json"
LAYER_WEIGHTS = "model.safetensors"
PICKLED_WEIGHTS = "pytorch_model.bin"
LAYER_FOLDER = re.compile(r"[1-9]\d*_[^/]+")
"""How sentence-transformers names them, such as 2_Dense."""

_PLAIN_KINDS = ("Transformer", "Pooling", "Normalize", "Dropout", "LogitScore")
_POOLED = "sentence_embedding"


class NeedsLibrary(ValueError):
    """The layer may be sound, but only sentence-transformers itself can read or run it."""


class Module(NamedTuple):
    """An entry of `modules.json`."""

    class_name: str
    path: str

    @property
    def kind(self) -> str:
        return self.class_name.rpartition(".")[2]

    @property
    def is_layer(self) -> bool:
        return self.kind not in _PLAIN_KINDS


class Layer(NamedTuple):
    kind: str
    """Dense, LayerNorm or Normalize."""
    file: Path | None = None
    tensors: Mapping[str, StoredMatrix] = {}
    """Its `weight`, and perhaps its `bias`."""
    has_tanh: bool = False


def read_modules(folder: Path) -> list[Module]:
    file = _modules_folder(folder) / MODULES_FILE
    try:
        listed = json.loads(file.read_bytes()) if file.exists() else []
        return [Module(str(each["type"]), str(each.get("path", ""))) for each in listed]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"{file} should hold a JSON list of modules") from None


def read_layers(folder: Path, width: int = 0) -> list[Layer]:
    """The layers after the pooling, whose vectors have `width` values if that is known. A last
    Normalize is left out, since each request decides that. Raises ValueError with the cause."""
    modules = [each for each in read_modules(folder) if each.kind != "Dropout"]
    if not any(each.is_layer for each in modules):
        return []
    if [each.kind for each in modules[:2]] != ["Transformer", "Pooling"]:
        raise NeedsLibrary("it works on each token's state, and not on a pooled vector")
    while modules[-1].kind == "Normalize":
        modules.pop()
    layers = [_read_layer(_modules_folder(folder), each) for each in modules[2:]]
    for layer in filter(lambda each: each.tensors, layers):
        shape = layer.tensors["weight"].shape
        if width and shape[-1] != width:
            raise ValueError(f"{layer.file} takes {shape[-1]} values, but is given {width}")
        width = shape[0]
    return layers


def width_after(layers: list[Layer]) -> int:
    """0 if no layer has weights."""
    return next((each.tensors["weight"].shape[0] for each in layers[::-1] if each.tensors), 0)


def _modules_folder(folder: Path) -> Path:
    return folder if (folder / MODULES_FILE).exists() else tokenizer_folder(folder)


def _read_layer(folder: Path, module: Module) -> Layer:
    is_known = module.kind in ("Dense", "LayerNorm", "Normalize")
    if not (is_known and module.class_name.startswith("sentence_transformers.")):
        raise NeedsLibrary(f"only sentence-transformers can run {module.class_name}")
    if module.kind == "Normalize":
        return Layer(module.kind)
    if not LAYER_FOLDER.fullmatch(module.path) or "\\" in module.path:
        raise NeedsLibrary(f"its folder, {module.path!r}, is not named as 2_Dense is")
    file = folder / module.path / LAYER_WEIGHTS
    if not file.is_file():
        if file.with_name(PICKLED_WEIGHTS).is_file():
            raise NeedsLibrary(f"only torch can read {module.path}/{PICKLED_WEIGHTS}")
        raise ValueError(f"{file} is missing")
    if module.kind == "LayerNorm":
        return Layer(module.kind, file, _tensors(file, "norm", rank=1, has_bias=True))
    config = _read_config(file.with_name("config.json"))
    activation = str(config.get("activation_function", "torch.nn.Tanh"))
    if not re.fullmatch(r"torch\.nn\..*\b(Tanh|Identity)", activation):
        raise NeedsLibrary(f"only sentence-transformers can run {activation}")
    ends = {config.get(key) or _POOLED for key in ("module_input_name", "module_output_name")}
    if config.get("use_residual") or ends != {_POOLED}:
        raise NeedsLibrary(f"{module.path} has a residual, or does not work on the pooled vector")
    tensors = _tensors(file, "linear", rank=2, has_bias=bool(config.get("bias", True)))
    return Layer(module.kind, file, tensors, has_tanh=activation.endswith("Tanh"))


def _read_config(file: Path) -> dict[str, Any]:
    try:
        return {**json.loads(file.read_bytes())}
    except (FileNotFoundError, ValueError, TypeError, RecursionError):
        raise ValueError(f"{file} is missing, or does not hold a JSON object") from None


def _tensors(file: Path, prefix: str, *, rank: int, has_bias: bool) -> dict[str, StoredMatrix]:
    try:
        found = {name.removeprefix(f"{prefix}."): each for name, each in read_header(file).items()}
    except ValueError as error:
        raise ValueError(f"in {file.parent}, {error}") from None
    shapes: dict[str, tuple[int, ...]] = {name: each.shape for name, each in found.items()}
    weight = shapes.get("weight", ())
    expected = {"weight": weight, "bias": weight[:1]} if has_bias else {"weight": weight}
    if len(weight) != rank or shapes != expected:
        raise ValueError(f"{file} does not hold the weights that its config.json describes")
    return found
