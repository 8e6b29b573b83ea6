import json
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
from support.llama import LLAMA_SERVER, needs_llama_server, small_gguf
from support.server import ONLY_ON_REQUEST, eventually, is_gone, needs_signals, refusing_port

from ovswap.bench.ports import free_port

PYTHON = f'"{Path(sys.executable).as_posix()}"'
ECHO = f'{PYTHON} "{(Path(__file__).parents[2] / "support/echo.py").as_posix()}" ${{PORT}}'


@pytest.fixture
def proxy(serve):
    def proxy(*arguments, **config):
        return serve(*arguments, config={"startPort": free_port(8), **config})

    return proxy


@pytest.fixture
def down_port():
    with refusing_port() as port:
        yield port


def post(server, model, path="/v1/embeddings", **fields):
    return server.http.post(path, json={"model": model, **fields})


@needs_llama_server
def test_llama_server_swaps_with_an_openvino_model(proxy, small):
    command = f'"{LLAMA_SERVER}" --port ${{PORT}} -c 512 -m "{small_gguf().as_posix()}"'
    models = {"gguf": {"cmd": command}, "ir": {"path": small}}
    server = proxy(models=models, memoryBudget="600MiB", sendLoadingState=True, **ONLY_ON_REQUEST)
    for name in "gguf", "ir", "gguf":
        chunks = server.chat(name, "What is the capital of France?", max_tokens=12, stream=True)
        deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices]
        assert deltas[0].reasoning_content.startswith(f"Loading {name}")
        assert "Paris" in "".join(delta.content or "" for delta in deltas)
        assert [each for each, state in server.states().items() if state == "resident"] == [name]
    assert server.models()["gguf"]["memory_bytes"] > small_gguf().stat().st_size
    assert "Paris" in server.say("gguf", "What is the capital of France?", max_tokens=12)
    stream = server.long_stream("gguf", 400)
    next(stream)
    stream.close()
    eventually(lambda: not server.models()["gguf"]["running"])


def test_requests_are_rewritten_and_forwarded(proxy):
    filters = {
        "stripParams": "top_p, deep.gone, model",
        "setParams": {"temperature": 0.5, "deep.set": 1},
        "setParamsByID": {"org/m:hot": {"temperature": 2}},
    }
    model = {"cmd": ECHO, "useModelName": "real", "filters": filters, "env": ["MARK=a=b"]}
    model |= {"name": "Nice", "metadata": {"size": 7}}
    server = proxy(models={"org/m": model, "org": {"cmd": ECHO, "unlisted": True}})
    seen = post(server, "org/m:hot", "/v/chat/completions?x=1", top_p=1, deep={"gone": 1}).json()
    assert (seen["path"], seen["mark"]) == ("/chat/completions?x=1", "a=b")
    assert json.loads(seen["body"]) == {"model": "real", "temperature": 2, "deep": {"set": 1}}
    form = server.http.post(
        "/v1/audio/transcriptions", data={"model": "org/m"}, files={"file": b"ab"}
    )
    assert '"model"\r\n\r\nreal\r\n' in form.json()["body"]
    assert server.http.get("/props?model=org/m").json()["path"] == "/props?model=org/m"
    assert server.http.get("/upstream/org/m/f/a%2Fb").json()["path"] == "/f/a%2Fb"
    assert server.http.get("/upstream/org/m/teapot").status_code == 418
    assert server.http.get("/upstream/org/m").headers["location"] == "/upstream/org/m/"
    (listed,) = server.http.get("/models").json()["data"]
    assert (listed["name"], listed["status"], listed["meta"]["llamaswap"]["size"]) == (
        "Nice",
        {"value": "loaded"},
        7,
    )
    assert "echo is starting" in next(
        server.http.send(
            server.http.build_request("GET", "/logs/stream/org/m"), stream=True
        ).iter_text()
    )
    assert "org/m: loading" in server.http.get("/logs").text
    assert "<table>" in server.http.get("/", follow_redirects=True).text


def test_a_swap_or_an_unload_ends_the_whole_process_tree(proxy, home):
    stop = f"""{PYTHON} -c "open('{(home / "stopped").as_posix()}', 'w').write('${{PID}}')" """
    models = {"a": {"cmd": ECHO, "cmdStop": stop, "unloadTimeout": 1}, "b": {"cmd": ECHO}}
    server = proxy(models=models, hooks={"on_startup": {"preload": ["a"]}})
    eventually(lambda: server.states()["a"] == "resident")
    for name, end in ("a", lambda: post(server, "b")), ("b", lambda: server.http.get("/unload")):
        command = psutil.Process(server.models()[name]["pid"])
        tree = [command, *command.children()]
        assert end().status_code == 200
        eventually(lambda tree=tree: len(tree) == 2 and all(map(is_gone, tree)), 5)
        assert (name == "a") == ((home / "stopped").read_text() == str(command.pid))
    assert server.http.get("/running").json() == {"running": []}
    post(server, "b")
    everyone = server.descendants()
    server.process.kill()
    eventually(lambda: all(map(is_gone, everyone)), 10)


def test_failures_limits_and_a_stalled_log_reader(proxy):
    failing = f"""{PYTHON} -c "raise SystemExit('out of widgets')" ${{PORT}}"""
    models = {"bad": {"cmd": failing}, "absent": {"cmd": "no-such-program ${PORT}"}}
    models |= {"one": {"cmd": ECHO, "concurrencyLimit": 1}, "huge": {"cmd": ECHO, "memory": "9TiB"}}
    server = proxy(models=models)
    for name, cause in (
        ("bad", "out of widgets"),
        ("absent", "could not be run"),
        ("huge", "budget"),
    ):
        with pytest.raises(openai.InternalServerError, match=cause):
            server.chat(name, stream=True)
    with ThreadPoolExecutor() as clients:
        slow = clients.submit(post, server, "one", input="slowly")
        eventually(lambda: server.models()["one"]["running"])
        with pytest.raises(openai.RateLimitError):
            server.chat("one", stream=True)
        assert slow.result().status_code == 200
    with socket.create_connection(("127.0.0.1", server.port)) as stalled:
        stalled.sendall(b"GET /logs/stream/upstream HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert [server.http.get("/upstream/one/flood").status_code for _ in range(4)] == [200] * 4


def test_a_peer_gets_its_own_key_and_the_bare_name(proxy, down_port):
    far = proxy(models={"m": {"cmd": ECHO}}, apiKeys=["far-key"])
    peers = {"far": {"proxy": far.url, "apiKey": "far-key", "models": ["m"]}}
    peers["down"] = {"proxy": f"http://127.0.0.1:{down_port}", "models": ["x"]}
    peers["keyless"] = {"proxy": far.url, "models": ["k"]}
    near = proxy(peers=peers)
    for name in "far/m", "m":
        assert json.loads(post(near, name).raise_for_status().json()["body"]) == {"model": "m"}
    assert post(near, "k").status_code == 401
    assert post(near, "x").status_code == 502


@needs_signals
def test_a_reload_touches_only_what_changed(proxy):
    models = {"a": {"cmd": ECHO}, "b": {"cmd": ECHO}}
    config = {"startPort": free_port(2), "groups": {"g": {"members": ["a", "b"], "swap": False}}}
    server = proxy(models=models, **config)
    before = [post(server, name).json()["pid"] for name in models]
    models["a"]["aliases"], models["b"]["env"] = ["new"], ["MARK=changed"]
    server.write_config({"models": models, **config})
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: server.models()["a"]["aliases"])
    assert post(server, "new").json()["pid"] == before[0]
    assert post(server, "b").json()["mark"] == "changed"
    server.config_file.write_text("models: {a: ")
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: "Keeping the last good config" in server.log)
    assert post(server, "a").json()["pid"] == before[0]


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_tls_a_config_folder_and_cors(serve, home):
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key -out cert"
    subprocess.run(["openssl", *request.split()], cwd=home, check=True, capture_output=True)
    (home / "parts").mkdir()
    (home / "parts/a.yaml").write_text(
        "allowedOrigins: [https://app.example]\nmodels: {a: {path: x}}"
    )
    flags = "-config-dir parts -tls-cert-file cert --tls-key-file=key -listen 127.0.0.1:{port}"
    server = serve(*flags.split(), cwd=home, scheme="https")
    for origin, allowed in ("https://app.example", True), ("https://other.example", False):
        reply = server.http.get("/v1/models", headers={"Origin": origin})
        assert ("access-control-allow-origin" in reply.headers) == allowed
