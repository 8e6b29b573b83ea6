import json
import time

import pytest
from support.faults import injected
from support.models import run_ovswap
from support.precision import EXACT
from support.server import eventually, needs_parking

LEDGER = " ".join(f"Crate {number} holds {number * 7 % 23} pears." for number in range(40))
# A load ahead is weighed by measured load times, which for tiny models are mostly noise.
EQUAL_LOAD_TIMES = """
import sys
if "serve" in sys.orig_argv:
    from ovswap.runtime.planning import planner
    planner._load_seconds = lambda facts, measured: 1
"""


@pytest.fixture
def config(tiny_chat, other_tiny_chat):
    paths = {"a": tiny_chat, "b": other_tiny_chat}
    return {"models": {name: {"path": path, "properties": EXACT} for name, path in paths.items()}}


def complete(server, model):
    prompt = f"{LEDGER} {model.upper()} knows that crate 3 holds"
    reply = server.openai.completions.create(
        model=model, prompt=prompt, max_tokens=6, temperature=0
    )
    return reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens


def timeline(server):
    return server.http.get("/api/timeline").json()


def take_turns_until_a_is_predicted(server, config):
    """Gives each model's answer. The turns are learned while both fit, so they cost no swaps."""
    answers = {}

    def take_turns(rounds):
        for name in "ab" * rounds:
            text, _ = complete(server, name)
            assert answers.setdefault(name, text) == text

    def last_activation():
        events = timeline(server)["events"]
        return [each for each in events if each["change"] in ("loading", "woken")][-1]

    take_turns(15)
    server.write_config(config | {"maxResident": 1})
    server.http.post("/v1/config/reload").raise_for_status()
    for name in "ab":
        server.change("park", name)
    take_turns(1)
    eventually(lambda: last_activation()["model"] == "a")
    assert last_activation()["ahead"] and "% likely, in about" in last_activation()["reason"]
    assert answers["a"] != answers["b"]
    return answers


def test_the_next_model_is_loaded_ahead_with_its_conversation_even_after_a_restart(
    serve, config, home
):
    config["parking"] = False
    server = serve(config=config, environment=injected(home, EQUAL_LOAD_TIMES))
    answers = take_turns_until_a_is_predicted(server, config)
    eventually(lambda: server.states() == {"a": "resident", "b": "cold"})
    assert "restore" in server.models()["a"]["load_phases"]
    conversations = home / "cache/conversations"
    moved = conversations.rename(home / "moved")  # So only memory can hold the tokens.
    text, cached = complete(server, "a")
    assert text == answers["a"] and cached > 400
    assert timeline(server)["guesses"]["right"] >= 1
    assert 'ovswap_guesses_total{model="a",outcome="right"}' in server.http.get("/metrics").text
    assert "a: loading ahead (" in server.log and "a: was asked for, as guessed" in server.log
    server.stop()
    assert list(moved.rglob("*.block"))

    habits = home / "cache/habits.json"
    assert "Crate" not in habits.read_text() and json.loads(habits.read_text())["successors"]
    server = serve(config=config | {"maxResident": 1})
    # Only a load into empty memory is sure to be made. One that evicts is weighed by load times.
    (ahead,) = eventually(lambda: [n for n, state in server.states().items() if state != "cold"])
    assert f"{ahead}: loading ahead (" in server.log
    (other,) = answers.keys() - {ahead}
    assert complete(server, other)[0] == answers[other]
    assert timeline(server)["guesses"]["wrong"] >= 1

    assert run_ovswap(home, "forget").returncode == 0
    server.stop()
    assert json.loads(habits.read_text())["successors"] == []


@needs_parking
def test_a_parked_model_is_woken_ahead_unless_a_client_parked_it(serve, config):
    server = serve(config=config)
    answers = take_turns_until_a_is_predicted(server, config)
    assert server.states() == {"a": "resident", "b": "parked"}
    assert "a: waking ahead (" in server.log
    server.change("park", "a")
    assert complete(server, "b")[0] == answers["b"]
    time.sleep(1)
    assert server.states() == {"a": "parked", "b": "resident"}
    assert complete(server, "a")[0] == answers["a"]
