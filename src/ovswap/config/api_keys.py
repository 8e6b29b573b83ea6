from pathlib import Path

from ovswap.config.text_files import read_text
from ovswap.errors import ConfigError


def read_key_file(path: Path) -> tuple[str, ...]:
    """One key a line."""
    keys = tuple(line.strip() for line in read_text(path).splitlines() if line.strip())
    if not keys:
        raise ConfigError(f"{path} holds no API key")
    return keys
