"""Switches with memory to spare, conversations across them, and what the processes keep."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from ovswap.bench.baselines import (
    QUICK_START,
    ROUTER,
    llama_router,
    llama_server,
    native_switches,
    router_switch,
)
from ovswap.bench.figures import MB, Figure
from ovswap.bench.server import Server, serving
from ovswap.bench.setting import Setting, announce
from ovswap.bench.workloads import Messages, Prompt, fresh_prompt, fresh_question, words
from ovswap.store.inspection import inspect_model
from ovswap.system import host

_PAUSE_SECONDS = 0.3
"""Long enough for the last victim to be parked completely."""


def switching(setting: Setting) -> Iterator[Figure]:
    with_template = "Switch to the first model, chat template"
    cases: dict[str, tuple[Path, Callable[[], Prompt]]] = {
        "Switch to the first model": (setting.first, fresh_prompt),
        "Switch to the second model": (setting.second, fresh_prompt),
        with_template: (setting.first, fresh_question),
    }
    native, llama = native_switches(setting, cases), _llama_switches(setting)
    routed = _router_switches(setting) if setting.llama else []
    models = {"first": {"path": setting.first}, "second": {"path": setting.second}}
    with serving({"maxResident": 1, "models": models}, setting.scratch) as server:
        announce("switches")
        yield _first_park(server, setting)
        for name in 2 * list(models):
            server.generate(name, fresh_question())
        for measure, (_, make_prompt) in cases.items():
            name, other = ("first", "second") if "first" in measure else ("second", "first")
            switched, stayed = [], []
            for _ in range(setting.rounds * 2):
                _first_token_after_pause(server, other, fresh_prompt())
                switched.append(_first_token_after_pause(server, name, make_prompt()))
                stayed.append(_first_token_after_pause(server, name, make_prompt()))
            natives = [sample["first_token"] for sample in native[measure]]
            yield Figure(measure, "s", switched, "faster", 12, "native", natives)
            yield Figure(measure, "s", switched, "cost", 1.1, "no switch", stayed)
            if llama and measure == next(iter(cases)):
                yield Figure(measure, "s", switched, "faster", None, "llama.cpp", llama)
                yield Figure(measure, "s", switched, "faster", 25, ROUTER, routed)
        yield _conversation(server, setting)
        yield _parked_memory(server, setting)
        front_bytes = psutil.Process(server.process.pid).memory_info().rss
        yield Figure("Front process, memory", "MB", [front_bytes / MB], "limit", 150)
    starts = []
    for _ in range(setting.rounds):
        with serving({"models": models}, setting.scratch) as server:
            starts.append(server.start_seconds)
    yield Figure("Front process, time to listen", "s", starts, "limit", 1.5)


def _llama_switches(setting: Setting) -> list[float]:
    """llama-swap starts a new server for each switch. The file is in the page cache."""
    seconds = []
    for _ in range(setting.rounds + 1 if setting.llama else 0):
        with llama_server(setting, *QUICK_START) as server:
            seconds.append(server.start_seconds + server.first_token("first", fresh_prompt()))
    return seconds[1:]


def _router_switches(setting: Setting) -> list[float]:
    with llama_router(setting) as router:
        return [router_switch(router) for _ in range(setting.rounds + 1)][1:]


def _first_park(server: Server, setting: Setting) -> Figure:
    server.generate("first", fresh_question())
    written = [server.change("park", "first")["disk_bytes"] / MB]
    weights = [inspect_model(setting.first).weight_bytes / MB]
    return Figure("Written by a first park", "MB", written, "cost", 0.1, "its weights", weights)


def _first_token_after_pause(server: Server, model: str, prompt: Prompt) -> float:
    time.sleep(_PAUSE_SECONDS)
    return server.first_token(model, prompt)


def _conversation(server: Server, setting: Setting) -> Figure:
    announce("a long conversation")
    history: Messages = []

    def next_turn(length: int) -> float:
        history.extend(fresh_question(length))
        reply = server.generate("first", history, tokens=4)
        history.append({"role": "assistant", "content": reply.text})
        return reply.first_token_seconds

    next_turn(960)
    stayed, switched = [], []
    for _ in range(setting.rounds * 2):
        stayed.append(next_turn(3))
        server.generate("second", fresh_prompt())
        time.sleep(_PAUSE_SECONDS)
        switched.append(next_turn(3))
    measure = "Next turn of a long conversation"
    return Figure(measure, "s", switched, "cost", 1.1, "no switch", stayed)


def _parked_memory(server: Server, setting: Setting) -> Figure:
    count = setting.count(120)
    announce(f"a parked worker after {count} prompts")
    for length in range(1, count + 1):
        server.generate("first", words(length), tokens=2)
    status = server.change("park", "first")
    private_bytes = host.private_bytes(status["pid"]) if status["pid"] else 0
    note = "" if status["state"] == "parked" else "The model cannot park here, so it was unloaded."
    return Figure(
        "Parked worker, private memory", "MB", [private_bytes / MB], "limit", 60, note=note
    )
