"""Text generation for Idefics3 models, such as SmolVLM, for which GenAI has no pipeline."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from PIL import Image

from ovswap.model_files.tokenizer_definition import read_tokenizer_definition
from ovswap.protocol.base import Progress
from ovswap.protocol.frames import Report
from ovswap.protocol.loading import Load
from ovswap.protocol.text import Generate, Tokens
from ovswap.worker.cache_files.pipeline_files import compile_cache
from ovswap.worker.devices import core
from ovswap.worker.engines.base import BadJob
from ovswap.worker.engines.threaded import ThreadedEngine
from ovswap.worker.media.image_files import image_tensor, open_image
from ovswap.worker.text.decoding.sampler import Samplers, logprob_of
from ovswap.worker.text.defaults import device_properties, warm_up_generation
from ovswap.worker.text.idefics.tiles import IMAGE_TOKEN, Tiler

Floats = NDArray[np.float32]

# These models' templates put no space between the role and a picture that opens a message.
_IMAGE_TAG = re.compile(r"(?:(?<=User:) )?<ov_genai_image_(\d+)>")


class IdeficsEngine(ThreadedEngine[Generate]):
    """Runs the export's three graphs for one sequence at a time, and reuses no prefix."""

    def __init__(self, order: Load) -> None:
        super().__init__()
        self._order = order
        folder = Path(order.path)
        with compile_cache(order) as cached:
            properties = device_properties(cached)
            self._vision, self._embed, self._language = (
                core()
                .compile_model(folder / f"openvino_{name}_model.xml", order.device, properties)
                .create_infer_request()
                for name in ("vision_embeddings", "text_embeddings", "language")
            )
        config = json.loads((folder / "config.json").read_bytes())
        vision = config["vision_config"]
        self._patches_per_side = vision["image_size"] // vision["patch_size"]
        self._tiler = Tiler(folder, (self._patches_per_side // config["scale_factor"]) ** 2)
        self._tokenizer = tokenizers.Tokenizer.from_str(read_tokenizer_definition(folder))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._new_sampler = Samplers(order.path)

    def warm_up_job(self, *, thorough: bool) -> Generate:
        return warm_up_generation(thorough=thorough, vision=False)

    def perform(self, job: Generate) -> Report:
        sampling = job.sampling
        if sampling.beams > 1:
            raise BadJob("beam search needs the batched engine, which cannot run this model")
        if sampling.prompt_logprobs:
            raise BadJob("logprobs of an echoed prompt cannot be had from this model")
        prompt, picture_positions = self._prompt(job)
        sampler = self._new_sampler(sampling, prompt)
        context = min(self._order.kv_tokens, self._order.max_length or self._order.kv_tokens)
        if len(prompt) >= context:
            raise BadJob(
                f"the prompt has {len(prompt)} tokens with its images, "
                f"but the model's maximum context length is {context}"
            )
        states = self._embedded(prompt)
        for features in self._tile_features(job.images):
            states[0, picture_positions[: len(features)]] = features
            del picture_positions[: len(features)]
            if not self.report_progress(job):
                return Progress()
        self._language.reset_state()
        chunk = self._order.tuning.max_batched_tokens
        for start in range(0, len(prompt), chunk):
            logits = self._extend(states[:, start : start + chunk], start)
            if not self.report_progress(job):
                return Progress()
        while True:
            token = sampler.sample(logits)
            length = len(prompt) + len(sampler.generated)
            finish = sampler.finish or ("length" if length >= context else None)
            num_top = sampling.top_logprobs
            logprobs = [logprob_of(token, logits, num_top)] if sampling.logprobs else []
            report = Tokens(
                job=job.job,
                ids=[token],
                logprobs=logprobs,
                finish=finish,
                prompt_tokens=len(prompt),
            )
            if finish:
                return report
            if not self.report_progress(job, report):
                return Progress()
            logits = self._extend(self._embedded([token]), length - 1)

    def _prompt(self, job: Generate) -> tuple[list[int], list[int]]:
        """The tokens, and the positions that the pictures fill. A user's own `<image>` is none."""
        if job.text is None or not job.images:
            return job.prompt, []
        first, *rest = _IMAGE_TAG.split(job.text)
        if rest[::2] != [str(number) for number in range(len(job.images))]:
            raise BadJob("the model's chat template left out an image, or repeated one")
        prompt, positions = self._tokenizer.encode(first).ids, []
        image_token = self._tokenizer.token_to_id(IMAGE_TOKEN)
        for image, after in zip(job.images, rest[1::2], strict=True):
            ids = self._tokenize(self._tiler.text(open_image(image).size))
            positions += [at for at, token in enumerate(ids, len(prompt)) if token == image_token]
            prompt += ids + self._tokenize(after)
        return prompt, positions

    def _tokenize(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def _tile_features(self, images: list[bytes]) -> Iterator[Floats]:
        side = self._patches_per_side
        whole_tile = {  # No tile is padded.
            "patch_attention_mask": np.ones((1, side, side), np.bool_),
            "patch_position_ids": np.arange(side * side, dtype=np.int64)[np.newaxis],
        }
        for image in images:
            for pixels in self._tiler.tiles(Image.fromarray(image_tensor(image).data[0])):
                yield self._vision.infer({"pixel_values": pixels, **whole_tile})[0][0]

    def _embedded(self, tokens: list[int]) -> Floats:
        states: Floats = self._embed.infer([np.array([tokens], np.int64)])[0]
        return states

    def _extend(self, states: Floats, start: int) -> Floats:
        """The logits after these embeddings, valid until the next call."""
        end = start + states.shape[1]
        inputs: dict[str, Any] = {
            "inputs_embeds": states,
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end, dtype=np.int64)[np.newaxis],
            "beam_idx": np.zeros(1, np.int32),
        }
        logits: Floats = self._language.infer(inputs, share_outputs=True)[0][0, -1]
        return logits
