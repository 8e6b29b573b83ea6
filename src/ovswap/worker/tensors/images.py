"""Encoded images as a model's input."""

import io
import math
import warnings

import numpy as np
import openvino as ov

from ovswap.protocol.media import IMAGE_FORMATS, MAX_PIXELS
from ovswap.worker.tensors.datatypes import Array, from_numbers
from ovswap.worker.tensors.reading import Port

_MAX_VALUES = 1 << 28


def takes_images(port: Port) -> bool:
    return bool(port.shape.rank.is_static) and len(port.shape) == 4


def decode_images(files: list[bytes], port: Port, *, bgr: bool) -> Array:
    """Values from 0 to 255, resized where the model's height and width call for it."""
    from PIL import Image

    sizes = list(port.shape)
    channels_first = port.layout == "NCHW" if port.layout else port.spec.shape[1] in (1, 3)
    channels, height, width = sizes[1:] if channels_first else (sizes[3], *sizes[1:3])
    is_grey = channels.is_static and channels.get_length() == 1
    batch: list[Array] = []
    for at, file in enumerate(files):
        try:
            with warnings.catch_warnings(action="ignore"):
                opened = Image.open(io.BytesIO(file), formats=IMAGE_FORMATS)
            if math.prod(opened.size) > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            image = opened.convert("L" if is_grey else "RGB")
        except Exception as error:  # Decoders raise all sorts.
            cause = error if type(error) is ValueError else "it is damaged, or of another format"
            raise ValueError(f"image {at} is not usable ({cause})") from None
        if not batch:  # The first image sets the size of the batch.
            size = _clamp(image.width, width), _clamp(image.height, height)
        if len(files) * math.prod(size) * 3 > _MAX_VALUES:
            raise ValueError(f"the images would make more than {_MAX_VALUES:,} values")
        pixels = np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))
        batch.append(pixels[..., ::-1] if bgr else pixels)
    stacked = np.stack(batch)
    return from_numbers(stacked.transpose(0, 3, 1, 2) if channels_first else stacked, port.datatype)


def _clamp(size: int, allowed: ov.Dimension) -> int:
    max_size = allowed.get_max_length()
    return int(max(allowed.get_min_length(), size if max_size < 0 else min(size, max_size)))
