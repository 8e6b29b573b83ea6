"""What serving costs beside calling OpenVINO GenAI directly."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from ovswap.bench.figures import Figure
from ovswap.bench.server import Server, serving
from ovswap.bench.suites.baselines import Baseline, baseline
from ovswap.bench.suites.setting import Setting, announce, fresh_question

_REPLY_TOKENS = 32
_SPARE_SECONDS = 3


def overhead(setting: Setting) -> Iterator[Figure]:
    with serving({"models": {"first": {"path": setting.first}}}, setting.scratch) as server:
        yield _cold_loads(server, setting)
        with baseline("genai", setting.scratch) as bare:
            bare.run("load", folder=setting.first, messages=fresh_question())
            for when in "before", "after":
                if when == "after":
                    server.change("park", "first")
                for streams in 1, 8:
                    yield _throughput(server, bare, streams, when, setting)


def _cold_loads(server: Server, setting: Setting) -> Figure:
    announce("cold loads")
    ours, theirs = [], []
    for _ in range(setting.rounds):
        server.change("unload", "first")
        time.sleep(_SPARE_SECONDS)
        with baseline("genai", setting.scratch) as bare:
            theirs.append(bare.run("load", folder=setting.first, messages=fresh_question()))
        ours.append(server.first_token("first", fresh_question()))
    time.sleep(_SPARE_SECONDS)
    return Figure("Cold load", "s", ours, "cost", 1.05, "GenAI", theirs)


def _throughput(
    server: Server, bare: Baseline, streams: int, when: str, setting: Setting
) -> Figure:
    measure = f"Generation, {streams} at once, {when} parking"
    announce(measure.lower())
    ours, theirs = [], []
    with ThreadPoolExecutor(streams) as clients:
        # Taking turns gives both the same share of whatever else the machine is doing.
        for _ in range(setting.rounds + 1):
            questions = [fresh_question() for _ in range(streams)]
            seconds = bare.run("generate", questions=questions, tokens=_REPLY_TOKENS)
            theirs.append(streams * _REPLY_TOKENS / seconds)
            began = time.perf_counter()
            list(clients.map(lambda each: server.generate("first", each, _REPLY_TOKENS), questions))
            ours.append(streams * _REPLY_TOKENS / (time.perf_counter() - began))
    return Figure(measure, "tokens/s", ours[1:], "rate", 0.95, "GenAI", theirs[1:])
