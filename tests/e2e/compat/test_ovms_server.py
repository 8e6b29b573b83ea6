import json

import openai
import pytest
from support.hub import local_hub
from support.models import linked_copy, run_ovswap
from support.recipe import recipe
from support.server import ask, eventually, needs_parking

from ovswap.bench.ports import free_port

LOOPBACK = "--rest_port", "{port}", "--rest_bind_address", "127.0.0.1"


def write_graph(folder, model, options=""):
    folder.mkdir(exist_ok=True)
    (folder / "graph.pbtxt").write_text(
        'node { calculator: "HttpLLMCalculator" node_options {'
        "[type.googleapis.com/mediapipe.LLMCalculatorOptions] {"
        f'models_path: "{model.as_posix()}" device: "GPU" {options} }} }} }}',
        encoding="utf-8",
    )


def list_only(config, *names):
    entries = [{"name": name, "base_path": name} for name in names]
    config.write_text(json.dumps({"model_config_list": [], "mediapipe_config_list": entries}))


def test_the_llama_swap_recipe(serve, small, tiny_chat, home):
    names = "Example/one", "Example/two"
    with local_hub({names[0]: small, names[1]: tiny_chat}, home / "hf") as hub:
        for name in names:
            options = "--target_device CPU --cache_dir .ov_cache --tool_parser hermes3"
            command = f"--pull --task text_generation --model_name {name} {options}"
            result = run_ovswap(home, *command.split(), **hub.environment)
            assert result.returncode == 0, result.stderr
    assert run_ovswap(home, "--list_models").stdout.splitlines()[2:] == list(names)
    config = home / "config.yaml"
    config.write_text(recipe(names[0]))
    server = serve("-listen", "127.0.0.1:{port}", "-watch-config", cwd=home)
    chunks = server.chat(names[0], "What is the capital of France?", max_tokens=12, stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in chunks)
    pid = server.models()[names[0]]["pid"]
    config.write_text(recipe(*names))
    eventually(lambda: names[1] in server.models())
    assert server.models()[names[0]]["pid"] == pid
    body = {"messages": ask("Hi"), "max_tokens": 1}
    assert server.http.post(f"/upstream/{names[1]}/chat/completions", json=body).status_code == 200
    assert [each["model"] for each in server.http.get("/running").json()["running"]] == [names[1]]
    assert all(child.cmdline()[3].startswith("ovswap.") for child in server.descendants())
    assert run_ovswap(home, "check", cwd=home).returncode == 0


@needs_parking
def test_an_application_that_switches_by_reloading(serve, tiny_chat, home):
    config = home / "config.json"
    write_graph(home / "a", tiny_chat)
    write_graph(home / "b", tiny_chat, "max_num_seqs: 8")
    list_only(config)
    flags = "--port", free_port(), "--config_path", config, "--file_system_poll_wait_seconds", 0
    server = serve(*LOOPBACK, *flags, "--device", "CPU")
    pids = {}
    for name, other in "ab", "ba", "ab", "ba":
        list_only(config, name)
        statuses = server.http.post("/v1/config/reload").raise_for_status().json()
        assert server.states() == {name: "resident"}
        assert pids.setdefault(name, server.models()[name]["pid"]) == server.models()[name]["pid"]
        assert statuses[name]["model_version_status"][0]["state"] == "AVAILABLE"
        ready = [server.http.get(f"/v2/models/{each}/ready").status_code for each in (name, other)]
        assert ready == [200, 404]
    assert statuses["a"]["model_version_status"][0]["state"] == "END"

    stream = server.long_stream("b", 1000)
    list_only(config, "a")
    server.http.post("/v1/config/reload").raise_for_status()
    assert list(stream)[-1].choices[0].finish_reason == "length"

    for file, cause in (
        (home / "a/graph.pbtxt", "last good settings"),
        (config, "config.json, line"),
    ):
        file.write_bytes(file.read_bytes()[:60])
        refusal = server.http.post("/v1/config/reload")
        assert (refusal.status_code, cause in refusal.json()["error"]) == (412, True)
        for prefix in "v3", "v3/v1":
            client = server.openai.with_options(base_url=f"{server.url}/{prefix}")
            assert client.chat.completions.create(model="a", messages=ask("Hi"), max_tokens=1).id
    assert server.models()["a"]["pid"] == pids["a"]


def test_polling_keys_and_a_missing_gpu(serve, tiny_chat, home):
    config = home / "config.json"
    write_graph(home / "a", tiny_chat)
    list_only(config)
    flags = "--config_path", config, "--rest_workers", "2"
    server = serve(*LOOPBACK, *flags, environment={"API_KEY": "unused"})
    added = run_ovswap(home, "--add_to_config", config, "--model_name", "o/a", "--model_path", "a")
    assert added.stdout.startswith("Config updated")
    eventually(lambda: "o/a" in server.http.get("/v1/config").json())
    assert server.http.get("/v2/models/o%2Fa/ready").status_code == 404
    with pytest.raises(openai.InternalServerError, match=r"only CPU.*--device CPU"):
        server.say("o/a")
    wrong = server.http.post("/v3/completions", headers={"Authorization": "Bearer no"})
    malformed = server.http.post("/v3/completions", headers={"x-api-key": "unused"}, content="{")
    assert (wrong.status_code, malformed.status_code) == (401, 400)
    assert isinstance(malformed.json()["error"], str)
    assert server.log.count("--rest_workers: has no effect") == 1


def test_one_model_configured_then_served_with_beam_search(serve, small, home):
    folder = linked_copy(small, home / "m")
    assert (
        run_ovswap(home, "--configure", "--model_path", folder, "--cache_size", "1").returncode == 0
    )
    assert "cache_size: 1" in (folder / "graph.pbtxt").read_text()
    server = serve(*LOOPBACK, "--model_name", "m", "--model_path", folder)
    eventually(lambda: server.states() == {"m": "resident"})
    reply = server.chat(
        "m", "What is the capital of France?", n=2, max_tokens=12, extra_body={"best_of": 3}
    )
    first, second = (choice.message.content for choice in reply.choices)
    assert "Paris" in first and first != second
    with pytest.raises(openai.BadRequestError, match="best_of"):
        server.chat("m", extra_body={"best_of": 21})


def test_speculation_keeps_the_output(serve, small, medium, home):
    write_graph(home / "draft", medium, f'draft_models_path: "{small.as_posix()}"')
    write_graph(home / "lookup", small, """plugin_config: '{"prompt_lookup": true}'""")
    list_only(home / "config.json", "draft", "lookup")
    server = serve("serve", "--config", home / "config.json", "--device", "CPU")
    for model in "draft", "lookup":
        options = {"model": model, "prompt": "1, 2, 3, 4, 1, 2, 3, 4, 1, 2,", "temperature": 0}
        extra = {"num_assistant_tokens": 3, "max_ngram_size": 2}
        reply = server.openai.completions.create(max_tokens=9, extra_body=extra, **options)
        assert (reply.choices[0].text, reply.usage.completion_tokens) == (" 3, 4, 1,", 9)
