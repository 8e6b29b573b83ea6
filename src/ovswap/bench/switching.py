"""Switches with memory to spare, conversations across them, and what the processes keep."""

import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from ovswap.bench.baselines import Baseline, baseline, has_native
from ovswap.bench.figures import Figure
from ovswap.bench.server import Server, serving
from ovswap.bench.setting import Messages, Setting, announce, fresh_question, words
from ovswap.system import host

MB = 1e6


def native_switch(native: Baseline, folder: Path, setting: Setting) -> dict[str, float]:
    """Seconds to `loaded` and to `first_token`."""
    cache = setting.scratch / "native-cache" / str(abs(hash(folder)))
    seconds: dict[str, float] = native.run(
        "switch", folder=folder, cache=cache, messages=fresh_question()
    )
    return seconds


def native_switches(setting: Setting) -> dict[str, list[dict[str, float]]]:
    """Alternating, with a warm compile cache. Empty without the convert extra."""
    samples: dict[str, list[dict[str, float]]] = {"first": [], "second": []}
    if has_native():
        announce("native switches")
        with baseline("native", setting.scratch) as native:
            for _ in range(setting.rounds + 1):
                samples["first"].append(native_switch(native, setting.first, setting))
                samples["second"].append(native_switch(native, setting.second, setting))
    return {name: seconds[1:] for name, seconds in samples.items()}


def switching(setting: Setting) -> Iterator[Figure]:
    native = native_switches(setting)
    models = {"first": {"path": setting.first}, "second": {"path": setting.second}}
    with serving({"maxResident": 1, "models": models}, setting.scratch) as server:
        announce("switches")
        for name in 2 * list(models):
            server.chat(name, fresh_question())
        switched: dict[str, list[float]] = {name: [] for name in models}
        stayed: dict[str, list[float]] = {name: [] for name in models}
        for name in setting.rounds * 3 * list(models):
            switched[name].append(server.first_token(name, fresh_question()))
            stayed[name].append(server.first_token(name, fresh_question()))
        for name in models:
            measure, seconds = f"Switch to the {name} model", switched[name]
            natives = [sample["first_token"] for sample in native[name]]
            yield Figure(measure, "s", seconds, "faster", 12, "native", natives)
            yield Figure(measure, "s", seconds, "cost", 1.5, "no switch", stayed[name])
        yield _conversation(server, setting)
        yield _parked_memory(server, setting)
        front_bytes = psutil.Process(server.process.pid).memory_info().rss
        yield Figure("Front process, memory", "MB", [front_bytes / MB], "limit", 150)
    starts = []
    for _ in range(setting.rounds):
        with serving({"models": models}, setting.scratch) as server:
            starts.append(server.start_seconds)
    yield Figure("Front process, time to listen", "s", starts, "limit", 1.5)


def _conversation(server: Server, setting: Setting) -> Figure:
    announce("a long conversation")
    history: Messages = []

    def next_turn(length: int) -> float:
        history.extend(fresh_question(length))
        reply = server.chat("first", history, tokens=4)
        history.append({"role": "assistant", "content": reply.text})
        return reply.first_token_seconds

    next_turn(960)
    stayed, switched = [], []
    for _ in range(setting.rounds * 2):
        stayed.append(next_turn(3))
        server.chat("second", fresh_question())
        switched.append(next_turn(3))
    measure = "Next turn of a long conversation"
    return Figure(measure, "s", switched, "cost", 1.5, "no switch", stayed)


def _parked_memory(server: Server, setting: Setting) -> Figure:
    count = setting.count(120)
    announce(f"a parked worker after {count} prompts")
    for length in range(1, count + 1):
        server.chat("first", [{"role": "user", "content": words(length)}], tokens=2)
    status = server.change("park", "first")
    time.sleep(0.1)
    private_bytes = host.private_bytes(status["pid"]) if status["pid"] else 0
    note = "" if status["state"] == "parked" else "The model cannot park here, so it was unloaded."
    return Figure(
        "Parked worker, private memory", "MB", [private_bytes / MB], "limit", 150, note=note
    )
