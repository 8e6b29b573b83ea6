"""Speech to text."""

import contextlib
import re
import secrets
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import openvino_genai as genai

from ovswap.protocol.frames import Report
from ovswap.protocol.loading import Load
from ovswap.protocol.transcription import Segment, Transcribe, Transcript, Utterance
from ovswap.worker.engines.base import BadJob
from ovswap.worker.engines.threaded import ThreadedEngine, TokenWatcher
from ovswap.worker.media.audio_files import Samples
from ovswap.worker.media.recordings import decode_audio
from ovswap.worker.media.speech_windows import WINDOW_SECONDS, fit_to_speech, speech_within, windows
from ovswap.worker.media.voice_activity import RATE, Span, VoiceActivity, VoiceDetector

_MAX_PROMPT_TOKENS = 200
"""The prompt and the transcript of a window share 448."""
_FRAME_RATE = 100
"""Of Whisper's spectrogram, in whose frames `seek` is counted."""
_MIN_SAMPLES = RATE // 10
"""GenAI fails on a sound that is shorter than its analysis window."""
_LANGUAGE_SECONDS = 10
"""A first window that is shorter does not decide the language alone."""
_MISSED_SECONDS = 1.5
"""With this much speech after its last phrase, Whisper has stopped early."""
_CROSS_ATTENTION = re.compile(rb'name="[^"]*encoder_attn[^"]*" type="ScaledDotProductAttention"')


class _Cancelled(Exception):
    """Nobody is waiting for the job any more."""


class TranscriptionEngine(ThreadedEngine[Transcribe]):
    """Finds the speech in a recording, and has GenAI's Whisper hear it a window at a time."""

    def __init__(self, order: Load) -> None:
        super().__init__()
        self._why_no_words = _why_no_word_times(order)
        self._searches_beams = not order.device.startswith("NPU")
        words = {} if self._why_no_words else {"word_timestamps": True}
        self._pipeline = genai.WhisperPipeline(
            order.path, order.device, **order.properties, **words
        )
        self._detector = VoiceDetector()

    def warm_up_job(self, *, thorough: bool) -> None:
        return None

    def warm_up(self, *, thorough: bool) -> None:
        silence = np.zeros(_MIN_SAMPLES, np.float32)
        self._pipeline.generate(silence, max_new_tokens=1, word_timestamps=False)

    def perform(self, job: Transcribe) -> Report:
        language, seconds = "", 0.0
        with contextlib.suppress(_Cancelled):
            config = self._config(job)
            samples = decode_audio(job.audio, RATE, lambda: self._go_on(job))
            if not (seconds := len(samples) / RATE):
                raise BadJob("the file has no sound")
            activity = self._detector.analyse(samples, job.detection, lambda: self._go_on(job))
            for transcript in self._transcripts(job, config, activity):
                self._go_on(job, transcript)
            language = (config.language or "").strip("<|>") if config.is_multilingual else "en"
        return Transcript(job=job.job, language=language, seconds=seconds, is_finished=True)

    def _go_on(self, job: Transcribe, report: Report | None = None) -> None:
        if not self.report_progress(job, report):
            raise _Cancelled

    def _transcripts(
        self, job: Transcribe, config: genai.WhisperGenerationConfig, activity: VoiceActivity
    ) -> Iterator[Transcript]:
        """Also sets the language in `config`, once it is known."""
        waiting = deque(windows(activity, job.detection.padding_seconds if job.detection else 0))
        starts_briefly = len(waiting) > 1 and waiting[0].seconds < _LANGUAGE_SECONDS
        if starts_briefly and config.is_multilingual and not config.language:
            config.language = f"<|{self._detect_language(job, activity, waiting)}|>"
        while waiting:
            window = waiting.popleft()
            transcript = self._hear(job, config, activity, window)
            if config.is_multilingual:
                config.language = f"<|{transcript.language}|>"
            yield transcript
            if activity.is_detected and transcript.segments:
                rest = Span(max(transcript.segments[-1].end, window.start + 1), window.end)
                missed = speech_within(activity.speech, rest)
                if sum(each.seconds for each in missed) > _MISSED_SECONDS:
                    waiting.appendleft(rest)

    def _detect_language(self, job: Transcribe, activity: VoiceActivity, spans: deque[Span]) -> str:
        """From a window's worth of the first speech, with the long pauses left out."""
        sound, limit = np.zeros(0, np.float32), WINDOW_SECONDS * RATE
        for span in spans:
            if len(sound := np.concatenate([sound, activity.sound(span)])) >= limit:
                break
        config = self._config(job)
        config.return_timestamps = config.word_timestamps = False
        config.max_new_tokens = 1
        result = self._pipeline.generate(_long_enough(sound[:limit]), config)
        self._go_on(job)
        return str(result.language).strip("<|>")

    def _hear(
        self,
        job: Transcribe,
        config: genai.WhisperGenerationConfig,
        activity: VoiceActivity,
        window: Span,
    ) -> Transcript:
        tokens: list[int] = []

        def note_tokens(text_tokens: list[int]) -> bool:
            tokens.extend(text_tokens)
            return self.report_progress(job)

        sound = _long_enough(activity.sound(window))
        result = self._pipeline.generate(sound, config, TokenWatcher(note_tokens))

        def placed(start: float, end: float, bounds: Span) -> Span:
            start, end = (
                min(max(window.start + t, bounds.start), bounds.end) for t in (start, end)
            )
            span = fit_to_speech(activity.speech, Span(start, end))
            return Span(round(span.start, 3), round(span.end, 3))

        tokenizer, timed_words = self._pipeline.get_tokenizer(), iter(result.words or ())
        phrases: list[tuple[Span, str, list[int]]] = []
        words: list[Utterance] = []
        for chunk in result.chunks or ():
            count = _token_count(tokenizer, chunk.text, tokens)
            own_tokens, tokens = tokens[:count], tokens[count:]
            # Whisper's input is padded to 30 s with silence, in which it can invent a phrase.
            if chunk.text.strip() and chunk.start_ts < window.seconds:
                end = WINDOW_SECONDS if chunk.end_ts < 0 else chunk.end_ts  # It was left open.
                phrases.append((placed(chunk.start_ts, end, window), chunk.text, own_tokens))
        for word in _words_of([token for *_, own in phrases for token in own], timed_words):
            unused = Span(words[-1].end if words else window.start, window.end)
            words.append(Utterance(*placed(word.start_ts, word.end_ts, unused), word.word.strip()))
        return Transcript(
            job=job.job,
            language=(result.language or "").strip("<|>"),
            seconds=len(activity.samples) / RATE,
            segments=_segments(phrases),
            words=words,
        )

    def _config(self, job: Transcribe) -> genai.WhisperGenerationConfig:
        if job.words and self._why_no_words:
            raise BadJob(f"timestamp_granularities: {self._why_no_words}")
        if job.beams > 1 and not self._searches_beams:
            raise BadJob("beam_size: an NPU cannot search with beams; leave it out")
        config = self._pipeline.get_generation_config()
        config.return_timestamps = True
        config.word_timestamps = job.words
        config.initial_prompt = job.prompt and self._truncate_left(job.prompt)
        if job.temperature:
            config.do_sample, config.temperature = True, job.temperature
            config.top_p, config.top_k = job.top_p, job.top_k or config.top_k
            config.rng_seed = secrets.randbits(32) if job.seed is None else job.seed
        elif job.beams > 1:
            config.num_beams = job.beams
        known = config.lang_to_id if config.is_multilingual else {"<|en|>": 0}
        for language in job.languages:
            if f"<|{language}|>" not in known:
                codes = ", ".join(sorted(token.strip("<|>") for token in known))
                raise BadJob(f"language: {language!r} is not one of {codes}")
        if config.is_multilingual:
            config.task = "translate" if job.translate else "transcribe"
            allowed = [f"<|{language}|>" for language in job.languages]
            config.language = allowed[0] if len(allowed) == 1 else None
            config.lang_to_id = {token: known[token] for token in allowed or known}
        return config

    def _truncate_left(self, prompt: str) -> str:
        tokenizer = self._pipeline.get_tokenizer()
        while (count := tokenizer.encode(prompt, False).input_ids.size) > _MAX_PROMPT_TOKENS:
            prompt = prompt[len(prompt) - len(prompt) * _MAX_PROMPT_TOKENS // (count + 1) :]
        return prompt


def _why_no_word_times(order: Load) -> str | None:
    """GenAI times words by the scores of certain cross-attention heads, and fails without them."""
    if not order.word_timestamps:
        return f"on {order.device}, word times need wordTimestamps in the model's config"
    folder = Path(order.path)
    settings = folder / "generation_config.json"
    heads = genai.WhisperGenerationConfig(settings).alignment_heads if settings.exists() else []
    layers = len(_CROSS_ATTENTION.findall((folder / "openvino_decoder_model.xml").read_bytes()))
    if not layers:
        return "this export of the model cannot give word times; convert it again"
    if not heads or any(layer >= layers for layer, _ in heads):
        return "word times need this model's own alignment_heads in its generation_config.json"
    return None


def _long_enough(sound: Samples) -> Samples:
    return np.pad(sound, (0, max(_MIN_SAMPLES - len(sound), 0)))


def _segments(phrases: list[tuple[Span, str, list[int]]]) -> list[Segment]:
    if not phrases:
        return []
    whole = "".join(text for _, text, _ in phrases).encode()
    seek, ratio = round(phrases[0][0].start * _FRAME_RATE), len(whole) / len(zlib.compress(whole))
    return [Segment(*span, text, tokens, seek, ratio) for span, text, tokens in phrases]


def _words_of(
    tokens: list[int], words: Iterator[genai.WhisperWordTiming]
) -> Iterator[genai.WhisperWordTiming]:
    """Those that spell the tokens. GenAI also times the words of a phrase that it then discards."""
    position = 0
    for word in words:
        if tokens[position : position + len(word.token_ids)] == word.token_ids:
            position += len(word.token_ids)
            yield word


def _token_count(tokenizer: genai.Tokenizer, text: str, tokens: list[int]) -> int:
    """How many leading tokens decode to the text. The tokenizer's own count is tried first."""
    if not text:
        return 0
    usual = min(tokenizer.encode(text, False).input_ids.size, len(tokens))
    counts = filter(None, (usual, *range(1, len(tokens) + 1)))
    return next((count for count in counts if tokenizer.decode(tokens[:count]) == text), usual)
