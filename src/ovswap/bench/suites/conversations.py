"""Stored conversations: restoring a long one, and adding one to a full store."""

import contextlib
import hashlib
import random
import shutil
import struct
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import psutil

from ovswap.bench.figures import Figure
from ovswap.bench.server import Server, serving
from ovswap.bench.setting import Setting, announce
from ovswap.bench.workloads import fresh_prompt, long_prompt
from ovswap.errors import OvswapError

_CONVERSATIONS = 10_000
_PROMPT_TOKENS = 160
_TOKENS = range(300, 5000)
_MAX_VALUE_BYTES = 2 << 30
_SAVE_SECONDS = 1.5
"""A conversation is written after a second of quiet."""
_WORD = struct.Struct("<I")


class _Block(NamedTuple):
    header: dict[str, Any]
    values: bytes


def conversations(setting: Setting) -> Iterator[Figure]:
    """The same prompts before and after a restart."""
    config = {"models": {"first": {"path": setting.first}}}
    length = max(200, setting.count(4000))
    announce(f"a conversation of {length} tokens")
    prompts = [long_prompt(length) for _ in range(min(setting.rounds, 3))]
    runs = []
    for _ in "prefill", "restore":
        with serving(config, setting.scratch) as server:
            server.generate("first", fresh_prompt())
            runs.append([server.generate("first", prompt, tokens=16) for prompt in prompts])
    prefilled, restored = ([each.first_token_seconds for each in replies] for replies in runs)
    yield Figure(f"Restoring {length} tokens", "s", restored, "faster", 15, "reading", prefilled)
    changed = sum(before.text != after.text for before, after in zip(*runs, strict=True))
    yield Figure("Outputs changed by restoring", "", [changed], "limit", 0)


def full_store(setting: Setting) -> Iterator[Figure]:
    """What a new conversation costs with 10,000 stored, beside a server that began with none."""
    for engine in "paged", "stateful":
        yield from _measure_full_store(setting, engine)


def _measure_full_store(setting: Setting, engine: str) -> Iterator[Figure]:
    count = setting.count(_CONVERSATIONS)
    announce(f"new conversations with {count} stored, on the {engine} engine")
    config = {"parking": False, "models": {"first": {"path": setting.first, "engine": engine}}}
    full_home, empty_home = homes = [setting.scratch / name for name in ("full", "empty")]
    for home in homes:  # Both sides then have the model in their compile caches.
        with serving(config, setting.scratch, {"OVSWAP_HOME": str(home)}) as server:
            _complete(server, _random_tokens(_PROMPT_TOKENS))
    restorable = _fill(full_home, count)
    shutil.rmtree(empty_home / "cache/conversations")
    first_tokens: list[list[float]] = [[], []]
    saves: list[list[float]] = [[], []]
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(serving(config, setting.scratch, {"OVSWAP_HOME": str(home)}))
            for home in homes
        ]
        if restorable and _complete(servers[0], restorable) < _PROMPT_TOKENS // 2:
            raise OvswapError("the server did not accept the conversations that were made for it")
        for _ in range(3 * setting.rounds + 2):
            for side, (server, home) in enumerate(zip(servers, homes, strict=True)):
                first_token, save = _new_conversation(server, home)
                first_tokens[side].append(first_token)
                saves[side].append(save)
    for home in homes:
        shutil.rmtree(home)
    note = "" if restorable else "The stored blocks had no values, which would not have fitted."
    for what, (full, empty) in ("First token", first_tokens), ("CPU time to save", saves):
        measure = f"{what} with {count} conversations stored, {engine}"
        # The first two rounds load the model and warm it up.
        yield Figure(measure, "ms", full[2:], "cost", 1.2, "empty store", empty[2:], note)


def _new_conversation(server: Server, home: Path) -> tuple[float, float]:
    """Milliseconds to its first token, and of the worker's and the front's CPU time to save it."""
    prompt, began, asked_at = _random_tokens(_PROMPT_TOKENS), time.perf_counter(), time.time()
    _complete(server, prompt)
    first_token = time.perf_counter() - began
    pids = server.process.pid, server.models()["first"]["pid"]
    time.sleep(0.1)  # For the last of the work on those requests.
    before = sum(map(_cpu_seconds, pids))
    for _ in range(20):
        time.sleep(_SAVE_SECONDS)
        written_last = home.glob("cache/conversations/*/*/latest.recent")
        if any(file.stat().st_mtime > asked_at for file in written_last):
            return 1000 * first_token, 1000 * (sum(map(_cpu_seconds, pids)) - before)
    raise OvswapError(f"a conversation was not stored: {server.log.read_text()}")


def _complete(server: Server, prompt: list[int]) -> int:
    """Gives the number of cached tokens."""
    reply = server.request("/v1/completions", {"model": "first", "prompt": prompt, "max_tokens": 1})
    return int(reply["usage"]["prompt_tokens_details"]["cached_tokens"])


def _random_tokens(length: int) -> list[int]:
    return random.choices(_TOKENS, k=length)


def _cpu_seconds(pid: int) -> float:
    if sys.platform == "linux":  # The process's CPU clock, which is far finer than its ticks.
        return time.clock_gettime(~pid << 3 | 2)
    process = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))


def _fill(home: Path, count: int) -> list[int] | None:
    """Copy the one stored conversation, with other tokens. Gives a prompt that is then stored,
    unless the model's values are too large to copy."""
    files = list(home.glob("cache/conversations/*/*/*/*/*.block"))
    if not files:
        raise OvswapError("the model stores no conversations here")
    owner_folder, chain = files[0].parent.parent, _read_chain(files)
    has_values = count * sum(len(block.values) for block in chain) <= _MAX_VALUE_BYTES
    prompt: list[int] = []
    for _ in range(count - 1):
        parent, prompt = chain[0].header["parent"], []
        for header, values in chain:
            prompt += (tokens := _random_tokens(len(header["tokens"])))
            packed = struct.pack(f"<{len(tokens)}I", *tokens)
            key = hashlib.blake2b(parent + packed, digest_size=16).digest()
            encoded = msgspec.msgpack.encode(header | {"parent": parent, "tokens": tokens})
            content = _WORD.pack(len(encoded)) + encoded + _WORD.pack(zlib.crc32(encoded))
            (folder := owner_folder / parent.hex()[:2]).mkdir(exist_ok=True)
            block_file = folder / f"{parent.hex()}-{key.hex()}.block"
            block_file.write_bytes(content + values if has_values else content)
            children = msgspec.msgpack.encode({"version": 1, "names": [key.hex()]})
            (folder / f"{parent.hex()}.recent").write_bytes(children)
            parent = key
    return prompt if has_values else None


def _read_chain(files: list[Path]) -> list[_Block]:
    """A file is named by its parent's key and then its own."""
    by_parent = {file.stem.partition("-")[0]: file for file in files}
    (parent,) = by_parent.keys() - {file.stem.partition("-")[2] for file in files}
    chain = []
    while file := by_parent.get(parent):
        content, parent = file.read_bytes(), file.stem.partition("-")[2]
        end = _WORD.size + _WORD.unpack_from(content)[0]
        header = msgspec.msgpack.decode(content[_WORD.size : end])
        chain.append(_Block(header, content[end + _WORD.size :]))
    return chain
