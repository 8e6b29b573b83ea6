"""Models on the native kernels, through a server."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
from support.faults import injected
from support.models import run_ovswap, scratch_folder
from support.precision import UNROUNDED
from support.server import Server, eventually, needs_parking

from ovswap.system import host

pytestmark = pytest.mark.starts_first

ENGINES = ["paged", "stateful"]
STATEFUL_IS_LONG = ["paged", pytest.param("stateful", marks=pytest.mark.long)]
MAPPED = "of weights stay in their file"
PROSE = "The harbour master kept a ledger of every ship, its cargo and the tide it came in on. " * 9
ROUNDING = 0.1
"""8-bit activations move this model's logprobs by 0.05 on average. A wrong weight does more."""
HIDDEN_PACKAGE = "import sys; sys.modules['ovswap_kernels'] = None"
DAMAGED_LIBRARY = "import sys, damaged; sys.modules['ovswap_kernels'] = damaged"
OTHER_PROCESSOR = "import platform; platform.machine = lambda: 'aarch64'"
COUNTED_WARM_UPS = """
import os, sys
if "ovswap.worker" in sys.orig_argv:
    from ovswap.worker.engines.base import Engine
    def warm_up(self, *, thorough, real=Engine.warm_up):
        with open(os.path.join(os.environ["OVSWAP_HOME"], "warm-ups"), "a") as file:
            file.write("x")
        real(self, thorough=thorough)
    Engine.warm_up = warm_up
"""


@pytest.fixture(scope="module")
def server(small, tiny_chat):
    models = {
        "usual": {"path": small},
        "plain": {"path": small, "speculation": False},
        "tiny on the plugin": {"path": tiny_chat, "mappedWeights": False},
    }
    with scratch_folder() as home, Server(home, config={"models": models}) as server:
        yield server


def complete(server, model, prompt=PROSE, **options):
    options = {"max_tokens": 12, "temperature": 0, "logprobs": 1, **options}
    return server.openai.completions.create(model=model, prompt=prompt, **options)


def prompt_logprobs(server, model):
    (choice,) = complete(server, model, PROSE[:150], echo=True, max_tokens=0).choices
    return np.array(choice.logprobs.token_logprobs[1:])


def weight_bytes(folder):
    return (folder / "openvino_model.bin").stat().st_size


@pytest.mark.parametrize("engine", STATEFUL_IS_LONG)
def test_weights_stay_in_their_file_and_still_count_in_the_budget(serve, medium, engine):
    ours = {"path": medium, "engine": engine, "kvCache": "32MiB"}
    plugin = {**ours, "mappedWeights": False, "properties": UNROUNDED}
    # Loads are counted, and a spill in idle time would shrink the memory that is measured.
    models = {"ours": ours, "plugin": plugin}
    server = serve(config={"models": models, "prewarm": False, "parking": False})
    mapped = prompt_logprobs(server, "ours")
    assert server.log.count(MAPPED) == 1
    assert np.abs(mapped - prompt_logprobs(server, "plugin")).mean() < ROUNDING
    assert server.log.count(MAPPED) == 1
    private, repacked = (host.private_bytes(each["pid"]) for each in server.models().values())
    assert repacked - private > 0.8 * weight_bytes(medium)
    assert server.models()["ours"]["memory_bytes"] > weight_bytes(medium) + private // 2


@pytest.mark.parametrize("engine", ENGINES)
def test_the_cached_graph_is_small_and_gives_the_same_numbers(serve, small, home, engine):
    config = {"models": {"a": {"path": small, "engine": engine}}, "prewarm": False}
    server = serve(config=config, environment=injected(home, COUNTED_WARM_UPS))
    expected = prompt_logprobs(server, "a")
    server.change("unload", "a")
    (blob,) = home.rglob("*.blob")
    notes, written = blob.with_suffix(".json"), blob.stat().st_ino
    assert blob.stat().st_size < weight_bytes(small) / 20
    assert (prompt_logprobs(server, "a") == expected).all()
    assert (home / "warm-ups").read_text() == "x"  # Only an import skips it.
    assert server.log.count(MAPPED) == 2 and blob.stat().st_ino == written

    server.change("unload", "a")
    notes.write_text(json.dumps(json.loads(notes.read_bytes()) | {"version": 0}))
    assert (prompt_logprobs(server, "a") == expected).all()
    eventually(lambda: "another release of ovswap made it" in server.http.get("/api/logs").text)


def test_a_reply_is_the_same_to_the_bit_with_draft_tokens_and_in_a_batch(server):
    prompts = [f"{word}, two, three. " * 4 for word in ("One", "Red", "Up", "No", "Go", "Hi", "A")]
    alone = [complete(server, "plain", each, max_tokens=20).choices[0] for each in prompts]
    with ThreadPoolExecutor(len(prompts)) as clients:
        together = list(clients.map(lambda p: complete(server, "usual", p, max_tokens=20), prompts))
    assert [each.choices[0] for each in together] == alone
    assert sum(each.timings.get("draft_n_accepted", 0) for each in together) > 0


def test_every_instruction_set_gives_the_same_numbers(server, serve, small, home):
    oldest = serve(
        config={"models": {"a": {"path": small}}}, environment={"OVSWAP_KERNELS": "avx2"}
    )
    assert complete(oldest, "a", "Rivers").choices == complete(server, "usual", "Rivers").choices
    assert MAPPED in oldest.log
    doctor = run_ovswap(home, "doctor", "--json", OVSWAP_KERNELS="avx2")
    assert json.loads(doctor.stdout)["kernels"] == "avx2"


@needs_parking
def test_a_park_writes_no_weights_and_a_wake_reads_them_back(serve, medium, home):
    folder = shutil.copytree(medium, home / "own")  # Pages that others map cannot be paged out.
    with (folder / "openvino_model.bin").open("rb") as file:
        os.fsync(file.fileno())
    config = {"diskBudget": weight_bytes(medium) // 2, "models": {"a": {"path": folder}}}
    server = serve(config=config, environment={"OVSWAP_PAGE_OUT_PARKED": "1"})
    expected = server.say("a")
    status = server.change("park", "a")
    assert status["state"] == "parked" and status["disk_bytes"] < weight_bytes(medium) / 10

    def resident_share():
        maps = psutil.Process(status["pid"]).memory_maps()
        return sum(m.rss for m in maps if m.path.endswith("model.bin")) / weight_bytes(medium)

    assert resident_share() < 0.1
    server.change("load", "a")
    eventually(lambda: resident_share() > 0.95)
    assert server.say("a") == expected


@pytest.mark.skipif(sys.platform != "linux", reason="Windows refuses such a write")
def test_a_cut_or_changed_file_gives_no_answer_from_the_cached_graph(serve, tiny_chat, home):
    file = shutil.copytree(tiny_chat, home / "own") / "openvino_model.bin"
    server = serve(config={"models": {"a": {"path": file.parent}}})
    expected, content = server.say("a"), file.read_bytes()
    server.change("unload", "a")
    assert list(home.rglob("*.blob")) and MAPPED in server.log
    assert server.say("a") == expected != ""
    file.write_bytes(content[: len(content) // 2])
    server.change("unload", "a")
    with pytest.raises(openai.APIStatusError, match="is damaged"):
        server.say("a")
    file.write_bytes(content)
    assert server.say("a") == expected


@pytest.mark.parametrize("engine", STATEFUL_IS_LONG)
def test_a_conversation_stored_on_the_plugins_kernels_is_restored(serve, small, engine):
    # Mid-sentence, only the stored text says what follows, and no two tokens are nearly tied.
    prompt = 2 * PROSE + "The harbour"
    entry = {"path": small, "engine": engine}
    with_plugin = serve(config={"models": {"a": {**entry, "mappedWeights": False}}})
    (expected,) = complete(with_plugin, "a", prompt).choices
    with_plugin.stop()
    server = serve(config={"models": {"a": entry}})
    reply = complete(server, "a", prompt)
    assert reply.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens - 1
    (restored,) = reply.choices
    assert restored.text == expected.text and MAPPED in server.log
    assert restored.text.startswith(" master kept a ledger")
    assert restored.logprobs.token_logprobs == pytest.approx(
        expected.logprobs.token_logprobs, abs=ROUNDING
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (HIDDEN_PACKAGE, "were not built when ovswap was installed; install "),
        (OTHER_PROCESSOR, "for x86-64 processors, not aarch64"),
        (DAMAGED_LIBRARY, "library does not load"),
    ],
    ids=["not built", "other processor", "damaged"],
)
def test_without_the_kernels_the_plugin_answers_and_the_cause_is_given(
    server, serve, tiny_chat, home, fault, cause
):
    environment = injected(home, fault)
    (damaged := Path(environment["PYTHONPATH"], "damaged")).mkdir()
    for name in "__init__.py", "ovswap_kernels.so", "ovswap_kernels.dll":
        (damaged / name).write_text("# Not a library.")
    faulty = serve(config={"models": {"a": {"path": tiny_chat}}}, environment=environment)
    reply = complete(faulty, "a", "Rivers")
    assert (
        reply.choices
        == complete(
            server, "tiny on the plugin", "Rivers", extra_body={"cache_prompt": False}
        ).choices
    )
    assert reply.usage.completion_tokens == 12
    assert cause in faulty.log and MAPPED not in faulty.log
    assert cause in run_ovswap(home, "doctor", **environment).stdout
