"""Give a classifier its images, prepared by transformers as the model's own files say."""

import contextlib
import functools
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
import openvino as ov

from ovswap.worker.classification.graphs import logits_of
from ovswap.worker.engines.base import BadJob
from ovswap.worker.failures import plain_message
from ovswap.worker.media.image_files import open_image
from ovswap.worker.tensors.datatypes import Array
from ovswap.worker.tensors.model import TensorModel

if TYPE_CHECKING:
    from PIL.Image import Image

_FLOATS = ("FP16", "BF16", "FP32", "FP64")


class ImageProcessor:
    """Reading it takes a second or two, so that is done in a thread while the model compiles."""

    def __init__(self, folder: str) -> None:
        thread = ThreadPoolExecutor(max_workers=1)
        self._reading: Future[Any] = thread.submit(_read_processor, folder)
        thread.shutdown(wait=False)

    def prepare(self, image: "Image", channels: int | None) -> Array:
        """Raises BadJob rather than failing the load, since raw tensors need no processor."""
        try:
            image = image.convert("L" if channels == 1 else "RGB")
            pixels = np.atleast_3d(np.asarray(image))
            # Left to guess, it would take an image that is three pixels high for channels first.
            prepared = self._reading.result()(
                images=pixels, input_data_format="channels_last", return_tensors="np"
            )
            return np.asarray(prepared["pixel_values"][0], np.float32)
        except Exception as error:
            cause = plain_message(error).strip().partition("\n")[0][:300]
            raise BadJob(f"the model's image processor failed: {cause}") from None

    @functools.cached_property
    def blank(self) -> Array:
        from PIL import Image

        return self.prepare(Image.new("RGB", (256, 256)), None)


def _read_processor(folder: str) -> Any:
    # With torch, which it would import if it could, this takes 5 s and 300 MB more.
    sys.modules.update(dict.fromkeys(("torch", "torchvision")))  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would log that torch is missing.
    # In recent releases, the top-level name needs torchvision even where Pillow does the work.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(  # type: ignore[no-untyped-call]
        folder, use_fast=False, trust_remote_code=False, local_files_only=True
    )


class ImageClassifier:
    """Runs images of one size as a batch."""

    def __init__(self, model: TensorModel, processor: ImageProcessor) -> None:
        self._model, self._processor = model, processor
        self._port = model.graph.inputs[0]

    def warm_up(self) -> None:
        with contextlib.suppress(BadJob):  # A request for labels will be told the cause.
            self.logits([self._processor.blank])

    def prepare(self, file: bytes) -> Array:
        shape = self._port.spec.shape
        pixels = self._processor.prepare(open_image(file), shape[1] if shape[1:] else None)
        fits = self._port.shape.compatible(ov.PartialShape([-1, *pixels.shape]))
        if not fits or self._port.datatype not in _FLOATS:
            raise BadJob(
                f"the model's preprocessor_config.json makes floats of shape {list(pixels.shape)}, "
                f"but its graph takes {self._port}; correct its 'shape', or set 'task' to tensors"
            )
        return pixels

    def logits(self, images: list[Array]) -> list[Array]:
        if len({each.shape for each in images}) > 1:  # A processor need not resize.
            return [logits for each in images for logits in self.logits([each])]
        return list(logits_of(self._model, {"pixel_values": np.stack(images)}))
