"""Text to speech with GenAI's pipeline, and the streaming that every speech engine shares."""

import math
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openvino as ov
import openvino_genai as genai

from ovswap.protocol.frames import Report
from ovswap.protocol.loading import Load
from ovswap.protocol.media import Sound, Speak
from ovswap.worker.engines.base import BadJob
from ovswap.worker.engines.threaded import ThreadedEngine
from ovswap.worker.media.audio_files import AudioEncoder, Samples

_PASSAGE_CHARACTERS = 400
"""SpeechT5 reads 600 at most, and a job can only be cancelled between passages."""


class Utterance(NamedTuple):
    samples: Samples
    rate: int


def encode_speech(
    job: Speak,
    utterances: Iterable[Utterance],
    tempo: float,
    report: Callable[[Speak, Report | None], bool],
) -> Sound:
    """Report each utterance's bytes before the next is made, and give the end of the file.

    `report` is the engine's `report_progress`.
    """
    encoder = None
    for samples, rate in utterances:
        encoder = encoder or AudioEncoder(
            job.audio_format, rate, tempo, is_streamed=job.is_streamed
        )
        content = encoder.add(samples)
        sound = Sound(job=job.job, content=content, is_finished=False) if content else None
        if not report(job, sound):
            break
    if encoder is None:
        raise BadJob("input has nothing that this voice can say")
    return Sound(job=job.job, content=encoder.finish(), is_finished=True)


class SpeechEngine(ThreadedEngine[Speak]):
    """Runs SpeechT5, and Kokoro as OpenVINO IR."""

    def __init__(self, order: Load) -> None:
        super().__init__()
        self._pipeline = genai.Text2SpeechPipeline(order.path, order.device, **order.properties)
        self._warm_up_voice = next(map(str, Path(order.path).glob("voices/*.bin")), None)

    def warm_up_job(self, *, thorough: bool) -> Speak:
        return Speak(text="Hi.", voice_file=self._warm_up_voice)

    def perform(self, job: Speak) -> Report:
        return encode_speech(job, self._utterances(job), job.speed, self.report_progress)

    def _utterances(self, job: Speak) -> Iterator[Utterance]:
        voice = self._voice(job.voice_file) if job.voice_file else None
        settings: dict[str, Any] = {"language": job.language} if job.language else {}
        for passage in _split_passages(job.text):
            result = self._pipeline.generate(passage, voice, **settings)
            yield Utterance(result.speeches[0].data.reshape(-1).copy(), result.output_sample_rate)

    def _voice(self, file: str) -> ov.Tensor:
        shape = list(self._pipeline.get_speaker_embedding_shape())
        try:
            return ov.Tensor(np.fromfile(file, "<f4").reshape(shape))
        except (OSError, ValueError) as error:
            wanted = f"{math.prod(shape)} 32-bit floats"
            raise BadJob(f"the voice {Path(file).name} should hold {wanted}: {error}") from None


def _split_passages(text: str) -> list[str]:
    """The first sentence stands alone, so that the sound begins soon."""
    passages: list[str] = []
    for sentence in re.split(r"(?<=[.!?])\s+", text):
        for piece in textwrap.wrap(sentence, _PASSAGE_CHARACTERS):
            if len(passages) > 1 and len(passages[-1]) + len(piece) < _PASSAGE_CHARACTERS:
                passages[-1] += f" {piece}"
            else:
                passages.append(piece)
    return passages
