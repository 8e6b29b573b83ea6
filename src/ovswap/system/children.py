"""How to start one of ovswap's own modules as a child process."""

import os
import sys

_NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def command(module: str, *arguments: str) -> list[str]:
    # -P keeps a stray numpy.py in the user's folder from being imported.
    return [sys.executable, "-P", "-m", module, *arguments]


def inherited_environment() -> dict[str, str]:
    """Our own environment, without the key that the commands send to the server."""
    return {name: value for name, value in os.environ.items() if name != "OVSWAP_API_KEY"}


def environment(**defaults: str) -> dict[str, str]:
    return {**defaults, **inherited_environment(), **_NO_TELEMETRY, "PYTHONUTF8": "1"}
