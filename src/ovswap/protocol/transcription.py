"""The job that turns speech into text."""

import msgspec

from ovswap.protocol.base import Job, Outcome


class Transcribe(Job, frozen=True, kw_only=True):
    audio: bytes
    translate: bool = False
    language: str | None = None
    prompt: str | None = None
    temperature: float = 0
    words: bool = False


class Utterance(msgspec.Struct, frozen=True):
    start: float
    end: float
    text: str


class Segment(Utterance, frozen=True):
    """A phrase. Whisper hears 30 seconds at a time, and the last two fields are that window's."""

    tokens: list[int]
    seek: int
    """Where the window's first phrase starts, in hundredths of a second."""
    compression_ratio: float


class Transcript(Outcome, frozen=True, kw_only=True):
    text: str
    language: str
    seconds: float
    segments: list[Segment]
    words: list[Utterance]
