"""Each name gets the revision and the weights that it asks for."""

import json
import os
import re
import shutil

import pytest
from support import tiny
from support.hub import local_hub
from support.models import run_ovswap
from support.tensor_models import adder

SUMS = "Example/sums"
PAGE = f"https://huggingface.co/{SUMS}"


@pytest.fixture
def hub(home):
    with local_hub({SUMS: adder(home / "main", 9)}, home / "hf") as hub:
        for number in 1, 2:
            commit = str(number) * 40
            hub.revisions[f"v{number}"] = commit, adder(home / f"v{number}", number)
            hub.revisions[commit] = hub.revisions[f"v{number}"]
        hub.run = lambda *arguments: run_ovswap(home, *arguments, **hub.environment)
        yield hub


def added(server, model):
    reply = server.http.post(f"/v1/models/{model}:predict", json={"instances": [[0, 0]]})
    return reply.json()["predictions"][0][0]


def test_revisions_are_served_side_by_side_and_a_plain_name_gets_none_of_them(hub, serve):
    named = [f"old={PAGE}/tree/v1", f"new={PAGE}/tree/v2", f"plain={SUMS}"]
    for environment in hub.environment, {"HF_HUB_OFFLINE": "1"}:
        server = serve("serve", *named, environment=environment)
        assert [added(server, name) for name in ("old", "new", "plain")] == [1, 2, 9]
        server.stop()
    listed = [each["id"] for each in json.loads(hub.run("list", "--json").stdout)["models"]]
    assert listed == [SUMS, f"{SUMS}+1111111", f"{SUMS}+2222222"]
    assert hub.run("rm", listed[1]).returncode == 0
    assert list(serve("serve").models()) == [listed[0], listed[2]]


def test_a_pull_keeps_the_revision_that_a_server_was_given(hub, serve):
    hub.run("pull", SUMS, "--revision", "1" * 40)
    hub.requests.clear()
    server = serve("serve", f"old={PAGE}/tree/v1", f"plain={SUMS}", environment=hub.environment)
    assert not [path for _, path, _ in hub.requests if "/resolve/" in path]
    assert hub.run("pull", SUMS, "--revision", "v2").returncode == 0
    assert (added(server, "old"), added(server, "plain")) == (1, 2)


def test_new_weights_with_the_old_size_and_time_get_nothing_of_the_old_ones(serve, home):
    model = shutil.copytree(tiny.random_decoder(), home / "model")
    tuned = shutil.copytree(model, home / "tuned")
    weights = bytearray((tuned / "openvino_model.bin").read_bytes())
    graph = (tuned / "openvino_model.xml").read_text()
    constants = re.findall(r'v_proj\.weight[^>]*>\s*<data[^>]*offset="(\d+)" size="(\d+)"', graph)
    for offset, size in (map(int, each) for each in constants):
        weights[offset : offset + size] = bytes(size)
    (tuned / "openvino_model.bin").write_bytes(weights)
    for file in *model.iterdir(), *tuned.iterdir():
        os.utime(file, (1, 1))
    config = {"models": {"model": {"path": model}, "tuned": {"path": tuned}}}

    def complete(server, name="model"):
        reply = server.openai.completions.create(
            model=name, prompt=list(range(300, 600)), max_tokens=8, temperature=0
        )
        return reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens

    def replace_weights(source):
        os.replace(shutil.copy2(source / "openvino_model.bin", home), model / "openvino_model.bin")

    server = serve(config=config)
    (old, _), (new, _) = complete(server), complete(server, "tuned")
    server.stop()
    replace_weights(model)  # Another inode is not enough to lose the conversation.
    server = serve(config=config)
    text, cached = complete(server)
    assert text == old != new and cached > 250
    replace_weights(tuned)
    assert complete(server) == (new, 0)
    server.stop()
    assert complete(serve(config=config))[0] == new
