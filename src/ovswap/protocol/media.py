"""Jobs for speech and images."""

from ovswap.protocol.base import Job, Outcome, Property

IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 64_000_000


class Speak(Job, frozen=True, kw_only=True):
    """Answered by `Files`."""

    text: str
    voice_file: str | None = None
    language: str | None = None
    speed: float = 1
    audio_format: str = "wav"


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
