"""The job that turns speech into text."""

import msgspec

from ovswap.protocol.base import Job, Outcome

MAX_PADDING_SECONDS = 1.0


class Detection(msgspec.Struct, frozen=True, kw_only=True):
    """The voice detector's settings."""

    threshold: float = 0.35
    """Below Silero's usual 0.5, since lost speech is worse than a wasted window."""
    min_speech_seconds: float = 0.09
    min_silence_seconds: float = 0.25
    padding_seconds: float = 0.4
    """How much Whisper also hears before and after the speech."""
    is_required: bool = False
    """Whether to fail on a platform that has no detector."""


class Transcribe(Job, frozen=True, kw_only=True):
    audio: bytes
    translate: bool = False
    languages: tuple[str, ...] = ()
    """The codes to choose among. With none, it may be any that the model knows."""
    prompt: str | None = None
    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    seed: int | None = None
    beams: int = 1
    words: bool = False
    detection: Detection | None = Detection()


class Utterance(msgspec.Struct, frozen=True):
    start: float
    end: float
    text: str


class Segment(Utterance, frozen=True):
    """A phrase. The last two fields describe the window in which Whisper heard it."""

    tokens: list[int]
    seek: int
    """Where the window's first phrase starts, in hundredths of a second."""
    compression_ratio: float


class Transcript(Outcome, frozen=True, kw_only=True):
    """What was said in one window. An empty one with `is_finished` follows the last."""

    language: str
    seconds: float
    """The length of the whole recording."""
    segments: list[Segment] = []
    words: list[Utterance] = []
    is_finished: bool = False

    @property
    def is_last(self) -> bool:
        return self.is_finished
