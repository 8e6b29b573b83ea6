"""Starting on a library of GGUF files, none of which has been converted."""

import shutil
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from ovswap.bench.figures import Figure
from ovswap.bench.ports import free_port
from ovswap.bench.server import started
from ovswap.bench.setting import Setting, announce
from ovswap.errors import OvswapError

_FILES, _TOKENS = 100, 150_000
_STRING, _ARRAY = 8, 9


def library(setting: Setting) -> Iterator[Figure]:
    announce(f"a library of {_FILES} GGUF files")
    scratch, header = setting.scratch / "library", _header()
    for number in range(_FILES):
        file = scratch / f"models/publisher/model-{number}-GGUF/model-{number}-Q4_K_M.gguf"
        file.parent.mkdir(parents=True)
        file.write_bytes(header)
    starts, listings, converted = [], [], []
    for round_number in range(setting.rounds):
        port, home = free_port(), scratch / f"home-{round_number}"  # Nothing is remembered.
        arguments = ["serve", str(scratch / "models"), "--listen", str(port)]
        began = time.perf_counter()
        with started(arguments, port, setting.scratch, {"OVSWAP_HOME": str(home)}) as server:
            states = [model["state"] for model in server.models().values()]
            listings.append(time.perf_counter() - began)
            starts.append(server.start_seconds)
        if len(states) != _FILES:
            raise OvswapError(f"{len(states)} of the {_FILES} files were listed")
        converted.append(float(_conversions_begun(states, home)))
    shutil.rmtree(scratch)
    yield Figure(f"Time to /health with {_FILES} GGUF files", "s", starts, "limit", 2)
    yield Figure("Time until they are listed", "s", listings, "limit", 3)
    yield Figure("Conversions begun by then", "files", converted, "limit", 0)


def _conversions_begun(states: list[str], home: Path) -> int:
    """These files have no tensors, so a conversion would fail, and leave its lock."""
    locks = list(home.glob("cache/*/.unfinished/*.lock"))
    return max(len(locks), sum(state != "cold" for state in states))


def _header() -> bytes:
    """With a vocabulary and merges as large as Qwen's, which take about 6 MB."""

    def string(text: str) -> bytes:
        return struct.pack("<Q", len(text)) + text.encode()

    stated = {
        "general.architecture": "qwen3",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
    }
    fields = [string(key) + struct.pack("<I", _STRING) + string(v) for key, v in stated.items()]
    for key, word in ("tokens", "token"), ("merges", "token "):
        opening = string(f"tokenizer.ggml.{key}") + struct.pack("<IIQ", _ARRAY, _STRING, _TOKENS)
        fields.append(opening + b"".join(string(f"{word}{each}") for each in range(_TOKENS)))
    return b"GGUF" + struct.pack("<IQQ", 3, 0, len(fields)) + b"".join(fields)
