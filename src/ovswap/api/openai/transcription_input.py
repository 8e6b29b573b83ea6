"""The fields that clients of OpenAI's, whisper.cpp's and other Whisper servers send."""

import contextlib
import json
import re
from typing import Any, ClassVar, Literal

from pydantic import Field, StrictBytes, model_validator

from ovswap.api.openai.languages import language_code
from ovswap.inference.requests.sampling import LOWEST_TEMPERATURE, LOWEST_TOP_P
from ovswap.inference.requests.validation import Body
from ovswap.protocol.transcription import MAX_PADDING_SECONDS, Detection, Transcribe

_DETECTION = Detection()
_MAX_PROMPT_CHARACTERS = 4000
"""The worker then keeps what fits Whisper's context."""
_NESTED_KEY = re.compile(r"(\w+)\[(\w+)\]")


class TranscriptionRequest(Body):
    model: str
    file: StrictBytes = Field(min_length=1)
    language: str = ""
    languages: list[str] = []
    prompt: str = ""
    keywords: list[str] = []
    temperature: float = Field(0, ge=0, le=2)
    top_p: float = Field(1, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    seed: int | None = None
    beam_size: int = Field(1, ge=-1, le=8)
    task: Literal["transcribe", "translate"] = "transcribe"
    translate: bool = False
    to_language: Literal["en"] | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = []
    word_timestamps: bool = False
    stream: bool = False
    vad_filter: bool | None = None
    vad_threshold: float = Field(_DETECTION.threshold, ge=0, le=1)
    vad_min_speech_duration_ms: float = Field(1000 * _DETECTION.min_speech_seconds, ge=0)
    vad_min_silence_duration_ms: float = Field(1000 * _DETECTION.min_silence_seconds, ge=0)
    vad_speech_pad_ms: float = Field(
        1000 * _DETECTION.padding_seconds, ge=0, le=1000 * MAX_PADDING_SECONDS
    )

    synonyms: ClassVar = {
        "initial_prompt": "prompt",
        "hotwords": "keywords",
        "vad": "vad_filter",
        "chunking_strategy.threshold": "vad_threshold",
        "chunking_strategy.silence_duration_ms": "vad_min_silence_duration_ms",
        "chunking_strategy.prefix_padding_ms": "vad_speech_pad_ms",
    }
    unsupported: ClassVar = {
        # OpenAI's and Groq's.
        **dict.fromkeys(("include", "known_speaker_names", "known_speaker_references", "url"), ()),
        # whisper.cpp's.
        **dict.fromkeys(("diarize", "tinydiarize", "detect_language", "max_len"), ()),
        **dict.fromkeys(("offset_t", "duration", "audio_ctx"), ()),
        # vLLM's.
        **dict.fromkeys(("frequency_penalty", "presence_penalty", "use_beam_search"), ()),
        **dict.fromkeys(("repetition_penalty", "length_penalty", "n"), (1,)),
        **dict.fromkeys(("max_completion_tokens", "min_p"), ()),
    }

    @model_validator(mode="before")
    @classmethod
    def _from_form(cls, fields: Any) -> Any:
        """A form has only strings, and clients send an empty one for a setting that is unset."""
        if not isinstance(fields, dict):
            return fields
        given: dict[str, Any] = {}
        for key, value in fields.items():
            if value == "":
                continue
            if isinstance(value, str) and key in (*cls.unsupported, "chunking_strategy"):
                with contextlib.suppress(ValueError, RecursionError):
                    value = json.loads(value.lower())
            if not (nested := _NESTED_KEY.fullmatch(key)):
                given[key] = value
            elif not nested[2].isdigit():
                given[f"{nested[1]}.{nested[2]}"] = value
            elif isinstance(items := given.setdefault(nested[1], []), list):
                items.append(value)
        if isinstance(strategy := given.get("chunking_strategy"), dict):
            given |= {f"chunking_strategy.{key}": value for key, value in strategy.items()}
        return given

    @classmethod
    def translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        # As one field, so that a request's value replaces a default of either name.
        if isinstance(language := fields.get("language"), str) and not fields.get("languages"):
            fields["languages"] = language
        for name in "languages", "keywords":
            if isinstance(fields.get(name), str):
                fields[name] = [fields[name]]
        if isinstance(kinds := fields.get("timestamp_granularities"), str):
            fields["timestamp_granularities"] = re.findall(r"\w+", kinds)
        return fields

    def job(self, *, translate: bool) -> Transcribe:
        detection = Detection(
            threshold=self.vad_threshold,
            min_speech_seconds=self.vad_min_speech_duration_ms / 1000,
            min_silence_seconds=self.vad_min_silence_duration_ms / 1000,
            padding_seconds=self.vad_speech_pad_ms / 1000,
            is_required=bool(self.vad_filter),
        )
        # Whisper takes a prompt for what was said before, and would go on with an open list.
        prompt = f"{self.prompt} {', '.join(self.keywords)}." if self.keywords else self.prompt
        codes = map(language_code, self.languages)
        return Transcribe(
            audio=self.file,
            translate=translate
            or self.translate
            or self.task == "translate"
            or bool(self.to_language),
            languages=tuple(dict.fromkeys(filter(None, codes))),
            prompt=prompt[-_MAX_PROMPT_CHARACTERS:].strip() or None,
            temperature=self.temperature if self.temperature >= LOWEST_TEMPERATURE else 0,
            top_p=max(self.top_p, LOWEST_TOP_P),
            top_k=max(self.top_k, 0),
            seed=None if self.seed is None else self.seed % 2**32,
            beams=max(self.beam_size, 1),
            words=self.word_timestamps or "word" in self.timestamp_granularities,
            detection=None if self.vad_filter is False else detection,
        )
