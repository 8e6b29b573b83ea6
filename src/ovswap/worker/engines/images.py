"""Image generation and editing."""

from pathlib import Path
from typing import Any

import openvino_genai as genai
from PIL import Image, ImageOps

from ovswap.protocol import Draw, Files, Load, Report
from ovswap.worker.engines.base import BadJob
from ovswap.worker.engines.generation import refusal
from ovswap.worker.engines.pictures import as_tensor, encode_image, open_image
from ovswap.worker.engines.threaded import ThreadedEngine

_SIZE_STEP = 16
_PIPELINES = {
    "edit under a mask": genai.InpaintingPipeline,
    "edit images": genai.Image2ImagePipeline,
    "make images": genai.Text2ImagePipeline,
}


class ImageEngine(ThreadedEngine[Draw]):
    def __init__(self, order: Load) -> None:
        super().__init__()
        # Pipelines made from one another share their weights. Inpainting has to be the first,
        # since one that is made from another lacks its mask processor and crashes.
        self._pipelines: dict[str, Any] = {}
        for use, kind in _PIPELINES.items():
            source = next(iter(self._pipelines.values()), None)
            try:
                if source:
                    self._pipelines[use] = kind(source)
                elif use == "make images" or Path(order.path, "vae_encoder").is_dir():
                    self._pipelines[use] = kind(order.path, order.device, **order.properties)
            except RuntimeError:  # Not every architecture has every use.
                if use == "make images" and not self._pipelines:
                    raise

    def trial_job(self, *, thorough: bool) -> Draw | None:
        if "make images" not in self._pipelines:
            return None
        settings = {"width": 64, "height": 64, "num_inference_steps": 1, "rng_seed": 0}
        return Draw(prompt="Warming up.", settings=dict(settings))

    def perform(self, job: Draw) -> Report:
        settings: dict[str, Any] = dict(job.settings)
        # A pipeline's own generator would carry on from the last job.
        settings["generator"] = genai.CppStdGenerator(settings.pop("rng_seed"))
        steps = 0

        def should_stop(*_: object) -> bool:
            nonlocal steps
            steps += 1
            return not self.carry_on(job)

        try:
            pipeline, inputs = self._prepare(job, settings)
            pictures = pipeline.generate(job.prompt, *inputs, callback=should_stop, **settings)
        except RuntimeError as error:
            if steps or "image_generation" not in str(error):  # Not one of GenAI's own checks.
                raise
            raise BadJob(refusal(error)) from None
        pixels = pictures.data if self.carry_on(job) else ()
        return Files(
            job=job.job, contents=[encode_image(each, job.image_format) for each in pixels]
        )

    def _pipeline(self, use: str) -> Any:
        if use not in self._pipelines:
            raise BadJob(f"this model cannot {use}; it can {' and '.join(self._pipelines)}")
        return self._pipelines[use]

    def _prepare(self, job: Draw, settings: dict[str, Any]) -> tuple[Any, list[Any]]:
        if job.image is None:
            return self._pipeline("make images"), []
        image = open_image(job.image)
        for side, own in zip(("width", "height"), image.size, strict=True):
            settings.setdefault(side, max(_SIZE_STEP, own // _SIZE_STEP * _SIZE_STEP))
        size = settings["width"], settings["height"]
        if job.mask is None:
            return self._pipeline("edit images"), [as_tensor(image.resize(size))]
        inputs = [
            as_tensor(each.resize(size))
            for each in (image, _white_where_edited(open_image(job.mask)))
        ]
        return self._pipeline("edit under a mask"), inputs


def _white_where_edited(mask: Image.Image) -> Image.Image:
    """OpenAI's masks are transparent where the image may change; OVMS's are white there."""
    alpha = mask.convert("RGBA").getchannel("A")
    return mask if alpha.getextrema() == (255, 255) else ImageOps.invert(alpha)
