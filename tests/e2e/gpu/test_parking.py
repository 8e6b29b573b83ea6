"""Workers that stay alive on the GPU plugin. The simulated GPU cannot page, so these show only
that they answer rightly, free what they can, and are unloaded when that goes wrong."""

import functools

import numpy as np
import psutil
import pytest
from e2e.gpu import models, rig
from e2e.gpu.models import QUESTIONS, TOKENS
from support import faults
from support.models import scratch_folder
from support.server import ONLY_ON_REQUEST, eventually

pytestmark = [pytest.mark.long, pytest.mark.starts_first]

STORY = " ".join(f"Ship {number} left at {(number * 7 + 9) % 24}." for number in range(11, 38))
"""After this one, with or without a question mark, the best tokens stay 0.13 apart."""
KV_BYTES = 64 << 20
TURNS = 200

# The CPU that stands in for the GPU is shared with other tests, and these models are tiny. So a
# wake is given a real GPU's load to beat, and a step may vary more than on a real one.
LOAD_SECONDS = 2
WIDE_MARGINS = f"""
import sys, time
if "serve" in sys.orig_argv:
    from ovswap.scheduler import wake_judge
    wake_judge.MAX_SLOWDOWN = 10
    from ovswap.runtime.planning import planner
    planner._MIN_DEVICE_LOAD_SECONDS = {LOAD_SECONDS}
if "ovswap.worker" in sys.orig_argv:
    from ovswap.worker import loading
    build = loading.build_engine
    loading.build_engine = lambda order: time.sleep({LOAD_SECONDS}) or build(order)
"""

on_both_kinds = pytest.mark.parametrize("discrete", [False, True], ids=["integrated", "discrete"])


@pytest.fixture(scope="module")
def folder():
    """Also the servers' home, so that each model is compiled once."""
    with scratch_folder() as folder:
        models.large_opposites(folder / "a", folder / "b")
        yield folder


@pytest.fixture(scope="module")
def expected(folder):
    """What the CPU says. To the other questions, `b`'s best tokens are closer than f16's error."""
    prompts = {"a": (*QUESTIONS, STORY, STORY + "?"), "b": QUESTIONS[:1]}
    entries = {f"cpu-{name}": {"path": folder / name, **rig.EXACT_CPU} for name in "ab"}
    with rig.GpuServer(folder, {"models": entries}) as server:
        texts = {
            (name, prompt): say(server, f"cpu-{name}", prompt)
            for name in "ab"
            for prompt in prompts[name]
        }
    assert texts["a", QUESTIONS[0]] != texts["b", QUESTIONS[0]]
    return texts


def say(server, model, prompt=QUESTIONS[0]):
    if prompt in QUESTIONS:
        return server.say(model, prompt, max_tokens=TOKENS)
    return complete(server, model, prompt).choices[0].text


def complete(server, model, prompt):
    create = functools.partial(server.openai.completions.create, max_tokens=TOKENS, temperature=0)
    return create(model=model, prompt=prompt)


def config_of(folder, engine="paged", **more):
    entries = {
        name: {"path": folder / name, "engine": engine, "kvCache": KV_BYTES} for name in "ab"
    }
    return {"parkDevices": True, "maxResident": 1, "models": entries, **more}


def park(server, model):
    assert server.change("park", model)["state"] == "parked"


@pytest.fixture
def start(folder, monkeypatch):
    """Starts a server that has judged no wake yet, unless it `remembers`."""
    injected = faults.injected(folder, WIDE_MARGINS)
    monkeypatch.setenv("PYTHONPATH", injected["PYTHONPATH"])

    def start(config, *, remembers=False, **device):
        if not remembers:
            (folder / "cache/wakes.json").unlink(missing_ok=True)
        return rig.GpuServer(folder, config, **device)

    return start


def pids(server):
    return {name: model["pid"] for name, model in server.models().items()}


def all_programs(server, model):
    """The plugin compiles some in the background, so this waits until the worker is at rest."""
    worker = psutil.Process(pids(server)[model])
    eventually(lambda: worker.cpu_percent(0.5) < 5)
    return server.programs(model)


def problems(server):
    return {name: model["parking_problem"] for name, model in server.models().items()}


@on_both_kinds
def test_two_live_workers_take_turns_and_nothing_grows(start, folder, expected, discrete):
    def take_turns(count):
        for turn in range(count):
            name, question = ("b", QUESTIONS[0]) if turn % 2 else ("a", QUESTIONS[turn % 3])
            assert say(server, name, question) == expected[name, question]

    def holdings():
        for name in "ab":
            park(server, name)
        programs = [all_programs(server, name) for name in "ab"]
        return programs, np.array([server.device_memory(name) for name in "ab"])

    config = config_of(folder)
    for entry in config["models"].values():
        entry["speculation"] = False  # It tries new sizes of step, and each has its own kernels.
    with start(config, discrete=discrete) as server:
        take_turns(4 * len(QUESTIONS))  # The plugin makes some kernels for each shape it meets.
        workers, (programs, memory) = pids(server), holdings()
        take_turns(TURNS)
        later_programs, later_memory = holdings()
        assert (pids(server), later_programs) == (workers, programs)
        # The plugin's small buffers come and go. One lost at each wake would double their number.
        assert (later_memory <= 1.1 * memory).all()
        assert problems(server) == {"a": None, "b": None}
        events = server.http.get("/api/timeline").json()["events"]
        assert sum(event["change"] == "woken" for event in events) >= TURNS


@on_both_kinds
@pytest.mark.parametrize("engine", ["paged", "stateful"])
def test_a_park_stores_the_conversation_and_frees_its_cache(
    start, folder, expected, engine, discrete
):
    with start(config_of(folder, engine, **ONLY_ON_REQUEST), discrete=discrete) as server:
        assert say(server, "a", STORY) == expected["a", STORY]
        worker, (_, resident) = pids(server)["a"], server.device_memory("a")
        park(server, "a")
        programs, (_, parked) = all_programs(server, "a"), server.device_memory("a")
        # Two layers' keys and values in f16. The plugin keeps room for 128 tokens of a new state.
        state_bytes = (len(STORY) - 128) * 2 * 2 * 64 * 2
        assert resident - parked >= (KV_BYTES * 0.99 if engine == "paged" else state_bytes)
        server.change("load", "a")
        eventually(lambda: engine != "paged" or server.device_memory("a")[1] > KV_BYTES)
        assert all_programs(server, "a") == programs
        reply = complete(server, "a", STORY + "?")
        assert reply.choices[0].text == expected["a", STORY + "?"]
        assert reply.usage.prompt_tokens_details.cached_tokens == len(STORY)
        assert pids(server)["a"] == worker


@pytest.mark.parametrize("engine", ["batched", "sequential"])
def test_genais_engines_answer_alike_after_a_wake(start, folder, expected, engine):
    with start(config_of(folder, engine, **ONLY_ON_REQUEST)) as server:
        assert say(server, "a") == expected["a", QUESTIONS[0]]
        worker = pids(server)["a"]
        for question in QUESTIONS:
            park(server, "a")
            assert say(server, "a", question) == expected["a", question]
        assert pids(server)["a"] == worker


@on_both_kinds
def test_a_device_error_at_a_wake_loses_no_request(start, folder, expected, discrete):
    config = config_of(folder, **ONLY_ON_REQUEST)
    with start(config, discrete=discrete) as server:
        say(server, "a")
        park(server, "a")
        failing = pids(server)["a"]
        server.fail_next_kernel("a")
        stream = server.chat("a", QUESTIONS[0], max_tokens=TOKENS, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        assert text == expected["a", QUESTIONS[0]] and pids(server)["a"] != failing
        assert "a: it will be unloaded instead of parked, since its device failed" in server.log
        assert say(server, "b") == expected["b", QUESTIONS[0]]
        assert server.states() == {"a": "cold", "b": "resident"}
    with start(config, discrete=discrete, remembers=True) as server:
        assert problems(server) == {"a": "its device failed after a wake", "b": None}
    with start(config, discrete=discrete, remembers=True, driver="2.0") as server:
        assert problems(server) == {"a": None, "b": None}


def test_a_device_error_loses_no_request_without_parking_either(start, folder, expected):
    with start(config_of(folder, parkDevices=False, **ONLY_ON_REQUEST)) as server:
        say(server, "a")
        failing = pids(server)["a"]
        server.fail_next_kernel("a")
        assert say(server, "a", QUESTIONS[1]) == expected["a", QUESTIONS[1]]
        assert pids(server)["a"] != failing


@on_both_kinds
def test_a_slow_wake_is_the_models_last(start, folder, expected, discrete):
    with start(config_of(folder, **ONLY_ON_REQUEST), discrete=discrete) as server:
        for _ in range(2):  # The second load is surely from the compile cache.
            server.change("unload", "a")
            say(server, "a")
        park(server, "a")
        server.delay_next_kernel("a", 5 * LOAD_SECONDS)
        for name in "aba":
            assert say(server, name) == expected[name, QUESTIONS[0]]
        assert "and a load " in problems(server)["a"] and "may be" not in problems(server)["a"]
        assert server.states() == {"a": "resident", "b": "parked"}
        say(server, "b")
        assert server.states() == {"a": "cold", "b": "resident"}


def test_a_worker_that_a_wake_has_slowed_is_replaced(start, folder, expected):
    with start(config_of(folder, **ONLY_ON_REQUEST)) as server:
        say(server, "a")
        park(server, "a")
        server.slow_kernels("a", 0.012)
        for _ in range(2):  # One slow step could be noise.
            assert say(server, "a") == expected["a", QUESTIONS[0]]
            state = server.change("park", "a")["state"]
        assert state == "cold" and "more slowly after a wake" in problems(server)["a"]


@on_both_kinds
def test_where_the_driver_does_not_page_every_model_is_unloaded(start, folder, expected, discrete):
    with start(config_of(folder, **ONLY_ON_REQUEST), discrete=discrete) as server:
        for name in "ba":
            server.change("unload", "b")
            say(server, name)
        park(server, "a")
        server.hold_memory("a")
        assert say(server, "b") == expected["b", QUESTIONS[0]]
        assert server.states() == {"a": "cold", "b": "resident"}
        assert all(
            "could not get the device's memory" in each for each in problems(server).values()
        )
        assert server.models()["b"]["engine"] == "paged" and server.hit_compile_cache("b")
