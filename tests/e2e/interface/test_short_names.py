"""A short name reaches the one model that fits it, on every kind of route, and no other."""

import json
import sys
from pathlib import Path

import pytest
import tritonclient.grpc as triton
from support import models
from support.models import run_ovswap
from support.server import ONLY_ON_REQUEST, Server, ask
from support.tensor_models import adder

from ovswap.bench.ports import free_port

ECHO = Path(__file__).parents[2] / "support/echo.py"
ADDENDS = {"org/sums": 1, "a/twin": 2, "b/twin": 3, "org/own": 4, "own": 5, "org/secret": 6}


@pytest.fixture(scope="module")
def server(tiny_chat):
    with models.scratch_folder() as home:
        entries = {name: {"path": adder(home / f"sums{n}", n)} for name, n in ADDENDS.items()}
        entries["org/secret"]["unlisted"] = True
        entries["org/chat"] = {"path": tiny_chat}
        entries["org/echo"] = {
            "cmd": f'"{Path(sys.executable).as_posix()}" "{ECHO.as_posix()}" ${{PORT}}',
            "filters": {"setParamsByID": {"org/echo:hot": {"temperature": 2}}},
        }
        config = {"models": entries, "startPort": free_port(), **ONLY_ON_REQUEST}
        with Server(home, "--grpc-listen", "{grpc_port}", config=config) as server:
            server.config = config
            yield server


def predict(server, name, prefix=""):
    return server.http.post(f"{prefix}/v1/models/{name}:predict", json={"inputs": [[0, 0]]})


def addend(server, name):
    return predict(server, name).raise_for_status().json()["outputs"][0][0]


def test_each_name_reaches_its_own_model(server):
    names = "sums", "SUMS:latest", "own", "org/own", "b/twin", "org/secret"
    assert [addend(server, name) for name in names] == [1, 1, 5, 4, 3, 6]
    assert predict(server, "secret").status_code == 404
    assert predict(server, "other/sums").status_code == 404


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": ask("Hi"), "max_tokens": 1}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16}),
        ("/v1/messages", {"messages": ask("Hi"), "max_tokens": 1}),
        ("/api/chat", {"messages": ask("Hi"), "options": {"num_predict": 1}, "stream": False}),
        ("/api/show", {}),
        ("/api/pull", {"stream": False}),
        ("/completion", {"prompt": "Hi", "n_predict": 1}),
    ],
)
def test_each_dialect_takes_a_short_name_and_lists_the_candidates(server, path, fields):
    assert server.http.post(path, json={"model": "chat", **fields}).status_code == 200
    refusal = server.http.post(path, json={"model": "twin", **fields})
    assert refusal.status_code == 404 and "a/twin, b/twin" in refusal.text


@pytest.mark.parametrize(
    "request_line",
    [
        "GET /v1/models/{}",
        "GET /v2/models/{}/versions/1/ready",
        "GET /upstream/{}/health",
        "POST /v2/repository/models/{}/load",
        "POST /api/models/unload/{}",
    ],
)
def test_a_path_takes_a_short_name_and_lists_the_candidates(server, request_line):
    assert server.http.request(*request_line.format("sums").split()).status_code == 200
    refusal = server.http.request(*request_line.format("twin").split())
    assert refusal.status_code == 404 and "a/twin, b/twin" in refusal.text


def test_grpc_takes_a_short_name_and_lists_the_candidates(server):
    options = [("grpc.enable_http_proxy", 0)]
    with triton.InferenceServerClient(f"127.0.0.1:{server.grpc_port}", channel_args=options) as rpc:
        assert rpc.is_model_ready("sums") and not rpc.is_model_ready("secret")
        assert rpc.get_model_metadata("sums").inputs
        with pytest.raises(triton.InferenceServerException, match="a/twin, b/twin"):
            rpc.get_model_metadata("twin")


def test_another_server_is_sent_the_name_that_the_config_has(server):
    def body_for(name):
        return json.loads(server.http.post("/v1/completions", json={"model": name}).json()["body"])

    assert body_for("echo") == {"model": "org/echo"}
    assert body_for("echo:hot") == {"model": "org/echo:hot", "temperature": 2}
    assert predict(server, "echo").json()["path"] == "/v1/models/org/echo:predict"


def test_a_load_finds_a_new_exact_name_before_a_short_one(server):
    entries = server.config["models"]
    server.write_config(server.config | {"models": entries | {"sums": entries["own"]}})
    try:
        server.http.post("/v2/repository/models/sums/load").raise_for_status()
        assert addend(server, "sums") == 5
    finally:
        server.write_config(server.config)
        server.http.post("/v1/config/reload").raise_for_status()


def stored(home, name, addend):
    folder = adder(home / "models" / name, addend)
    (folder / "ovswap.json").write_text(json.dumps({"source": name}))
    return folder


def test_serve_takes_a_short_name_and_a_delete_spares_what_is_not_named_exactly(home, serve):
    short, exact = stored(home, "org/sums", 1), home / "models/sums"
    stored(home, "a/twin", 2), stored(home, "b/twin", 3)
    assert "a/twin, b/twin" in run_ovswap(home, "serve", "twin").stderr
    named = serve("serve", "sums", "mine=SUMS:latest", environment={"HF_HUB_OFFLINE": "1"})
    assert list(named.models()) == ["org/sums", "mine"] and addend(named, "mine") == 1
    named.stop()

    server = serve("serve")
    stored(home, "org/late", 7)
    assert addend(server, "late") == 7
    refusal = server.http.request("DELETE", "/api/delete", json={"model": "twin"})
    assert "a/twin, b/twin" in refusal.text
    stored(home, "sums", 8)
    server.http.request("DELETE", "/api/delete", json={"model": "sums"}).raise_for_status()
    assert short.exists() and not (exact / "model.xml").exists()
