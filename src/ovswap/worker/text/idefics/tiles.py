"""Cut a picture into the square tiles that an Idefics3 model, such as SmolVLM, was trained on."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

IMAGE_TOKEN = "<image>"
_BORDER = "<fake_token_around_image>"

Size = tuple[int, int]
"""Width and height."""


class Tiler:
    """Follows `preprocessor_config.json`. The order of the resizings and their rounding are those
    of transformers' processor, since each changes the pixels."""

    def __init__(self, folder: Path, tokens_per_tile: int) -> None:
        config = json.loads((folder / "preprocessor_config.json").read_bytes())
        self.side: int = config["max_image_size"]["longest_edge"]
        self._longest_edge = config["size"]["longest_edge"] if config["do_resize"] else None
        self._splits = config["do_image_splitting"]
        self._resample = config["resample"]
        self._scale = config["rescale_factor"] if config["do_rescale"] else 1
        self._mean = np.array(config["image_mean"] if config["do_normalize"] else 0)
        self._deviation = np.array(config["image_std"] if config["do_normalize"] else 1)
        self._placeholder = IMAGE_TOKEN * tokens_per_tile

    def text(self, size: Size) -> str:
        """What stands for a picture in the prompt, with IMAGE_TOKEN where the tiles go."""
        columns, rows = self._grid(self._scaled(size))
        overview = f"{_BORDER}<global-img>{self._placeholder}{_BORDER}"
        if columns * rows == 1:
            return overview
        lines = (
            "".join(
                f"{_BORDER}<row_{row + 1}_col_{column + 1}>{self._placeholder}"
                for column in range(columns)
            )
            for row in range(rows)
        )
        return "\n".join([*lines, "", overview])

    def tiles(self, picture: Image) -> Iterator[NDArray[np.float32]]:
        """Row by row, and then the whole picture as one tile."""
        side = self.side
        picture = picture.resize(self._scaled(picture.size), self._resample)
        columns, rows = self._grid(picture.size)
        picture = picture.resize((columns * side, rows * side), self._resample)
        if columns * rows > 1:
            for top in range(0, picture.height, side):
                for left in range(0, picture.width, side):
                    yield self._pixels(picture.crop((left, top, left + side, top + side)))
        yield self._pixels(picture.resize((side, side), self._resample))

    def _scaled(self, size: Size) -> Size:
        if self._longest_edge is None:
            return size
        other = _shorter_edge(size, self._longest_edge)
        other = max(1, other + other % 2)
        return (self._longest_edge, other) if size[0] >= size[1] else (other, self._longest_edge)

    def _grid(self, size: Size) -> Size:
        if not self._splits:
            return 1, 1
        along = math.ceil(max(size) / self.side)
        across = max(1, math.ceil(_shorter_edge(size, along * self.side) / self.side))
        return (along, across) if size[0] >= size[1] else (across, along)

    def _pixels(self, tile: Image) -> NDArray[np.float32]:
        values = (np.asarray(tile) * self._scale - self._mean) / self._deviation
        return np.ascontiguousarray(values.transpose(2, 0, 1)[np.newaxis], np.float32)


def _shorter_edge(size: Size, longer_edge: int) -> int:
    ratio = size[0] / size[1]
    return int(longer_edge / ratio if size[0] >= size[1] else longer_edge * ratio)
