"""Read a tensor of a safetensors file as f32. That format's library has no bf16 for NumPy."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ovswap.model_files.adapter_files import StoredMatrix


def read_matrix(file: Path, stored: StoredMatrix) -> NDArray[np.float32]:
    dtype = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[stored.dtype]
    values = np.fromfile(file, dtype, math.prod(stored.shape), offset=stored.offset)
    if stored.dtype == "BF16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False).reshape(stored.shape)
