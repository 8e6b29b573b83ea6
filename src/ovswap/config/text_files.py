"""Read text and paths as editors and shells on any system save them."""

import codecs
import functools
import logging
import os
from pathlib import Path

from ovswap.errors import ConfigError

_EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NOT_TEXT = "is not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark"
_warn_once = functools.cache(logging.getLogger("ovswap").warning)


def decode_text(content: bytes, file: Path | None = None) -> str:
    """Decode by the byte-order mark, or else as UTF-8 or Windows-1252. Any other code page looks
    like the last, so a `file` that is read as that gets a warning."""
    from bs4.dammit import UnicodeDammit

    if content in _EMPTY_FILES:  # The library takes an empty result for a failure.
        return ""
    # Latin-1 takes any bytes, which keeps the library from trying a statistical detector.
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252", "latin-1"])
    text = decoded.unicode_markup or ""
    if "\0" in text or decoded.original_encoding == "latin-1":
        raise UnicodeDecodeError("utf-8", content, 0, len(content), f"it {_NOT_TEXT}")
    if file and decoded.original_encoding == "cp1252":
        _warn_once(f"{file} is not UTF-8, so it was read as Windows-1252; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} {_NOT_TEXT}; save it as UTF-8") from error


def resolve_path(text: str, base: Path) -> Path:
    """Backslashes separate folders on every system, unless a name really contains one."""
    if "\0" in text:
        raise ConfigError(f"{text!r} is not a path")
    literal = base / os.path.expanduser(text)
    if "\\" in text and not os.path.exists(literal):
        literal = base / os.path.expanduser(text.replace("\\", "/"))
    return Path(os.path.abspath(literal))
