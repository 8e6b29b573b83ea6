"""Text to speech."""

import math
import re
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from ovswap.protocol.frames import Report
from ovswap.protocol.loading import Load
from ovswap.protocol.media import Files, Speak
from ovswap.worker.engines.base import BadJob
from ovswap.worker.engines.threaded import ThreadedEngine
from ovswap.worker.media.audio_files import change_tempo, encode_audio

_PASSAGE_CHARACTERS = 400
"""SpeechT5 reads 600 at most, and a job can only be cancelled between passages."""


class SpeechEngine(ThreadedEngine[Speak]):
    def __init__(self, order: Load) -> None:
        super().__init__()
        self._pipeline = genai.Text2SpeechPipeline(order.path, order.device, **order.properties)
        self._warm_up_voice = next(map(str, Path(order.path).glob("voices/*.bin")), None)

    def warm_up_job(self, *, thorough: bool) -> Speak:
        return Speak(text="Hi.", voice_file=self._warm_up_voice)

    def perform(self, job: Speak) -> Report:
        voice = self._voice(job.voice_file) if job.voice_file else None
        settings: dict[str, Any] = {"language": job.language} if job.language else {}
        pieces, rate = [np.zeros(0, np.float32)], 0
        for passage in _split_passages(job.text):
            result = self._pipeline.generate(passage, voice, **settings)
            pieces.append(result.speeches[0].data.reshape(-1).copy())
            rate = result.output_sample_rate
            if not self.report_progress(job):
                break
        samples = np.concatenate(pieces)
        if job.speed != 1:
            samples = change_tempo(samples, rate, job.speed)
        return Files(job=job.job, contents=[encode_audio(samples, rate, job.audio_format)])

    def _voice(self, file: str) -> ov.Tensor:
        shape = list(self._pipeline.get_speaker_embedding_shape())
        try:
            return ov.Tensor(np.fromfile(file, "<f4").reshape(shape))
        except (OSError, ValueError) as error:
            wanted = f"{math.prod(shape)} 32-bit floats"
            raise BadJob(f"the voice {Path(file).name} should hold {wanted}: {error}") from None


def _split_passages(text: str) -> list[str]:
    passages: list[str] = []
    for sentence in re.split(r"(?<=[.!?])\s+", text):
        for piece in textwrap.wrap(sentence, _PASSAGE_CHARACTERS):
            if passages and len(passages[-1]) + len(piece) < _PASSAGE_CHARACTERS:
                passages[-1] += f" {piece}"
            else:
                passages.append(piece)
    return passages
