"""Many large requests at once, and clients that leave or stop reading."""

import gzip
import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from support import models
from support.server import ask, eventually, peak_megabytes
from support.tensor_models import adder

CHAT = "/v1/chat/completions"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")


def at_once(count, send):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda _: send(), range(count)))


def test_bodies_count_against_the_shared_cap_once_they_are_inflated(serve, home):
    entries = {"sums": {"path": adder(home / "sums", 1)}}
    server = serve(config={"maxBodySize": "32MiB", "models": entries})
    packed = gzip.compress(b'{"instances": [[1, 2]]}' + b" " * (31 << 20))
    options = {"content": packed, "headers": {"Content-Encoding": "gzip"}}
    replies = at_once(40, lambda: server.http.post("/v1/models/sums:predict", **options))
    assert {reply.status_code for reply in replies} == {200, 429}
    assert peak_megabytes(server) < 500


def test_huge_prompts_and_chats_are_refused_cheaply(serve, tiny_chat):
    server = serve(config={"models": {"a": {"path": tiny_chat}}})
    emoji = {"model": "a", "messages": ask("\N{OCTOPUS}" * 990_000)}
    assert {
        each.status_code for each in at_once(5, lambda: server.http.post(CHAT, json=emoji))
    } == {400}
    assert peak_megabytes(server) < 400
    for path, field in (CHAT, "messages"), ("/v1/messages", "messages"), ("/v1/responses", "input"):
        reply = server.http.post(path, json={"model": "a", field: ask("a") * 100_000})
        assert reply.status_code == 400 and "10000" in reply.text


def test_tokenizing_stops_when_its_client_goes(serve):
    server = serve(config={"models": {"e": {"path": models.pulled(models.EMBEDDER)}}})
    front = psutil.Process(server.process.pid)

    def embed(count, **options):
        body = {"model": "e", "input": ["a, " * 40_000] * count, "truncate": True}
        server.http.post("/v1/embeddings", json=body, **options).raise_for_status()

    def give_up():
        with pytest.raises(httpx.ReadTimeout):
            embed(200, timeout=httpx.Timeout(60, read=1))

    def cpu_seconds_of(work):
        before = front.cpu_times().user
        work()
        return front.cpu_times().user - before

    embed(1)
    per_text = cpu_seconds_of(lambda: embed(5)) / 5
    at_once(3, give_up)
    afterwards = cpu_seconds_of(lambda: eventually(lambda: front.cpu_percent(0.5) < 10, 120))
    assert afterwards < 50 * per_text  # Of the 600 texts that were sent.


def test_a_client_that_reads_nothing_of_a_whole_reply_is_dropped_but_a_slow_one_is_not(serve, home):
    server = serve(config={"stallTimeout": 2, "models": {"a": {"path": adder(home / "a", 1)}}})
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
    body = json.dumps({"id": "x" * (16 << 20), "inputs": [tensor]})
    head = f"POST /v2/models/a/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"

    def asking():
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        client.connect(("127.0.0.1", server.port))
        client.sendall(f"{head}\r\nConnection: close\r\n\r\n{body}".encode())
        assert b"200" in client.recv(20)
        return client

    def is_connected(client):
        connections = psutil.Process(server.process.pid).connections()
        return any(each.raddr == client.getsockname() for each in connections)

    with asking() as stalled, asking() as slow, slow.makefile("rb") as reply:
        received = 0
        while piece := reply.read(1 << 20):
            received += len(piece)
            time.sleep(0.35)
        assert received > 16 << 20
        eventually(lambda: not is_connected(stalled), 20)


def test_one_bad_byte_in_a_body_is_an_error_and_garbles_nothing(serve, tiny_chat):
    server = serve(config={"models": {"a": {"path": tiny_chat}}})
    text = json.dumps({"model": "a", "messages": ask("café ?")}, ensure_ascii=False)
    for encoding in "utf-8", "utf-8-sig", "utf-16", "utf-16-be":
        assert "café" in server.http.post("/apply-template", content=text.encode(encoding)).text
    reply = server.http.post(CHAT, content=text.encode().replace(b"?", b"\xa9"))
    assert reply.status_code == 400 and "not valid UTF-8" in reply.text
