"""Jobs for speech and images."""

from ovswap.protocol.base import Job, Outcome, Property

IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 64_000_000


class Speak(Job, frozen=True, kw_only=True):
    """Answered by a `Sound` for each sentence or so, or by one for the whole text."""

    text: str
    voice_file: str | None = None
    speaker: int | None = None
    """Of a Piper voice that has several."""
    language: str | None = None
    speed: float = 1
    audio_format: str = "wav"
    is_streamed: bool = False
    phonemizer_folder: str | None = None
    """Where piper-tts is installed, if not beside ovswap."""


class Sound(Outcome, frozen=True, kw_only=True):
    """The next bytes of an audio file."""

    content: bytes
    is_finished: bool

    @property
    def is_last(self) -> bool:
        return self.is_finished


class Draw(Job, frozen=True, kw_only=True):
    """Answered by `Files`."""

    prompt: str
    settings: dict[str, Property]
    """Fields of GenAI's ImageGenerationConfig."""
    image: bytes | None = None
    mask: bytes | None = None
    image_format: str = "png"


class Files(Outcome, frozen=True, kw_only=True):
    contents: list[bytes]
