import os
import signal
import tempfile
from pathlib import Path

import psutil
import pytest
from support.models import linked_copy
from support.precision import EXACT
from support.server import eventually, needs_parking

pytestmark = needs_parking


@pytest.mark.parametrize("mapped", [True, False])
@pytest.mark.parametrize("turns", [3, pytest.param(12, marks=pytest.mark.long)])
def test_output_after_any_number_of_parks_is_that_of_an_unparked_worker(
    serve, small, mapped, turns
):
    # Speculation sizes its steps by their times, and a step's size changes the last digits.
    exact = {"path": small, "speculation": False, "mappedWeights": mapped}
    models = {"parked": exact, "unparked": {**exact, "pin": True}}
    server = serve(config={"models": models}, environment={"OVSWAP_PAGE_OUT_PARKED": "1"})
    pid = server.change("load", "parked")["pid"]
    story = "Tell me about rivers."
    for turn in range(turns):
        options = {"max_tokens": 12, "logprobs": True}
        if turn % 3 == 2:
            options |= {"temperature": 0.9, "seed": turn}
        ours, theirs = (server.chat(name, story, **options).choices[0] for name in models)
        assert ours == theirs
        story += " " + ours.message.content
        status = server.change("park", "parked")
        assert (status["state"], status["pid"]) == ("parked", pid)
    private = {name: psutil.Process(s["pid"]).memory_info() for name, s in server.models().items()}
    weights = (small / "openvino_model.bin").stat().st_size
    parked, unparked = (memory.rss - memory.shared for memory in private.values())
    assert parked < unparked < weights if mapped else unparked - parked > weights * 0.8
    assert psutil.Process(pid).environ()["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] == "16"


def test_a_bus_error_is_a_crash_like_any_other(serve, tiny_chat):
    server = serve(config={"models": {"a": {"path": tiny_chat, "properties": EXACT}}})
    expected = server.say("a")
    pid = server.change("park", "a")["pid"]
    (spill,) = (fd for fd in Path(f"/proc/{pid}/fd").iterdir() if "spill" in os.readlink(fd))
    os.truncate(spill, 0)
    assert server.say("a") == expected
    # Python names the first fault, then dumps stacks from the lost memory, which can be a SIGSEGV.
    assert signal.SIGBUS.name in server.log or "Fatal Python error: Bus error" in server.log
    assert server.models()["a"]["pid"] != pid


def test_a_home_in_memory_means_unloading_and_one_warning(serve, tiny_chat, home):
    paths = {"a": tiny_chat, "b": linked_copy(tiny_chat, home / "b")}
    models = {name: {"path": path, "properties": EXACT} for name, path in paths.items()}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        config = {"maxResident": 1, "loadAhead": False, "models": models}
        server = serve(config=config, environment={"OVSWAP_HOME": in_memory})
        assert server.say("a") == server.say("b")
        assert server.states() == {"a": "cold", "b": "resident"}
        assert server.log.count("tmpfs") == 1
        server.stop()


def test_a_spill_beyond_the_disk_budget_means_unloading(serve, tiny_chat):
    server = serve(config={"diskBudget": "320KiB", "models": {"a": {"path": tiny_chat}}})
    server.say("a", "rivers " * 1500)
    assert server.change("park", "a")["state"] == "cold"
    assert "diskBudget" in server.log


def test_prewarming_parks_every_model_so_that_the_first_request_loads_nothing(serve, small, home):
    other = linked_copy(small, home / "other")
    server = serve("serve", f"a={small}", f"b={other}", "--max-resident", "1")
    eventually(lambda: server.states() == {"a": "parked", "b": "parked"})
    pids = {name: model["pid"] for name, model in server.models().items()}
    for name in "abab":
        assert "Paris" in server.say(name, "What is the capital of France?", max_tokens=12)
        assert server.states() == {"a": "parked", "b": "parked", name: "resident"}
    assert {name: model["pid"] for name, model in server.models().items()} == pids
