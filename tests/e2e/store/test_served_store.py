"""From an empty store to a first chat, and looking after the store from then on."""

import json

import pytest
from e2e.store.pulling import pull_through
from support.faults import injected
from support.hub import local_hub
from support.models import linked_copy, run_ovswap
from support.server import eventually
from support.tensor_models import adder

from ovswap.bench.ports import free_port

CHAT, SUMS, OTHER = "Example/chat", "Example/sums", "Example/other"
KILLED_BEFORE_REPLACING = """
import os
from ovswap.store import replacing
replacing.replace_folder = lambda *_: os._exit(1)
"""


@pytest.fixture
def hub(tiny_chat, home):
    sums = adder(home / "sums", 1)
    folders = {CHAT: linked_copy(tiny_chat, home / "chat"), SUMS: sums, OTHER: sums}
    with local_hub(folders, home / "hf") as hub:
        hub.run = lambda *arguments: run_ovswap(home, *arguments, **hub.environment)
        yield hub


def add(server, model=SUMS):
    reply = server.http.post(f"/v1/models/{model}:predict", json={"instances": [[1, 2]]})
    return reply.json().get("predictions", reply.status_code)


@pytest.mark.parametrize(
    "arguments",
    [[], pytest.param(["--config", "empty.yaml"], marks=pytest.mark.long)],
    ids=["none", "empty"],
)
def test_the_store_is_served_as_it_changes(hub, serve, home, arguments):
    (home / "empty.yaml").touch()
    server = serve("serve", *arguments, environment=hub.environment, cwd=home)
    assert server.models() == {} and "ovswap pull" in server.log
    hub.run("pull", f"https://huggingface.co/{SUMS}/tree/main")
    assert add(server) == [[2, 3]]
    assert pull_through(server, model=OTHER)["state"] == "done"
    server.stop()
    server = serve("serve", *arguments, cwd=home)
    assert add(server) == add(server, OTHER) == [[2, 3]]
    assert "is serving" in hub.run("rm", OTHER).stderr
    eventually(lambda: list(server.models()) == [SUMS])


def test_a_config_serves_its_own_models_and_those_pulled_through_it(hub, serve, home):
    for name in "mine", "theirs":
        (home / f"{name}.yaml").write_text("models: {listed: {path: sums}}")
    server = serve("serve", "--config", home / "mine.yaml", environment=hub.environment)
    hub.run("pull", OTHER)
    pull_through(server, model=SUMS)
    server.stop()
    assert list(serve("serve", "--config", home / "mine.yaml").models()) == ["listed", SUMS]
    assert list(serve("serve", "--config", home / "theirs.yaml").models()) == ["listed"]


def test_run_pulls_and_starts_a_server_or_uses_the_one_that_is_running(hub, serve, home):
    options = "Say hello.", "--max-tokens", "8", "--temperature", "0", "--server"
    # No reply comes from a cached prefix, whose rounding could decide a near tie differently.
    port = free_port()
    alone = run_ovswap(home / "alone", "run", CHAT, *options, port, **hub.environment)
    assert alone.returncode == 0 and "which fits" in alone.stderr, alone.stderr
    assert "no ovswap answers" in hub.run("ps", "--server", port).stderr
    server = serve("serve", environment=hub.environment)
    joined = hub.run("run", CHAT, *options, server.port)
    assert "Starting a server" not in joined.stderr
    said = server.say(CHAT, extra_body={"cache_prompt": False})
    assert said and joined.stdout == alone.stdout == f"{said}\n"
    assert "answered 404" in hub.run("run", "Example/absent", *options, server.port).stderr


def test_a_pull_waits_out_a_429_and_says_what_will_not_fit(hub):
    hub.outages["GET"], hub.sizes["model.bin"] = [429, 429], 1 << 60
    refused = hub.run("pull", SUMS)
    assert refused.stderr.count("waiting 1 s") == 2 and "of disk while it is" in refused.stderr
    assert not [path for _, path, _ in hub.requests if "/resolve/" in path]


def test_a_served_model_is_updated_only_by_a_revision_that_is_whole(hub, serve, home):
    broken = adder(home / "broken", 9)
    (broken / "model.xml").write_text("<net")
    for branch, commit, folder in ("v2", "2", adder(home / "v2", 2)), ("bad", "b", broken):
        hub.revisions[branch] = hub.revisions[commit * 40] = commit * 40, folder
    hub.run("pull", SUMS)
    server = serve("serve")
    assert add(server) == [[2, 3]]
    assert "is up to date" in hub.run("pull", SUMS, "--revision", "main").stderr
    assert "no such branch" in hub.run("pull", SUMS, "--revision", "v3").stderr
    assert "damaged" in hub.run("pull", SUMS, "--revision", "bad").stderr
    assert add(server) == [[2, 3]]
    assert hub.run("pull", SUMS, "--revision", "v2").returncode == 0
    assert add(server) == [[3, 4]]

    def unfinished():
        return json.loads(hub.run("doctor", "--json").stdout)["folders"]["unfinished pulls"][
            "bytes"
        ]

    hub.run("pull", SUMS, "--revision", "bad")
    assert unfinished() == 0
    # Only a pull that is killed cannot clean up.
    killed = injected(home, KILLED_BEFORE_REPLACING) | hub.environment
    run_ovswap(home, "pull", SUMS, "--revision", "main", **killed)
    assert unfinished() > 0 and "Freed" in hub.run("prune").stdout and unfinished() == 0
    assert add(server) == [[3, 4]]


def test_a_reload_shows_in_the_log_in_ps_and_in_the_metrics(serve, home):
    models = {"a": {"path": adder(home / "a", 1)}}
    server = serve(config={"models": models})
    for change, outcome, line in (
        ({"maxResident": "many"}, "refused", "Keeping the last good config"),
        ({"models": models | {"b": {"path": "gone"}}}, "partly accepted", "not all of it"),
        ({}, "accepted", "Reloaded the config\n"),
    ):
        server.write_config({"models": models} | change)
        server.http.post("/v1/config/reload")
        assert f"was {outcome}" in run_ovswap(home, "ps", "--server", server.port).stdout
        metrics = server.http.get("/metrics").text
        assert f'ovswap_config_reloads_total{{outcome="{outcome}"}} 1' in metrics
        assert f"last_reload_successful {int(outcome == 'accepted')}" in metrics
        assert line in server.log
