"""Join what was piped to a command with its prompt, as `ollama run` does."""

import sys
import threading

from ovswap.config.text_files import decode_text
from ovswap.errors import OvswapError
from ovswap.store.progress import print_status
from ovswap.system import host

_REMINDER_SECONDS = 3


def with_piped_input(prompt: str | None) -> str | None:
    """The input comes first. None means that there is a terminal to converse at, and no prompt."""
    if host.has_keyboard():
        return prompt
    try:
        text = decode_text(_read_to_the_end()) if sys.stdin else ""
    except UnicodeDecodeError:
        raise OvswapError("standard input is not text; save it as UTF-8") from None
    if not text.strip() and prompt is None:
        raise OvswapError(
            "there is nothing to ask: standard input is empty, and no prompt is given"
        )
    return " ".join(filter(None, (text, prompt)))


def _read_to_the_end() -> bytes:
    """Read standard input with no timeout, since a silent pipe may be a slow writer's."""
    waiting = "Waiting for standard input to end"
    reminder = threading.Timer(_REMINDER_SECONDS, print_status, [waiting])
    reminder.start()
    try:
        return sys.stdin.buffer.read()
    except OSError:  # nohup leaves it open for writing only.
        return b""
    finally:
        reminder.cancel()
