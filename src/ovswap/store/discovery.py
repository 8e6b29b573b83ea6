"""What `ovswap serve FOLDER` serves: the folder's model, or each folder and GGUF file in it."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ovswap.config.spec import WorkerSpec
from ovswap.store.gguf_files import models_among
from ovswap.store.versions import MODEL_SUFFIXES, is_version

_MARKER_FILES = ("model_index.json", "graph.pbtxt")
_WEIGHTS = (*MODEL_SUFFIXES, ".safetensors", "pytorch_model.bin")
_MAX_DEPTH = 3


def models_in(spec: WorkerSpec) -> list[WorkerSpec]:
    """The spec itself, unless its folder only holds other models' folders."""
    if spec.path is None or (folders := list(_model_folders(spec.path, 0))) in ([], [spec.path]):
        return [spec]
    return [replace(spec, name=_name(each, spec.path), path=each) for each in folders]


def _name(model: Path, root: Path) -> str:
    name = model.relative_to(root).as_posix()
    return next(iter(models_among([name])), name)


def _model_folders(folder: Path, depth: int) -> Iterator[Path]:
    try:
        with os.scandir(folder) as found:
            entries = sorted((e.name, e.is_dir()) for e in found if not e.name.startswith("."))
    except OSError:
        return
    is_onnx_export = ("onnx", True) in entries and ("config.json", False) in entries
    if is_onnx_export or any(
        is_version(name) if is_folder else name in _MARKER_FILES or name.endswith(_WEIGHTS)
        for name, is_folder in entries
    ):
        yield folder
    elif depth < _MAX_DEPTH:
        files = [name for name, is_folder in entries if not is_folder]
        yield from (folder / name for name in models_among(files).values())
        for name, is_folder in entries:
            if is_folder:
                yield from _model_folders(folder / name, depth + 1)
