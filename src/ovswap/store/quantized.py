"""Refuse weights that were quantized for another runtime, which the converter cannot read."""

import importlib.util
from pathlib import Path

from ovswap.errors import ModelUnavailable
from ovswap.store.files import read_json

_READ_BY_THE_CONVERTER = ("mxfp4", "bitnet")
_READERS = {
    "gptq": ("gptqmodel", "auto_gptq"),
    "awq": ("gptqmodel", "awq"),
    "bitsandbytes": ("bitsandbytes",),
    "compressed-tensors": ("compressed_tensors",),
    "fp8": ("accelerate",),
}
"""The packages that transformers reads each with. ovswap installs none, but a user may have."""


def check_quantization(folder: Path) -> None:
    """Raises ModelUnavailable. transformers only warns of a method that it does not know, and
    fills the layers with random weights."""
    config = read_json(folder / "config.json")
    if isinstance(mlx := config.get("quantization"), dict) and "group_size" in mlx:
        method = "Apple's MLX"
    elif isinstance(stated := config.get("quantization_config"), dict) and stated:
        usual = "bitsandbytes" if "load_in_8bit" in stated else "an unnamed method"
        method = str(stated.get("quant_method") or usual).lower()
    else:
        return
    is_readable = any(map(importlib.util.find_spec, _READERS.get(method, ())))
    if not (is_readable or method in _READ_BY_THE_CONVERTER):
        raise ModelUnavailable(
            f"{folder} is quantized with {method}, which the converter cannot read; pull the "
            "original model with --weight-format int4, or a GGUF file of it"
        )
