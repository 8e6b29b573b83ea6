"""Image generation and editing."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import openvino_genai as genai
from PIL import Image, ImageOps

from ovswap.protocol.frames import Report
from ovswap.protocol.loading import Load
from ovswap.protocol.media import Draw, Files
from ovswap.worker.engines.base import BadJob
from ovswap.worker.engines.threaded import ThreadedEngine
from ovswap.worker.failures import last_line
from ovswap.worker.media.image_files import as_tensor, open_image

_SIZE_STEP = 16
_PIPELINES = {
    "edit under a mask": genai.InpaintingPipeline,
    "edit images": genai.Image2ImagePipeline,
    "make images": genai.Text2ImagePipeline,
}


class _StaticShape(NamedTuple):
    """What an NPU's pipeline was compiled for. Guidance above 1 doubles the denoiser's batch."""

    width: int
    height: int
    guidance_scale: float


class ImageEngine(ThreadedEngine[Draw]):
    """Runs a diffusion model through GenAI's text-to-image, editing and inpainting pipelines."""

    def __init__(self, order: Load) -> None:
        super().__init__()
        self._static: _StaticShape | None = None
        # Pipelines made from one another share their weights. Inpainting has to be the first,
        # since one that is made from another lacks its mask processor and crashes.
        self._pipelines: dict[str, Any] = {}
        for use, kind in _PIPELINES.items():
            source = next(iter(self._pipelines.values()), None)
            try:
                if source:
                    self._pipelines[use] = kind(source)
                elif use == "make images" or Path(order.path, "vae_encoder").is_dir():
                    self._pipelines[use] = self._load(kind, order)
            except RuntimeError:  # Not every architecture has every use.
                if use == "make images" and not self._pipelines:
                    raise

    def _load(self, kind: Any, order: Load) -> Any:
        properties = dict(order.properties)
        if "STATIC_WIDTH" not in properties:
            return kind(order.path, order.device, **properties)
        pipeline = kind(order.path)
        defaults = pipeline.get_generation_config()
        self._static = shape = _StaticShape(
            int(properties.pop("STATIC_WIDTH") or defaults.width),
            int(properties.pop("STATIC_HEIGHT", 0) or defaults.height),
            float(properties.pop("STATIC_GUIDANCE", defaults.guidance_scale)),
        )
        pipeline.reshape(1, shape.height, shape.width, shape.guidance_scale)
        pipeline.compile(order.device, **properties)
        return pipeline

    @property
    def can_probe(self) -> bool:
        return self.warm_up_job(thorough=False) is not None

    def warm_up_job(self, *, thorough: bool) -> Draw | None:
        if "make images" not in self._pipelines:
            return None
        size = {} if self._static else {"width": 64, "height": 64}
        return Draw(
            prompt="Warming up.", settings={**size, "num_inference_steps": 1, "rng_seed": 0}
        )

    def perform(self, job: Draw) -> Report:
        settings: dict[str, Any] = dict(job.settings)
        # A pipeline's own generator would carry on from the last job.
        settings["generator"] = genai.CppStdGenerator(settings.pop("rng_seed"))
        rounds = 1
        if self._static:
            rounds = settings.pop("num_images_per_prompt", 1)
            settings = _static_settings(settings, self._static)
        steps = 0

        def should_stop(*_: object) -> bool:
            nonlocal steps
            steps += 1
            return not self.report_progress(job)

        try:
            pipeline, inputs = self._prepare(job, settings)
            batches = [
                pipeline.generate(job.prompt, *inputs, callback=should_stop, **settings).data.copy()
                for _ in range(rounds)
                if self.report_progress(job)
            ]
        except RuntimeError as error:
            if steps or "image_generation" not in str(error):  # Not one of GenAI's own checks.
                raise
            raise BadJob(last_line(error)) from None
        images = [each for batch in batches for each in batch] if self.report_progress(job) else []
        return Files(job=job.job, contents=[_encode(each, job.image_format) for each in images])

    def _pipeline(self, use: str) -> Any:
        if use not in self._pipelines:
            raise BadJob(f"this model cannot {use}; it can {' and '.join(self._pipelines)}")
        return self._pipelines[use]

    def _prepare(self, job: Draw, settings: dict[str, Any]) -> tuple[Any, list[Any]]:
        if job.image is None:
            return self._pipeline("make images"), []
        image = open_image(job.image)
        for side, length in zip(("width", "height"), image.size, strict=True):
            settings.setdefault(side, max(_SIZE_STEP, length // _SIZE_STEP * _SIZE_STEP))
        size = settings["width"], settings["height"]
        if job.mask is None:
            return self._pipeline("edit images"), [as_tensor(image.resize(size))]
        mask = _inpainting_mask(open_image(job.mask))
        inputs = [as_tensor(image.resize(size)), as_tensor(mask.resize(size))]
        return self._pipeline("edit under a mask"), inputs


def _encode(pixels: Any, image_format: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format)
    return file.getvalue()


def _static_settings(settings: dict[str, Any], shape: _StaticShape) -> dict[str, Any]:
    fitted = shape._asdict() | settings
    if (fitted["width"], fitted["height"]) != (shape.width, shape.height):
        raise BadJob(f"this model was compiled for {shape.width}x{shape.height} alone")
    if (fitted["guidance_scale"] > 1) != (shape.guidance_scale > 1):
        side = "above 1" if shape.guidance_scale > 1 else "of 1 or less"
        raise BadJob(f"this model was compiled for a guidance_scale {side}")
    return fitted


def _inpainting_mask(mask: Image.Image) -> Image.Image:
    """White where the image may change, as OVMS's masks are. OpenAI's are transparent there."""
    alpha = mask.convert("RGBA").getchannel("A")
    return mask if alpha.getextrema() == (255, 255) else ImageOps.invert(alpha)
