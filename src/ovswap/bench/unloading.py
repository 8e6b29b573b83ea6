"""Switches without parking, as on a GPU, and stored conversations."""

import contextlib
import threading
import time
from collections.abc import Iterator

from ovswap.bench.baselines import baseline
from ovswap.bench.figures import Figure
from ovswap.bench.reloading import NAMES, application
from ovswap.bench.server import serving
from ovswap.bench.setting import Setting, announce, fresh_prompt, words
from ovswap.bench.switching import MB, native_switches
from ovswap.system import host

_PAUSE_SECONDS = 2.5
"""For the next spare worker to start."""
_REPLY_TOKENS = 32


def unloading(setting: Setting) -> Iterator[Figure]:
    cases = {"first": (setting.first, fresh_prompt), "second": (setting.second, fresh_prompt)}
    native = [each["first_token"] for each in native_switches(setting, cases)["first"]]
    models = {"first": {"path": setting.first}, "second": {"path": setting.second}}
    announce("switches without parking")
    with serving({"parking": False, "maxResident": 1, "models": models}, setting.scratch) as server:
        seconds = []
        for name in (setting.rounds + 1) * NAMES:
            seconds.append(server.first_token(name, fresh_prompt()))
            time.sleep(_PAUSE_SECONDS)
    yield Figure("Switch without parking", "s", seconds[2::2], "cost", 1, "native", native)
    with application(setting, "--parking", "false") as app:
        seconds = []
        for name in (setting.rounds + 2) * NAMES:  # It is seen to be swapped, and then cached.
            seconds.append(app.switch(name))
            time.sleep(_PAUSE_SECONDS)
    yield Figure(
        "Reload without parking", "s", seconds[4::2], "cost", 1, "native, first token", native
    )


def unloads(setting: Setting) -> Iterator[Figure]:
    count = setting.count(200)
    announce(f"{count} real unloads")
    with application(setting, "--parking", "false") as app:
        failures = app.failed_switches(count + 1, generate_every=1)
    yield Figure(f"Failures in {count} real unloads", "", [failures], "limit", 0)


def conversations(setting: Setting) -> Iterator[Figure]:
    config = {"parking": False, "models": {"first": {"path": setting.first, "engine": "stateful"}}}
    length = max(200, setting.count(4000))
    prompt = f"{words(length)}\n\nOnce upon a time"
    with baseline("llm", setting.scratch) as bare, serving(config, setting.scratch) as server:
        announce("generation on the stateful engine")
        bare.run("load", folder=setting.first)
        pid = server.change("load", "first")["pid"]
        ours, theirs = [], []
        for _ in range(setting.rounds + 1):
            began = time.perf_counter()
            server.generate("first", short := fresh_prompt(), _REPLY_TOKENS)
            ours.append(_REPLY_TOKENS / (time.perf_counter() - began))
            time.sleep(_PAUSE_SECONDS if len(ours) == 1 else 0)  # It writes its compile cache.
            theirs.append(_REPLY_TOKENS / bare.run("generate", prompt=short, tokens=_REPLY_TOKENS))
        yield Figure(
            "Generation, stateful", "tokens/s", ours[1:], "rate", 0.95, "LLMPipeline", theirs[1:]
        )
        announce(f"a prompt of {length} tokens")
        with _memory_samples(bare.process.pid) as their_peak:
            bare.run("generate", prompt=prompt, tokens=1)
        with _memory_samples(pid) as our_peak:
            read = server.generate("first", prompt, tokens=16)
        measure = f"Peak memory, {length} tokens"
        yield Figure(
            measure, "MB", [max(our_peak) / MB], "cost", 1.2, "LLMPipeline", [max(their_peak) / MB]
        )
    with serving(config, setting.scratch) as server:
        server.change("load", "first")
        restored = server.generate("first", prompt, tokens=16)
    seconds = [restored.first_token_seconds], [read.first_token_seconds]
    yield Figure(f"Restoring {length} tokens", "s", seconds[0], "faster", 15, "reading", seconds[1])
    yield Figure("Outputs changed by restoring", "", [restored.text != read.text], "limit", 0)


@contextlib.contextmanager
def _memory_samples(pid: int) -> Iterator[list[int]]:
    samples, done = [host.private_bytes(pid)], threading.Event()

    def sample() -> None:
        while not done.wait(0.05):
            samples.append(host.private_bytes(pid))

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()
