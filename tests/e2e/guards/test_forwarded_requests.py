"""What a peer or a command's server is sent."""

import base64
import gzip
import json
import sys
from pathlib import Path
from urllib.parse import quote

import pytest
from support import models
from support.server import Server

from ovswap.bench.ports import free_port

KEY, SHORT_KEY, ADMIN_KEY, SHARED_KEY = "own/key+4821", "json", "admin-key-77", "shared-key-13"
WITH_KEY = {"x-api-key": KEY}
SCRIPT = Path(__file__).parents[2] / "support/echo.py"
ECHO = f'"{Path(sys.executable).as_posix()}" "{SCRIPT.as_posix()}"'


@pytest.fixture(scope="module")
def server():
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    command = {"cmd": f"{ECHO} {port} --api-key {SHARED_KEY}", "proxy": address}
    config = {
        "apiKeys": [KEY, SHORT_KEY, SHARED_KEY],
        "adminKeys": [ADMIN_KEY],
        "models": {"command": command},
        "peers": {
            "open": {"proxy": address, "models": ["a"]},
            "keyed": {"proxy": address, "apiKey": "its-own-key", "models": ["b"]},
        },
    }
    with models.scratch_folder() as home, Server(home, config=config) as server:
        server.http.post("/api/models/load/command", headers=WITH_KEY).raise_for_status()
        yield server


def seen(server, model, headers, query=""):
    reply = server.http.post(f"/v1/completions{query}", json={"model": model}, headers=headers)
    return reply.raise_for_status().json()


@pytest.mark.parametrize("model", ["command", "open/a", "keyed/b"])
@pytest.mark.parametrize("key", [KEY, SHORT_KEY, ADMIN_KEY])
def test_no_key_of_ours_is_passed_on(server, model, key):
    basic = base64.b64encode(f"me:{key}".encode()).decode()
    encoded = quote(key, safe="")
    for authorization in f"Bearer {key}", f"Basic {basic}":
        holders = dict.fromkeys(("x-api-key", "api-key", "x-request-id"), key)
        holders |= {"authorization": authorization, "referer": f"{server.url}/?key={encoded}"}
        headers = holders | {"cookie": f"token={encoded}; theme=dark", "x-other": "kept"}
        sent = seen(server, model, headers, f"?key={encoded}&a=1&api_key={key}")
        assert sent["path"] == "/v1/completions?a=1"
        assert (sent["headers"]["cookie"], sent["headers"]["x-other"]) == ("theme=dark", "kept")
        assert sent["headers"]["content-type"] == "application/json"
        passed = {sent["headers"][name] for name in holders.keys() & sent["headers"].keys()}
        assert passed == ({"its-own-key", "Bearer its-own-key"} if model == "keyed/b" else set())


def test_a_command_gets_the_key_that_it_was_started_with(server):
    shared = {"authorization": f"Bearer {SHARED_KEY}"}
    assert seen(server, "command", shared)["headers"]["authorization"] == shared["authorization"]
    assert "authorization" not in seen(server, "open/a", shared)["headers"]


def test_the_other_server_can_tell_our_clients_apart_and_from_its_own(server):
    keys = KEY, KEY, ADMIN_KEY
    names = [seen(server, "open/a", {"x-api-key": key})["headers"]["forwarded"] for key in keys]
    assert names[0] == names[1] != names[2] and names[0].startswith("for=_")


def test_a_key_that_is_not_ours_is_passed_on(server):
    sent = seen(server, "open/a", WITH_KEY | {"authorization": "Bearer theirs"})
    assert sent["headers"]["authorization"] == "Bearer theirs"


@pytest.mark.parametrize(("model", "name"), [("command", "command"), ("open/a", "a")])
def test_a_compressed_body_with_half_a_pair_arrives_as_plain_json(server, model, name):
    content = gzip.compress(json.dumps({"model": model, "prompt": "cut \ud83d"}).encode())
    headers = WITH_KEY | {"content-encoding": "gzip"}
    sent = server.http.post("/v1/completions/", content=content, headers=headers).json()
    assert json.loads(sent["body"]) == {"model": name, "prompt": "cut \ufffd"}
    assert "content-encoding" not in sent["headers"] and sent["path"] == "/v1/completions"


def test_a_path_for_the_other_server_keeps_its_slash(server):
    for path in "/", "/files/":
        assert server.http.get(f"/upstream/command{path}", headers=WITH_KEY).json()["path"] == path


@pytest.mark.parametrize("path", ["slots", "slots/", "%73lots", "logs/stream", "api/activity"])
def test_the_other_servers_view_of_its_requests_needs_an_admin_key(server, path):
    for key, status in (KEY, 403), (ADMIN_KEY, 200):
        reply = server.http.get(f"/upstream/command/{path}", headers={"x-api-key": key})
        assert reply.status_code == status
