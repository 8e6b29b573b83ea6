"""POST /v1/images/generations and edits"""

import base64
import random
import time
from typing import Annotated, Literal

from pydantic import AliasChoices, Field, StrictBytes
from starlette.responses import Response

from ovswap.api.http.replies import json_reply
from ovswap.errors import BadRequest
from ovswap.inference.prompting.images import image_size
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.validation import Body
from ovswap.protocol.media import Draw, Files


class Settings(Body):
    """Passed to the pipeline under the same names."""

    prompt_2: str | None = None
    prompt_3: str | None = None
    negative_prompt: str | None = None
    negative_prompt_2: str | None = None
    negative_prompt_3: str | None = None
    guidance_scale: float | None = Field(None, ge=0, le=100)
    strength: float | None = Field(None, gt=0, le=1)
    max_sequence_length: int | None = Field(None, ge=1, le=512)


class ImageRequest(Settings):
    unsupported = {"stream": ("false",), "background": ("auto", "opaque")}

    model: str
    prompt: str = Field(min_length=1, max_length=32_000)
    size: str = Field("auto", pattern=r"^(auto|[1-9][0-9]{0,4}x[1-9][0-9]{0,4})$")
    n: int = Field(1, ge=1)
    seed: int | None = Field(None, validation_alias=AliasChoices("seed", "rng_seed"))
    steps: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("steps", "num_inference_steps")
    )
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"


class EditRequest(ImageRequest):
    image: StrictBytes | Annotated[list[StrictBytes], Field(min_length=1, max_length=1)]
    mask: StrictBytes | None = None


async def generations(ctx: RequestContext, body: ImageRequest) -> Response:
    return await _draw(ctx, body, None, None)


async def edits(ctx: RequestContext, body: EditRequest) -> Response:
    if body.mask:
        image_size(body.mask)
    image = body.image if isinstance(body.image, bytes) else body.image[0]
    return await _draw(ctx, body, image, body.mask)


async def _draw(
    ctx: RequestContext, body: ImageRequest, image: bytes | None, mask: bytes | None
) -> Response:
    options, own = ctx.model.spec.options, ctx.model.spec.worker.options
    own_size = image_size(image) if image else None
    size = None if image else own.image_size
    if body.size != "auto":
        width, height = map(int, body.size.split("x"))
        size = width, height
        if width % 8 or height % 8:
            raise BadRequest(f"size: both sides of {body.size} must be multiples of 8", "size")
    steps = body.steps or options.steps
    largest = size or own_size or (0, 0)
    for name, given, limit in (
        ("n", body.n, options.max_images),
        ("steps", steps or 0, options.max_steps),
        ("the width", largest[0], options.max_image_size[0]),
        ("the height", largest[1], options.max_image_size[1]),
    ):
        if given > limit:
            raise BadRequest(f"{name} is {given}, but this model's limit is {limit}")
    settings = {
        "guidance_scale": own.guidance,
        **body.model_dump(include=set(Settings.model_fields), exclude_none=True),
        **dict(zip(("width", "height"), size or (), strict=False)),
        "num_images_per_prompt": body.n,
        "num_inference_steps": steps,
        "rng_seed": random.getrandbits(32) if body.seed is None else body.seed % (1 << 32),
    }
    job = Draw(
        prompt=body.prompt,
        settings={name: value for name, value in settings.items() if value is not None},
        image=image,
        mask=mask,
        image_format=body.output_format,
    )
    files = await ctx.run_job(job, Files)
    prefix = f"data:image/{body.output_format};base64," if body.response_format == "url" else ""
    data = [
        {body.response_format: prefix + base64.b64encode(each).decode()} for each in files.contents
    ]
    return json_reply(
        {"created": int(time.time()), "data": data, "output_format": body.output_format}
    )
