"""Entries with their own defaults, which share a worker."""

import openai
import pytest
from support.models import scratch_folder
from support.server import Server, ask

PIRATE = "You are a pirate."
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def server(tiny_chat):
    models = {
        "plain": {"path": tiny_chat},
        "pirate": {"path": tiny_chat, "systemPrompt": PIRATE},
        "terse": {"base": "plain", "defaults": {"max_tokens": 3, "temperature": 0}},
        "short": {"path": tiny_chat, "contextLength": 64},
        "mistaken": {"path": tiny_chat, "defaults": {"temperature": "warm"}},
    }
    config = {"models": models, "maxResident": 1}
    with scratch_folder() as home, Server(home, config=config) as server:
        yield server


def post(server, path, **body):
    return server.http.post(path, json=body).raise_for_status().json()


def test_a_system_prompt_applies_where_the_request_has_none(server):
    def prompt(model, *messages):
        return post(server, "/apply-template", model=model, messages=[*messages, *ask("Hi")])

    assert PIRATE in prompt("pirate")["prompt"] and PIRATE not in prompt("plain")["prompt"]
    assert prompt("pirate", SYSTEM) == prompt("plain", SYSTEM)


@pytest.mark.parametrize(
    ("path", "body", "own_limit", "count"),
    [
        (
            "/v1/chat/completions",
            {"messages": ask("Count to 20.")},
            {"max_tokens": 5},
            "completion_tokens",
        ),
        (
            "/v1/chat/completions",
            {"messages": ask("Count to 20.")},
            {"max_completion_tokens": 5},
            "completion_tokens",
        ),
        ("/v1/completions", {"prompt": "1, 2,"}, {"max_tokens": 5}, "completion_tokens"),
        ("/v1/responses", {"input": "Count to 20."}, {"max_output_tokens": 5}, "output_tokens"),
        (
            "/api/chat",
            {"messages": ask("Count to 20.")},
            {"options": {"num_predict": 5}},
            "eval_count",
        ),
        ("/completion", {"prompt": "1, 2,"}, {"n_predict": 5}, "tokens_predicted"),
    ],
)
def test_a_default_gives_way_to_the_client_in_each_dialect(server, path, body, own_limit, count):
    for fields, expected in (body, 3), (body | own_limit, 5):
        reply = post(server, path, model="terse", stream=False, **fields)
        assert reply.get("usage", reply)[count] == expected


def test_a_context_length_and_a_bad_default_affect_only_their_own_entries(server):
    with pytest.raises(openai.BadRequestError, match="contextLength"):
        server.say("short", "word " * 100)
    with pytest.raises(openai.BadRequestError, match=r"temperature.*in the model's defaults"):
        server.say("mistaken", temperature=None)
    assert server.say("plain", "word " * 100)


def test_the_entries_share_one_worker_which_is_counted_once(server):
    for name in "plain", "pirate", "terse", "short":
        server.say(name)
    models = server.models().values()
    assert {each["state"] for each in models} == {"resident"}
    assert len({each["pid"] for each in models}) == 1
    assert sum(bool(each["memory_bytes"]) for each in models) == 1
    server.change("unload", "pirate")
    assert set(server.states().values()) == {"cold"}
