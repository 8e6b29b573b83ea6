"""The metadata and tensors of a GGUF model, which may be split into several files."""

from pathlib import Path
from typing import Any

import gguf

ADVICE = "pull the original model with 'ovswap pull', or serve this file with a llama-server 'cmd'"


class Unreadable(Exception):
    pass


class GgufModel:
    def __init__(self, parts: list[Path]) -> None:
        readers = list(map(_open, parts))
        self._fields = readers[0].fields
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self.architecture = str(self.get("general.architecture"))
        if (count := self.get("split.count") or 1) != len(parts):
            raise Unreadable(
                f"it is one of {count} parts; keep their names as NAME-00001-of-{count:05}.gguf"
            )
        if self.get("general.type", "model") != "model":
            raise Unreadable(f"it holds no model, but has the type {self.get('general.type')!r}")

    def get(self, key: str, default: Any = None) -> Any:
        """A metadata value. A key that starts with a dot gets the architecture as its prefix."""
        field = self._fields.get(self.architecture + key if key.startswith(".") else key)
        return default if field is None else field.contents()

    def require(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise Unreadable(f"its metadata has no {key.lstrip('.')}")
        return value


def _open(file: Path) -> gguf.GGUFReader:
    with file.open("rb") as content:
        if (header := content.read(24))[:4] != b"GGUF":
            is_pointer = header.startswith(b"version https://git-lfs")
            what = "only a Git LFS pointer" if is_pointer else "not a GGUF file"
            raise Unreadable(f"{file.name} is {what}")
    try:
        reader = gguf.GGUFReader(file)
    except (ValueError, IndexError, KeyError) as error:
        if "GGMLQuantizationType" in str(error):
            raise Unreadable(f"its quantization is unknown ({error}); {ADVICE}") from None
        raise Unreadable(f"{file.name} is cut short or damaged; fetch it again") from None
    if reader.byte_order != "I":
        raise Unreadable(f"{file.name} was made for a machine of the other byte order")
    return reader
