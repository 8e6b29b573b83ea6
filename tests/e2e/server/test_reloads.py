"""Changes to a running server's config and files."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import psutil
import pytest
from support.faults import injected
from support.models import linked_copy, run_ovswap
from support.precision import EXACT
from support.server import (
    FREQUENT_KEEP_ALIVES,
    SLOW_WORKERS,
    Server,
    ask,
    eventually,
    needs_parking,
)
from support.tensor_models import adder

FAULTS = """
import os, sys, time
home = os.environ["OVSWAP_HOME"]

def wait_while(name):
    while os.path.exists(f"{home}/{name}"):
        open(f"{home}/waiting", "w").close()
        time.sleep(0.02)

if "serve" in sys.orig_argv:
    import psutil
    from ovswap.chat.tokenizer import Tokenizer

    encode, stat, memory = Tokenizer.encode, os.stat, psutil.virtual_memory

    def slow_encode(self, text, **options):
        if len(text) > 2000:
            wait_while("slow tokenizer")
        return encode(self, text, **options)

    def slow_stat(path, **options):
        if "far away" in str(path):
            wait_while("slow disk")
        return stat(path, **options)

    def faulty_memory():
        if os.path.exists(f"{home}/no readings"):
            open(f"{home}/waiting", "w").close()
            raise OSError("no readings")
        return memory()

    Tokenizer.encode, os.stat, psutil.virtual_memory = slow_encode, slow_stat, faulty_memory

if "ovswap.worker" in sys.orig_argv and os.path.exists(f"{home}/loads can be slowed"):
    from ovswap.worker import loading

    load_engine = loading.load_engine

    def slow_load_engine(order):
        wait_while("slow load")
        return load_engine(order)

    loading.load_engine = slow_load_engine
"""


@pytest.fixture
def faults(home):
    return injected(home, FAULTS + FREQUENT_KEEP_ALIVES + SLOW_WORKERS)


def added(server, target):
    reply = server.http.post(
        f"/v1/models/{target}:predict", json={"instances": [[0, 0]]}, timeout=30
    )
    return reply.json()["predictions"][0][0] if reply.is_success else reply.json()["error"]


def test_a_path_that_cannot_be_read_stops_no_other_model(serve, home):
    models = {"long": {"path": home / ("x" * 300)}, "good": {"path": adder(home / "good", 1)}}
    server = serve(config={"models": models})
    assert added(server, "good") == 1 and "long cannot be loaded" in added(server, "long")
    server.write_config({"models": {"longer": {"path": home / ("y" * 300)}, **models}})
    assert "longer cannot be loaded" in server.http.post("/v1/config/reload").text
    assert added(server, "good") == 1


def test_a_request_is_tokenized_again_for_the_model_that_a_reload_gave_its_name(
    serve, tiny_chat, home, faults
):
    other = linked_copy(tiny_chat, home / "other")
    (other / "chat_template.jinja").write_text("{{ messages[0].content[:10] }}")
    server = serve(config={"models": {"a": {"path": tiny_chat}}}, environment=faults)
    (home / "slow tokenizer").touch()
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(server.chat, "a", "word " * 500, max_tokens=1)
        eventually((home / "waiting").exists)
        server.write_config({"models": {"a": {"path": other}}})
        server.http.post("/v1/config/reload").raise_for_status()
        (home / "slow tokenizer").unlink()
        assert reply.result().usage.prompt_tokens < 10


def replace_weights_and_template(folder):
    """The new template's prompts are ten characters long."""
    weights = folder / "openvino_model.bin"
    os.replace(shutil.copy(weights, folder / "draft"), weights)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content[:10] }}")


def test_streams_that_began_during_a_load_go_on_with_the_files_that_replaced_it(
    serve, tiny_chat, home, faults
):
    folder = linked_copy(tiny_chat, home / "model")
    for name in "loads can be slowed", "slow load":
        (home / name).touch()
    server = serve(config={"models": {"a": {"path": folder}}}, environment=faults)
    claude = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    chat = {"model": "a", "messages": ask("1, 2, 3, 4"), "max_tokens": 16}
    begun = []

    def as_chat():
        usage = {"include_usage": True}
        chunks = server.openai.chat.completions.create(**chat, stream=True, stream_options=usage)
        begun.append(True)
        *chunks, last = chunks
        assert {(each.id, each.created) for each in chunks} == {(last.id, last.created)}
        assert [role for each in chunks if (role := each.choices[0].delta.role)] == ["assistant"]
        return last.usage.prompt_tokens

    def as_message():
        with claude.messages.stream(**chat) as stream:
            begun.append(True)
            assert [each.type for each in stream].count("message_start") == 1
            usage = stream.get_final_message().usage
        return usage.input_tokens + usage.cache_read_input_tokens

    def as_response():
        events = server.openai.responses.create(
            model="a", input="1, 2, 3, 4", max_output_tokens=16, stream=True
        )
        begun.append(True)
        events = list(events)
        assert [each.sequence_number for each in events] == list(range(len(events)))
        assert [each.type for each in events].count("response.created") == 1
        assert events[0].response.id == events[-1].response.id and not events[-1].response.error
        return events[-1].response.usage.input_tokens

    def as_echoed_completion():
        chunks = server.openai.completions.create(
            model="a", prompt="Echo this.", echo=True, max_tokens=2, temperature=0, stream=True
        )
        begun.append(True)
        return "".join(each.choices[0].text for each in chunks if each.choices)

    with claude, ThreadPoolExecutor() as threads:
        lengths = [threads.submit(each) for each in (as_chat, as_message, as_response)]
        echoed = threads.submit(as_echoed_completion)
        try:
            eventually(lambda: len(begun) == 4 and (home / "waiting").exists())
            replace_weights_and_template(folder)
        finally:
            (home / "slow load").unlink()
        (length,) = {each.result() for each in lengths}
    assert echoed.result().count("Echo this.") == 1
    assert length == server.chat("a", "1, 2, 3, 4").usage.prompt_tokens
    assert "weights were written to" in server.log


def test_a_request_that_joins_the_load_of_replaced_files_is_prepared_again(
    serve, tiny_chat, home, faults
):
    folder = linked_copy(tiny_chat, home / "model")
    (home / "loads can be slowed").touch()
    server = serve(config={"models": {"a": {"path": folder}}}, environment=faults)
    server.say("a")
    server.change("unload", "a")
    with ThreadPoolExecutor() as threads:
        try:
            (home / "slow tokenizer").touch()
            reply = threads.submit(server.chat, "a", "word " * 500, max_tokens=1)
            eventually((home / "waiting").exists)
            (home / "slow load").touch()
            loading = threads.submit(server.change, "load", "a")
            eventually(lambda: server.states()["a"] == "loading")
            replace_weights_and_template(folder)
            server.http.post("/tokenize", json={"model": "a", "content": "a"}).raise_for_status()
            (home / "slow tokenizer").unlink()
            eventually(lambda: stages(server).count("waiting") == 1)
        finally:
            for name in "slow tokenizer", "slow load":
                (home / name).unlink(missing_ok=True)
        assert reply.result().usage.prompt_tokens < 10
        assert loading.result()["state"] == "resident"


def stages(server):
    return [each["stage"] for each in server.activity()]


def test_a_slow_disk_under_one_model_delays_nothing_else(serve, home, faults):
    models = {name: {"path": adder(home / name, 1)} for name in ("far away", "near")}
    server = serve(config={"models": models}, environment=faults)
    assert added(server, "near") == 1
    (home / "slow disk").touch()
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(added, server, "far away")
        try:
            eventually((home / "waiting").exists)
            assert added(server, "near") == 1
        finally:
            (home / "slow disk").unlink()
        assert slow.result() == 1


def test_the_watchdog_outlives_a_failure_of_other_upkeep(home, tiny_chat, faults):
    config = {"stallTimeout": 2, "models": {"a": {"path": tiny_chat}}}
    server = Server(home, config=config, environment=faults).__enter__()
    try:
        (home / "slow tokens").touch()
        stream = server.long_stream("a", timeout=30)
        (home / "no readings").touch()
        eventually((home / "waiting").exists)
        psutil.Process(server.models()["a"]["pid"]).suspend()
        with pytest.raises(openai.APIError, match="no progress for 2 s"):
            list(stream)
    finally:
        server.stop()
    assert server.log.count("A background task failed") == 1


def test_weights_that_do_not_load_leave_the_good_worker_answering(serve, tiny_chat, home):
    folder = linked_copy(tiny_chat, home / "model")
    server = serve(config={"models": {"a": {"path": folder, "properties": EXACT}}})
    expected, pid = server.say("a"), server.models()["a"]["pid"]
    with (tiny_chat / "openvino_model.bin").open("rb") as weights:
        (home / "part").write_bytes(weights.read(1 << 20))
    os.replace(home / "part", folder / "openvino_model.bin")
    assert server.say("a") == expected
    status = server.models()["a"]
    assert status["pid"] == pid and "openvino_model.bin" in status["error"]
    assert run_ovswap(home, "check", server.config_file).returncode == 1
    os.replace(shutil.copy(tiny_chat / "openvino_model.bin", home), folder / "openvino_model.bin")
    assert server.say("a") == expected and server.models()["a"]["pid"] != pid


def test_touching_a_models_files_does_not_change_its_engine(serve, tiny_chat, home):
    folder = linked_copy(tiny_chat, home / "model")
    server = serve(config={"parking": False, "models": {"a": {"path": folder}}})
    engine = server.change("load", "a")["engine"]
    for _ in range(2):
        replaced = server.models()["a"]["pid"]
        os.utime(folder / "openvino_model.xml")
        server.say("a", max_tokens=1)
        eventually(lambda: not psutil.pid_exists(replaced))  # noqa: B023
    assert server.models()["a"]["engine"] == engine


@needs_parking
def test_a_parked_model_does_not_wake_past_a_lowered_budget(serve, tiny_chat):
    models = {"a": {"path": tiny_chat, "kvCache": "1GiB"}}
    server = serve(config={"memoryBudget": "4GiB", "models": models})
    parked = server.change("park", "a")
    server.write_config({"memoryBudget": "600MiB", "models": models})
    server.http.post("/v1/config/reload").raise_for_status()
    assert server.say("a")
    status = server.models()["a"]
    assert status["pid"] != parked["pid"] and status["memory_bytes"] <= 600 << 20


def test_two_versions_keep_their_own_conversations_and_compile_caches(serve, tiny_chat, home):
    for version in "12":
        linked_copy(tiny_chat, home / "model" / version)
    model = {"path": home / "model", "engine": "stateful", "task": "text", "versions": {"all": {}}}
    server = serve(config={"models": {"a": model}})
    for version in "12":
        body = {"instances": [{"messages": ask("word " * 200)}], "max_new_tokens": 1}
        server.http.post(f"/v1/models/a/versions/{version}:predict", json=body).raise_for_status()
    server.change("unload", "a")
    assert len({file.parent for file in home.glob("cache/conversations/*/*/*/*")}) == 2
    assert len(list(home.glob("cache/compiled/*/*/*.blob"))) == 2
