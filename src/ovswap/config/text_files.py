"""Read text and paths as editors and shells on any system save them."""

import codecs
import os
from pathlib import Path

from ovswap.errors import ConfigError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(content: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8-sig":
            raise
        text = content.decode("cp1252")  # What Windows calls ANSI, in western locales.
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not text; save it as UTF-8") from error


def resolve_path(text: str, base: Path) -> Path:
    """Backslashes separate folders on every system, unless a name really contains one."""
    if "\0" in text:
        raise ConfigError(f"{text!r} is not a path")
    literal = base / os.path.expanduser(text)
    if "\\" in text and not os.path.exists(literal):
        literal = base / os.path.expanduser(text.replace("\\", "/"))
    return Path(os.path.abspath(literal))
