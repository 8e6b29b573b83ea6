"""Real models on the native kernels, through a server."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
from support.models import run_ovswap
from support.precision import UNROUNDED
from support.server import eventually, needs_parking

from ovswap.system import host

EITHER_ENGINE = pytest.mark.parametrize("engine", ["paged", "stateful"])
MAPPED = "of weights stay in their file"
PROSE = "The harbour master kept a ledger of every ship, its cargo and the tide it came in on. " * 9
ROUNDING = 0.1
"""8-bit activations move this model's logprobs by 0.05 on average. A wrong weight does more."""
HIDDEN_PACKAGE = "import sys; sys.modules['ovswap_kernels'] = None"
DAMAGED_LIBRARY = "import sys, damaged; sys.modules['ovswap_kernels'] = damaged"
OTHER_PROCESSOR = "import platform; platform.machine = lambda: 'aarch64'"


def complete(server, model, prompt=PROSE, **options):
    options = {"max_tokens": 12, "temperature": 0, "logprobs": 1, **options}
    return server.openai.completions.create(model=model, prompt=prompt, **options)


def prompt_logprobs(server, model):
    (choice,) = complete(server, model, PROSE[:150], echo=True, max_tokens=0).choices
    return np.array(choice.logprobs.token_logprobs[1:])


def weight_bytes(folder):
    return (folder / "openvino_model.bin").stat().st_size


@EITHER_ENGINE
def test_weights_stay_in_their_file_and_still_count_in_the_budget(serve, medium, engine):
    ours = {"path": medium, "engine": engine, "kvCache": "32MiB"}
    plugin = {**ours, "mappedWeights": False, "properties": UNROUNDED}
    server = serve(config={"models": {"ours": ours, "plugin": plugin}})
    mapped = prompt_logprobs(server, "ours")
    assert server.log.count(MAPPED) == 1
    assert np.abs(mapped - prompt_logprobs(server, "plugin")).mean() < ROUNDING
    assert server.log.count(MAPPED) == 1
    private, repacked = (host.private_bytes(each["pid"]) for each in server.models().values())
    assert repacked - private > 0.8 * weight_bytes(medium)
    assert server.models()["ours"]["memory_bytes"] > weight_bytes(medium) + private // 2


@EITHER_ENGINE
def test_the_cached_graph_is_small_and_gives_the_same_numbers(serve, small, home, engine):
    server = serve(config={"models": {"a": {"path": small, "engine": engine}}})
    expected = prompt_logprobs(server, "a")
    server.change("unload", "a")
    (blob,) = home.rglob("*.blob")
    notes, written = blob.with_suffix(".json"), blob.stat().st_ino
    assert blob.stat().st_size < weight_bytes(small) / 20
    assert (prompt_logprobs(server, "a") == expected).all()
    assert server.models()["a"]["load_phases"]["warm_up"] < 0.001  # Only an import skips it.
    assert server.log.count(MAPPED) == 2 and blob.stat().st_ino == written

    server.change("unload", "a")
    notes.write_text(json.dumps(json.loads(notes.read_bytes()) | {"version": 0}))
    assert (prompt_logprobs(server, "a") == expected).all()
    eventually(lambda: "another release of ovswap made it" in server.http.get("/api/logs").text)


def test_a_reply_is_the_same_to_the_bit_guessed_or_not_alone_or_in_a_batch(serve, small):
    models = {"usual": {"path": small}, "plain": {"path": small, "speculation": False}}
    server = serve(config={"models": models})
    prompts = [f"{word}, two, three. " * 4 for word in ("One", "Red", "Up", "No", "Go", "Hi", "A")]
    alone = [complete(server, "plain", each, max_tokens=30).choices[0] for each in prompts]
    with ThreadPoolExecutor(len(prompts)) as clients:
        together = list(clients.map(lambda p: complete(server, "usual", p, max_tokens=30), prompts))
    assert [each.choices[0] for each in together] == alone
    assert sum(each.timings.get("draft_n_accepted", 0) for each in together) > 0


def test_every_instruction_set_gives_the_same_numbers(serve, small):
    config = {"models": {"a": {"path": small}}}
    best, oldest = (serve(config=config, environment={"OVSWAP_KERNELS": k}) for k in ("", "avx2"))
    assert complete(best, "a", "Rivers").choices == complete(oldest, "a", "Rivers").choices
    assert MAPPED in oldest.log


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
def test_a_cut_or_changed_file_gives_no_answer_from_the_cached_graph(serve, small, home):
    file = shutil.copytree(small, home / "own") / "openvino_model.bin"
    server = serve(config={"models": {"a": {"path": file.parent}}})
    expected, content = server.say("a"), file.read_bytes()
    server.change("unload", "a")
    assert server.say("a") == expected
    file.write_bytes(content[: len(content) // 2])
    server.change("unload", "a")
    with pytest.raises(openai.APIStatusError, match="is damaged"):
        server.say("a")
    file.write_bytes(content)
    assert server.say("a") == expected


@EITHER_ENGINE
def test_a_conversation_stored_on_the_plugins_kernels_is_restored(serve, small, engine):
    # Mid-sentence, only the stored text says what follows, and no two tokens are nearly tied.
    prompt = 5 * PROSE + "The harbour"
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
)
def test_without_the_kernels_the_plugin_answers_and_the_cause_is_given(
    serve, small, home, fault, cause
):
    (home / "sitecustomize.py").write_text(fault)
    (home / "damaged").mkdir()
    for name in "__init__.py", "ovswap_kernels.so", "ovswap_kernels.dll":
        (home / "damaged" / name).write_text("# Not a library.")
    server = serve(config={"models": {"a": {"path": small}}}, environment={"PYTHONPATH": home})
    assert "Paris" in server.say("a", "What is the capital of France?", max_tokens=12)
    assert cause in server.log and MAPPED not in server.log
    assert cause in run_ovswap(home, "doctor", PYTHONPATH=str(home)).stdout
