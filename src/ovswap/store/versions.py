"""Numbered version folders, and the model file within one."""

import os
from pathlib import Path

from ovswap.config.spec import VersionPolicy
from ovswap.store.files import list_folder

MODEL_SUFFIXES = (".xml", ".onnx", ".pdmodel", ".pb", ".tflite")
_TOKENIZER_IRS = ("openvino_tokenizer.xml", "openvino_detokenizer.xml")
_USUAL_NAMES = ("openvino_model", "model", "saved_model")


def served_versions(base: Path, policy: VersionPolicy) -> list[int] | None:
    """The versions to serve, in ascending order. None if the model lies in the folder itself."""
    try:
        with os.scandir(base) as found:
            entries = list(found)
    except OSError:
        return None
    names = [e.name for e in entries if e.name not in _TOKENIZER_IRS]
    if any(name.endswith(MODEL_SUFFIXES) or name == "model_index.json" for name in names):
        return None
    numbers = sorted(int(e.name) for e in entries if is_version(e.name) and e.is_dir())
    if not numbers:
        return None
    # An empty folder is a version that is about to be copied in.
    numbers = [number for number in numbers if list_folder(base / str(number))] or numbers
    if policy.specific:
        return [number for number in numbers if number in policy.specific]
    return numbers[-policy.latest :] if policy.latest else numbers


def default_version(versions: list[int]) -> int:
    """The one that requests get unless they name another. 0 if there is none."""
    return max(versions, default=0)


def is_version(name: str) -> bool:
    return name.isascii() and name.isdecimal() and not name.startswith("0") and len(name) < 19


def model_file(path: Path) -> Path | None:
    """The file that OpenVINO should read, if there is one."""
    if path.suffix in MODEL_SUFFIXES and path.is_file():
        return path
    for folder in path, path / "onnx":
        names = [name for name in list_folder(folder) if name.endswith(MODEL_SUFFIXES)]
        if files := [folder / name for name in names if not name.startswith(".")]:
            return min(files, key=_preference)
    return None


def _preference(file: Path) -> tuple[bool, int, bool, str]:
    is_helper = "tokenizer" in file.stem
    return is_helper, MODEL_SUFFIXES.index(file.suffix), file.stem not in _USUAL_NAMES, file.name
