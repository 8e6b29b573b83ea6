import json
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed

import openai
import psutil
import pytest
from support.faults import injected
from support.models import linked_copy
from support.precision import EXACT
from support.server import ONLY_ON_REQUEST, SLOW_WORKERS, ask, eventually, needs_parking

SHORT_OF_MEMORY = """
import os, psutil
real = psutil.virtual_memory
short = lambda: os.path.exists(os.environ["OVSWAP_HOME"] + "/short")
psutil.virtual_memory = lambda: real()._replace(available=1) if short() else real()
"""


@pytest.fixture
def pair(serve, tiny_chat, home):
    """Two models with the same replies, of which only one may be resident."""
    paths = {"a": tiny_chat, "b": linked_copy(tiny_chat, home / "b")}
    models = {name: {"path": path, "properties": EXACT} for name, path in paths.items()}
    config, faults = {"maxResident": 1, "models": models}, injected(home, SLOW_WORKERS)
    return lambda **more: serve(config=config | more, environment=faults)


def is_resting(pid):
    return psutil.Process(pid).cpu_percent(0.3) < 20


def test_two_cold_requests_then_a_swap_during_a_long_reply(pair, home):
    (home / "hold loads").touch()
    server = pair()
    with ThreadPoolExecutor() as clients:
        first = clients.submit(server.say, "a")
        eventually(lambda: server.models()["a"]["waiting"])
        second = clients.submit(server.say, "b")
        eventually(lambda: server.models()["b"]["waiting"])
        (home / "hold loads").unlink()
        assert second.result() == first.result()
        assert server.log.count("loaded in") == 2
        (home / "slow tokens").touch()
        stream = server.long_stream("a", 150, stream_options={"include_usage": True})
        other = clients.submit(server.say, "b")
        eventually(lambda: server.models()["b"]["waiting"])
        assert server.models()["a"]["running"] == 1
        (home / "slow tokens").unlink()
        assert list(stream)[-1].usage.completion_tokens == 150
        assert other.result() == first.result()


def test_a_busy_model_yields_to_an_overdue_request(pair, home):
    server = pair(maxWait=1)
    server.say("a")
    (home / "slow tokens").touch()
    answers = []

    def keep_busy(tokens):
        while not answers:
            list(server.long_stream("a", tokens))

    with ThreadPoolExecutor() as clients:
        loops = [clients.submit(keep_busy, tokens) for tokens in (7, 9, 11)]
        eventually(lambda: server.models()["a"]["running"] > 1)
        try:
            assert server.say("b", max_tokens=2, timeout=90)
        finally:
            answers.append("done")
    assert [loop.result() for loop in loops] == [None] * 3


def test_generation_stops_when_its_client_goes(pair, small, tiny_chat):
    # A tiny model would finish the reply by itself in the time that it is given to stop.
    models = {"a": {"path": small}, "b": {"path": tiny_chat}}
    server = pair(maxQueue=1, models=models, **ONLY_ON_REQUEST)
    body = {"model": "a", "messages": ask("Count."), "max_tokens": 8000, "ignore_eos": True}

    def connect(**fields):
        client = socket.create_connection(("127.0.0.1", server.port))
        content = json.dumps({**body, **fields})
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: "
        client.sendall(f"{head}{len(content)}\r\n\r\n{content}".encode())
        return client

    for stream in False, True:
        with connect(stream=stream):
            eventually(lambda: server.models()["a"]["running"])
            with connect(model="b", stream=stream):
                eventually(lambda: server.models()["b"]["waiting"])
                with pytest.raises(openai.RateLimitError, match="maxQueue"):
                    server.chat("b", stream=True)
            eventually(lambda: not server.models()["b"]["waiting"])
        eventually(lambda: not server.models()["a"]["running"], 10)
        eventually(lambda: is_resting(server.models()["a"]["pid"]), 10)
        assert server.states() == {"a": "resident", "b": "cold"}


def test_clients_that_drop_from_a_full_kv_cache_leave_a_working_model(serve, tiny_chat, home):
    # A token takes 1 KiB, so the cache holds only half of the six prompts.
    model = {"path": tiny_chat, "properties": EXACT, "kvCache": "364KiB", "concurrencyLimit": 6}
    server = serve(config={"models": {"a": model}}, environment=injected(home, SLOW_WORKERS))
    expected = server.say("a", "What is the capital of France?")
    assert server.models()["a"]["context_length"] == 364
    (home / "slow tokens").touch()

    def crowd(number):
        return server.chat(
            "a", f"{number} " * 40, max_tokens=200, stream=True, extra_body={"ignore_eos": True}
        )

    with ThreadPoolExecutor(6) as clients:
        streams = [clients.submit(crowd, number) for number in range(6)]
        eventually(lambda: server.models()["a"]["running"] == 6)
        with pytest.raises(openai.RateLimitError) as refusal:
            server.chat("a", stream=True)
        assert refusal.value.response.json()["error"]["type"] == "rate_limit_error"
        for stream in as_completed(streams):
            stream.result().close()
    eventually(lambda: not server.models()["a"]["running"])
    (home / "slow tokens").unlink()
    assert server.say("a", "What is the capital of France?") == expected
    crowded = server.chat("a", "1 " * 60, n=5, max_tokens=100, extra_body={"ignore_eos": True})
    assert crowded.usage.completion_tokens == 500


@needs_parking
def test_the_memory_budget_ttl_and_the_control_routes(serve, tiny_chat, other_tiny_chat):
    models = {
        "org/a:1": {"path": tiny_chat, "kvCache": "200MiB"},
        "b": {"path": other_tiny_chat, "kvCache": "200MiB", "ttl": 1},
    }
    server = serve("--memory-budget", "600MiB", config={"models": models})
    pid = server.change("load", "org/a:1")["pid"]
    server.say("b")
    assert server.states()["org/a:1"] == "parked"
    assert sum(model["memory_bytes"] for model in server.models().values()) <= 600 << 20
    eventually(lambda: server.states()["b"] == "parked")
    assert server.change("load", "org/a:1")["pid"] == pid
    status = server.change("unload", "org/a:1")
    assert (status["state"], status["pid"], status["memory_bytes"]) == ("cold", None, 0)
    assert not psutil.pid_exists(pid)
    assert server.http.post("/api/models/park/c").status_code == 404


def test_a_parked_worker_wakes_with_the_same_answer(pair):
    server = pair()
    question = "What is the capital of France?"
    expected, pid = server.say("a", question), server.models()["a"]["pid"]
    assert server.change("park", "a")["state"] == "parked"
    assert (server.say("a", question), server.models()["a"]["pid"]) == (expected, pid)


def test_with_parking_off_a_swap_ends_the_worker(pair):
    server = pair(parking=False)
    pid = server.change("load", "a")["pid"]
    server.say("b")
    assert server.states() == {"a": "cold", "b": "resident"}
    assert not psutil.pid_exists(pid)


@needs_parking
def test_an_idle_model_is_parked_when_the_machine_runs_short(serve, tiny_chat, home):
    config = {"models": {"a": {"path": tiny_chat}}}
    server = serve(config=config, environment=injected(home, SHORT_OF_MEMORY))
    assert server.change("load", "a")["state"] == "resident"
    (home / "short").touch()
    eventually(lambda: server.states()["a"] == "parked")
    assert server.say("a")
