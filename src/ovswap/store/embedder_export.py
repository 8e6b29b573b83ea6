"""Choose how an embedder is exported, so that its pooling and its later layers are kept.

Where a worker can do both, only the transformer is exported. That needs no further package, lets a
prompt be left out of the pooling, and gets optimum-intel's fixes for each architecture's masks.
Any other embedder is exported whole, by sentence-transformers.
"""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ovswap.config.spec import ModelSpec
from ovswap.errors import StoreError
from ovswap.model_files.sentence_layers import (
    LAYER_FOLDER,
    LAYER_WEIGHTS,
    PICKLED_WEIGHTS,
    NeedsLibrary,
    read_layers,
)
from ovswap.protocol.base import Task
from ovswap.store.environments import Environment
from ovswap.store.files import read_json
from ovswap.store.sentence_files import POOLING_FILE, later_layers, listed_modules, stated_pooling

_LIBRARY = "sentence-transformers>=6.3,<7"


class Additions(NamedTuple):
    """What a model needs beyond the usual export."""

    converter: Environment
    arguments: Sequence[str] = ()
    """For optimum-cli. They go last, where they override the usual ones."""
    files: Sequence[str] = ()
    """To be copied beside the export."""


def check_modules(source: Path, task: Task, spec: ModelSpec) -> None:
    """Refuse what no export can do. It needs no weights, so it can precede a download."""
    _check_layers(source, task, spec.name)
    is_quantized = spec.conversion.weight_format not in (None, "fp16", "fp32")
    if task == "embeddings" and is_quantized and _is_exported_whole(source):
        raise StoreError(
            f"{spec.name} has to be exported by sentence-transformers, and optimum-intel cannot "
            "quantize such an export; use the weight format fp16"
        )


def _check_layers(source: Path, task: Task, name: str) -> None:
    layers = later_layers(source) if task in ("embeddings", "rerank", "classification") else ()
    if not layers:
        return
    if task != "embeddings":
        cause = "only an embedder's conversion keeps that"
    elif all(each.kind != "Pooling" for each in listed_modules(source)):
        cause = "its modules.json lists no pooling that would make one vector of a text"
    else:
        return
    raise StoreError(
        f"{name} has a {' and '.join(layers).lower()} layer after its transformer, and {cause}"
    )


def additions_for(source: Path, task: Task, spec: ModelSpec, converter: Environment) -> Additions:
    """It reads the layers' weights, and may install sentence-transformers."""
    if task != "embeddings":
        return Additions(converter)
    if not _is_exported_whole(source):
        try:
            folders = [layer.file.parent.name for layer in read_layers(source) if layer.file]
        except (ValueError, OSError) as error:
            raise StoreError(f"{spec.name} cannot be converted: {error}") from None
        names = "config.json", LAYER_WEIGHTS
        return Additions(converter, files=[f"{each}/{file}" for each in folders for file in names])
    if not importlib.util.find_spec("sentence_transformers"):
        converter = converter.with_packages([_LIBRARY], lambda _: "about 5 MiB")
    return Additions(converter, arguments=["--library", "sentence_transformers"])


def _is_exported_whole(source: Path) -> bool:
    try:
        read_layers(source)
    except NeedsLibrary:
        return True
    except (ValueError, OSError):
        pass  # An outline has no weights. Damaged ones are refused by whatever reads them.
    if not listed_modules(source):
        return False
    # Of T5 and its kin, optimum-intel would export the decoder too, which an embedder lacks.
    config = read_json(source / "config.json")
    is_half = config.get("is_encoder_decoder") or "EncoderModel" in str(config.get("architectures"))
    return bool(is_half or ((source / POOLING_FILE).exists() and not stated_pooling(source)))


def layer_weights_among(files: Sequence[str]) -> list[str]:
    """One file of weights for each layer. A repository's layers often keep an older format than
    its transformer's."""
    chosen = {
        folder: file
        for wanted in (PICKLED_WEIGHTS, LAYER_WEIGHTS)
        for file in files
        for folder, _, name in [file.partition("/")]
        if name == wanted and LAYER_FOLDER.fullmatch(folder)
    }
    return list(chosen.values())
