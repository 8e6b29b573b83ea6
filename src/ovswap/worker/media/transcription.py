"""Speech to text."""

import zlib
from collections.abc import Iterator

import numpy as np
import openvino_genai as genai

from ovswap.protocol.frames import Report
from ovswap.protocol.loading import Load
from ovswap.protocol.transcription import Segment, Transcribe, Transcript, Utterance
from ovswap.worker.engines.base import BadJob
from ovswap.worker.engines.threaded import ThreadedEngine, TokenWatcher
from ovswap.worker.media.recordings import decode_audio

_MAX_PROMPT_TOKENS = 200
"""The prompt and the transcript of a window share 448."""
_RATE = 16_000
_FRAME_RATE = 100
"""Of Whisper's spectrogram, in whose frames `seek` is counted."""
_MIN_SAMPLES = _RATE // 10
"""GenAI fails on a sound that is shorter than its analysis window."""


class TranscriptionEngine(ThreadedEngine[Transcribe]):
    """Runs Whisper through GenAI's pipeline, and adds the details of OpenAI's segments."""

    def __init__(self, order: Load) -> None:
        super().__init__()
        words = {"word_timestamps": True} if order.word_timestamps else {}
        self._pipeline = genai.WhisperPipeline(
            order.path, order.device, **order.properties, **words
        )

    def warm_up_job(self, *, thorough: bool) -> None:
        return None

    def warm_up(self, *, thorough: bool) -> None:
        self._pipeline.generate(np.zeros(_MIN_SAMPLES, np.float32), max_new_tokens=1)

    def perform(self, job: Transcribe) -> Report:
        config = self._config(job)
        samples = decode_audio(job.audio, _RATE)
        if not len(samples):
            raise BadJob("the file has no sound")
        seconds = len(samples) / _RATE
        if len(samples) < _MIN_SAMPLES:
            samples = np.pad(samples, (0, _MIN_SAMPLES - len(samples)))
        windows: list[list[int]] = []

        def note_window(tokens: list[int]) -> bool:
            """With timestamps on, GenAI streams all of a window's text tokens at once."""
            windows.append(tokens)
            return self.report_progress(job)

        result = self._pipeline.generate(samples, config, TokenWatcher(note_window))

        def utterance(start: float, end: float, text: str) -> Utterance:
            end = seconds if end < 0 else min(end, seconds)  # A last segment can be left open.
            return Utterance(round(min(start, end), 3), round(end, 3), text)

        phrases = [utterance(each.start_ts, each.end_ts, each.text) for each in result.chunks or ()]
        words = [utterance(w.start_ts, w.end_ts, w.word.strip()) for w in result.words or ()]
        return Transcript(
            job=job.job,
            text=result.texts[0].strip() if result.texts else "",
            language=(result.language or "").strip("<|>"),
            seconds=seconds,
            segments=list(self._segments(phrases, windows)),
            words=words,
        )

    def _segments(self, phrases: list[Utterance], windows: list[list[int]]) -> Iterator[Segment]:
        """Divide each window's tokens among its phrases, for which GenAI gives only text."""
        tokenizer, remaining = self._pipeline.get_tokenizer(), filter(None, windows)
        tokens: list[int] = []
        seek, ratio = 0, 0.0
        for phrase in phrases:
            if phrase.text and not tokens and (tokens := next(remaining, [])):
                seek, text = round(phrase.start * _FRAME_RATE), tokenizer.decode(tokens).encode()
                ratio = len(text) / len(zlib.compress(text))
            count = _token_count(tokenizer, phrase.text, tokens)
            yield Segment(phrase.start, phrase.end, phrase.text, tokens[:count], seek, ratio)
            tokens = tokens[count:]

    def _config(self, job: Transcribe) -> genai.WhisperGenerationConfig:
        config = self._pipeline.get_generation_config()
        config.return_timestamps = True  # They also let a long recording be cut between phrases.
        config.word_timestamps = job.words
        config.initial_prompt = job.prompt and self._truncate_left(job.prompt)
        if job.temperature:
            config.do_sample, config.temperature = True, job.temperature
        known = config.lang_to_id if config.is_multilingual else {"<|en|>": 0}
        if job.language and f"<|{job.language}|>" not in known:
            codes = ", ".join(sorted(token.strip("<|>") for token in known))
            raise BadJob(f"language: {job.language!r} is not one of {codes}")
        if config.is_multilingual:
            config.task = "translate" if job.translate else "transcribe"
            config.language = f"<|{job.language}|>" if job.language else None
        return config

    def _truncate_left(self, prompt: str) -> str:
        tokenizer = self._pipeline.get_tokenizer()
        while (count := tokenizer.encode(prompt, False).input_ids.size) > _MAX_PROMPT_TOKENS:
            prompt = prompt[len(prompt) - len(prompt) * _MAX_PROMPT_TOKENS // (count + 1) :]
        return prompt


def _token_count(tokenizer: genai.Tokenizer, text: str, tokens: list[int]) -> int:
    """How many leading tokens decode to the text. The tokenizer's own count is tried first."""
    if not text:
        return 0
    usual = min(tokenizer.encode(text, False).input_ids.size, len(tokens))
    counts = filter(None, (usual, *range(1, len(tokens) + 1)))
    return next((count for count in counts if tokenizer.decode(tokens[:count]) == text), usual)
