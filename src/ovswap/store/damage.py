"""Notice a model's file that is missing or cut short, without reading much of it."""

import os
import re
from pathlib import Path
from typing import BinaryIO

from ovswap.errors import ModelUnavailable
from ovswap.model_files.tokenizer_files import tokenizer_folder
from ovswap.store.files import read_json
from ovswap.store.records import RECORD_FILE, missing_files

REMEDY = "copy or pull the model again"

_LFS_POINTER = b"version https://git-lfs"
_TAIL_BYTES = 4096
_VARINT, _LENGTH_PREFIXED = 0, 2
"""Protobuf's wire types. The top level of an ONNX file has no others."""
_ONNX_GRAPH_FIELD = 7
_MAX_ONNX_FIELDS = 1000
_EXPORTED_WEIGHTS = re.compile(r"openvino_((\w+_)?model|postnet|vocoder)\.bin")
"""Not a tokenizer, another precision or a user's backup, none of which is loaded."""
_DESCRIPTIONS = ("config.json", "tokenizer.json", "preprocessor_config.json")
_SETTINGS = re.compile(
    r"(additional_chat_templates/.*|chat_template)\.(jinja|json)"
    r"|(tokenizer|generation|processor|preprocessor|sentence_bert)_config\.json"
    r"|(special_tokens_map|added_tokens|modules|config_sentence_transformers)\.json"
)
"""A model may have none of these, but one that loses any gives other answers."""
_SIGNS_OF_AN_EXPORT = (
    "tokenizer_config.json",
    "generation_config.json",
    "preprocessor_config.json",
)


def check_file(file: Path) -> None:
    """Raises ModelUnavailable if it is missing or a placeholder, or a cut tokenizer or ONNX."""
    try:
        content = file.open("rb")
    except FileNotFoundError:
        raise ModelUnavailable(f"{file.parent} has no {file.name}") from None
    with content:
        if (opening := content.read(len(_LFS_POINTER))) == _LFS_POINTER:
            raise ModelUnavailable(f"{file} is only a Git LFS pointer; run 'git lfs pull' there")
        size = content.seek(0, os.SEEK_END)
        if file.name == "tokenizer.json" and not _ends_as_object(content, size):
            raise ModelUnavailable(f"{file} is damaged: it is cut short, or is no JSON; {REMEDY}")
        is_ir = opening.startswith(b"<?xml")  # OpenVINO reads that under any name.
        if file.suffix == ".onnx" and not (is_ir or _is_whole_onnx(content, size)):
            raise ModelUnavailable(f"{file} is damaged: it is cut short, or is no ONNX; {REMEDY}")


def check_graphs_are_there(folder: Path) -> None:
    """Raises ModelUnavailable for an export's weights that have lost their graph. Otherwise the
    graph that is left, such as the tokenizer's, could be taken for the model."""
    inner = "*/" if (folder / "model_index.json").exists() else ""
    for weights in sorted(folder.glob(f"{inner}openvino_*.bin")):
        if _EXPORTED_WEIGHTS.fullmatch(weights.name):
            check_file(weights.with_suffix(".xml"))


def check_settings_are_there(folder: Path) -> None:
    """Raises ModelUnavailable if a pulled model has lost its chat template or the like."""
    for name in missing_files(folder, _SETTINGS.fullmatch):
        if not (tokenizer_folder(folder) / name).exists():
            raise ModelUnavailable(
                f"{folder} has no {name}; {REMEDY}, or take that name out of its {RECORD_FILE} "
                "to do without it"
            )


def check_pipeline_files(folder: Path, *, has_parts: bool) -> None:
    """Raises ModelUnavailable for cut settings that only a worker reads, whose error would not
    name them. An image model `has_parts`, each in a folder of its own."""
    parts = folder.glob("*/*config.json") if has_parts else ()
    for file in folder / "model_index.json", folder / "preprocessor_config.json", *parts:
        read_json(file)


def check_still_described(folder: Path, model_file: Path) -> None:
    """Raises ModelUnavailable if a model takes tensors only because it has lost the file that says
    what it is. A pulled model's record shows that, and otherwise the files that are left."""
    if (folder / RECORD_FILE).exists():
        descriptions = (*_DESCRIPTIONS, f"{model_file.name}.json")
        lost = missing_files(folder, lambda name: name in descriptions)
    else:
        has_signs = any((folder / name).exists() for name in _SIGNS_OF_AN_EXPORT)
        is_export = has_signs and model_file.name.startswith("openvino_")
        lost = ["config.json"] if is_export and not (folder / "config.json").exists() else []
    if lost:
        raise ModelUnavailable(
            f"{folder} has no {lost[0]}; {REMEDY}, or set 'task: tensors' to do without it"
        )


def _ends_as_object(content: BinaryIO, size: int) -> bool:
    """A tokenizer is tens of megabytes, so it is parsed only when its model is used."""
    content.seek(max(0, size - _TAIL_BYTES))
    return content.read().rstrip().endswith(b"}")


def _is_whole_onnx(content: BinaryIO, size: int) -> bool:
    """Whether the fields at its top level include a graph, and end where the file does."""
    content.seek(0)
    has_graph = False
    for _ in range(_MAX_ONNX_FIELDS):
        if content.tell() == size:
            break
        key, value = _read_varint(content), _read_varint(content)
        if key is None or value is None or key & 7 not in (_VARINT, _LENGTH_PREFIXED):
            return False
        if key & 7 == _LENGTH_PREFIXED:
            if content.tell() + value > size:
                return False
            content.seek(value, os.SEEK_CUR)
        has_graph |= key >> 3 == _ONNX_GRAPH_FIELD
    return has_graph


def _read_varint(content: BinaryIO) -> int | None:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := content.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    return None
