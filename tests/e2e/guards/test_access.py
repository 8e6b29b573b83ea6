import re
import sys
from urllib.parse import quote

import grpc
import numpy as np
import pytest
from support import models
from support.clients import triton_grpc
from support.server import ONLY_ON_REQUEST, Server, eventually, refusing_port
from support.tensor_models import adder
from tritonclient.utils import InferenceServerException

from ovswap.api.http.routing import PREFIXES
from ovswap.bench.ports import free_port

KEY, PEER_KEY, FLAG_KEY, TOKEN = "key-4821", "peer-7733", "flag-9021", "token-55018"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}
TALKER = "import os, sys; print(sys.argv, os.environ['A_TOKEN'], '\\x1b[2J\\x07'); sys.exit(1)"
OPEN = {
    *("/health", "/wol-health", "/metrics", "/v1/config", "/v2", "/v2/health/live"),
    *("/v2/health/ready", "/v2/models/sums/ready", "/v3/models", "/v3/models/sums"),
    *("/v3/v1/models", "/v3/v1/models/sums", "/v1/health"),
}


@pytest.fixture(scope="module")
def server():
    with models.scratch_folder() as home, refusing_port() as port:
        nowhere = f"http://127.0.0.1:{port}"
        (home / "talker.py").write_text(TALKER)
        command = f'"{sys.executable}" "{home}/talker.py" --api-key {FLAG_KEY} {KEY}'
        config = {
            "apiKeys": [KEY],
            "allowedOrigins": ["https://friend.example"],
            "allowedHosts": ["Proxy.example"],
            "logLevel": "debug",
            "startPort": free_port(),
            "models": {
                "sums": {"path": adder(home / "sums", 1)},
                "talker": {"cmd": command + " ${PORT}", "env": [f"A_TOKEN={TOKEN}"]},
            },
            "peers": {"far": {"proxy": nowhere, "apiKey": PEER_KEY, "models": ["m"]}},
        }
        with Server(home, "--grpc-listen", "{grpc_port}", config=config) as server:
            yield server


def test_every_route_but_the_probes_needs_the_key(serve, home):
    entries = {"sums": {"path": adder(home / "sums", 1)}}
    server = serve(config={"apiKeys": [KEY], "models": entries, **ONLY_ON_REQUEST})
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = {(m, re.sub(r"\{\w+\}", "sums", path)) for path in paths for m in paths[path]}
    routes |= {
        (m, prefix + p[3:]) for m, p in routes if p.startswith("/v1/") for prefix in PREFIXES
    }
    routes |= {("get", "/upstream/sums/health"), ("post", "/v2/rerank"), ("get", "/props")}
    routes |= {("post", "/ui/x"), ("get", "/v3/models/sums/metadata")}
    assert len(routes) > 100
    let_in = {p for method, p in routes if server.http.request(method, p).status_code != 401}
    assert let_in == OPEN
    assert "sums: loading" not in server.log


def test_grpc_needs_the_key_for_all_but_the_probes(server):
    tensor = triton_grpc.InferInput("x", [1, 2], "FP32")
    tensor.set_data_from_numpy(np.zeros((1, 2), np.float32))
    with triton_grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
        assert client.is_server_live() and client.is_model_ready("sums")
        for call in (
            lambda **key: client.infer("sums", [tensor], **key),
            lambda **key: client.get_model_metadata("sums", **key),
            lambda **key: client.load_model("sums", **key),
            lambda **key: client.unload_model("sums", **key),
            client.get_model_repository_index,
        ):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                call(headers={"authorization": "Bearer wrong"})
            call(headers={"authorization": f"Bearer {KEY}"})
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        stream = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        assert stream(iter([b""])).code() == grpc.StatusCode.UNAUTHENTICATED


def test_secrets_and_terminal_codes_reach_no_log_or_listing(server):
    texts = [
        server.http.post("/v1/completions", json={"model": name}, headers=WITH_KEY).text
        for name in ("talker", "far/m")
    ]
    eventually(lambda: "talker.py', '--api-key', '***', '***'" in server.log)
    for path in [
        "/api/logs",
        "/logs",
        "/running",
        "/api/models",
        "/v1/models",
        "/api/activity",
        "/v1/config",
    ]:
        texts.append(server.http.get(path, headers=WITH_KEY).text)
    everything = "".join(texts) + server.log + server.http.get("/metrics").text
    assert not [
        each for each in (KEY, PEER_KEY, FLAG_KEY, TOKEN, "\x1b", "\x07") if each in everything
    ]


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/unload", {}, 200),
        ("/unload", {"Origin": "http://127.0.0.1:{port}"}, 200),
        ("/unload", {"Origin": "https://friend.example", "Sec-Fetch-Site": "cross-site"}, 200),
        ("/unload", {"Origin": "https://other.example"}, 403),
        ("/unload", {"Origin": "http://127.0.0.1:1"}, 403),
        ("/unload", {"Origin": "null"}, 403),
        ("/unload", {"Sec-Fetch-Site": "cross-site"}, 403),
        ("/unload", {"Referer": "http://other.example/", "User-Agent": "Mozilla/5.0"}, 403),
        ("/unload", {"Referer": "https://an-editor.example/"}, 200),
        ("/unload", {"Origin": "https://public.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ("/ui", {"Sec-Fetch-Site": "cross-site"}, 200),
        ("/ui", {"Host": "rebound.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ("/unload", {"Host": "localhost.other.example:{port}"}, 403),
        ("/unload", {"Host": "localhost:{port}"}, 200),
        ("/unload", {"Host": "[::1]:{port}"}, 200),
        ("/unload", {"Host": "proxy.example"}, 200),
    ],
)
def test_other_sites_cannot_drive_the_server(server, path, headers, status):
    headers = {name: value.replace("{port}", str(server.port)) for name, value in headers.items()}
    assert server.http.get(path, headers=WITH_KEY | headers).status_code == status


@pytest.mark.parametrize(
    "name", ["../sums", "/sums", "a/../../b", "..\\sums", "C:/x", "a/b/c", "."]
)
def test_a_model_id_cannot_name_a_path(server, name):
    assert server.http.post("/api/pulls", json={"model": name}, headers=WITH_KEY).status_code == 400
    reply = server.http.post("/v1/completions", json={"model": name}, headers=WITH_KEY)
    assert reply.status_code == 404


def test_the_page_serves_only_its_own_files(server):
    absolute = quote(str(server.config_file), safe="")
    for path in "/ui/..%2Froutes.py", f"/ui/{absolute}", "/ui/..%5Croutes.py":
        assert server.http.get(path).text == server.http.get("/ui").text
    assert server.http.get("/docs/..%2F__init__.py").status_code == 404
