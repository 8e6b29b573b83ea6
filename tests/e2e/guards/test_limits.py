import contextlib
import gzip
import json
import select
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from support import models, templates
from support.faults import injected
from support.server import Server, ask, eventually, peak_megabytes
from support.tensor_models import adder

from ovswap.api.kserve.grpc_schema import message_class
from ovswap.protocol.byte_strings import join_strings

LONG_NAME = "x" * 300_000
TEMPLATES = {
    "escapes": "{{ messages.__class__.__mro__[1].__subclasses__() }}",
    "imports": "{% include 'SECRET' %}",
    "loops": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "powers": "{{ 9 ** (9 ** (8 + messages|length)) }}",
    "swells": "{{ 'a'.ljust(messages|length * 10**10) }}",
    "recurses": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
}
SHORTER_SPIN = """
import sys

if "serve" in sys.orig_argv:
    from ovswap.runtime.processes import rendering

    rendering.MAX_SECONDS = 2
"""


@contextlib.contextmanager
def serving(chat_model, **settings):
    with models.scratch_folder() as home:
        entries = {
            "chat": {"path": chat_model, "aliases": [LONG_NAME]},
            "embed": {"path": models.pulled(models.EMBEDDER)},
            "sums": {"path": adder(home / "sums", 1)},
        }
        config = {"maxBodySize": "100MiB", "maxResident": 1, "models": entries, **settings}
        with Server(home, "--grpc-listen", "{grpc_port}", config=config) as server:
            yield server


@pytest.fixture(scope="module")
def server(tiny_chat):
    with serving(tiny_chat) as server:
        yield server


def chat(**fields):
    return json.dumps({"model": "chat", "messages": ask("Hi"), **fields})


def tensor(data):
    return '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": %s}]}' % data  # noqa: UP031


CHAT, INFER = "/v1/chat/completions", "/v2/models/sums/infer"
PAST_A_LIMIT = {
    "a body": (INFER, lambda: bytes(101 << 20), 413, "maxBodySize"),
    "a chunked body": (INFER, lambda: (bytes(1 << 20) for _ in range(101)), 413, "maxBodySize"),
    "JSON": (CHAT, lambda: chat(x="a" * (65 << 20)), 413, "larger than 64 MiB"),
    "values": (CHAT, lambda: '{"x": [' + "[]," * 20_000_000 + "0]}", 413, "500,000 values"),
    "nesting": (CHAT, lambda: '{"x": ' + "[" * 150 + "]" * 150 + "}", 400, "nested more than 100"),
    "more nesting": (CHAT, lambda: '{"x": ' + "[" * 200_000, 400, "not valid JSON"),
    "mistakes": (CHAT, lambda: chat(messages=[{}] * 200_000), 400, "messages.0.role"),
    "a prompt": (CHAT, lambda: chat(messages=ask("a, b " * 4_000_000)), 400, "was not counted"),
    "n": (CHAT, lambda: chat(n=129), 400, "128"),
    "a batch": (
        "/v1/models/chat:predict",
        lambda: json.dumps({"instances": ["a"] * 1025}),
        400,
        "1024",
    ),
    "texts": (
        "/v1/embeddings",
        lambda: json.dumps({"model": "embed", "input": ["a"] * 10_001}),
        400,
        "10000",
    ),
    "a text": (
        "/v1/embeddings",
        lambda: json.dumps({"model": "embed", "input": "a " * 10**7}),
        413,
        "1,000,000",
    ),
    "tensor values": (INFER, lambda: tensor("[" + "0," * 20_000_000 + "0]"), 413, "send binary"),
    "tensor nesting": (INFER, lambda: tensor("[" * 500 + "]" * 500), 400, "expected x"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_past_a_limit_the_refusal_is_clear_and_costs_little_memory(server, case):
    path, content, status, message = PAST_A_LIMIT[case]
    reply = server.http.post(path, content=content())
    assert reply.status_code == status and message in reply.text
    assert sys.platform != "linux" or peak_megabytes(server) < 500


def test_a_compressed_body_is_measured_as_it_is_unpacked(server):
    packed = gzip.compress(bytes(200 << 20), 1)
    reply = server.http.post(INFER, content=packed, headers={"Content-Encoding": "gzip"})
    assert reply.status_code == 413


def test_commas_in_text_are_not_values(server):
    reply = server.http.post(
        "/v1/tokenize", json={"model": "chat", "text": "a", "x": '",[' * 10**6}
    )
    assert reply.status_code == 200


def test_a_template_can_neither_run_code_nor_spin_nor_delay_another_model(serve, tiny_chat, home):
    def refusal(name):
        return server.http.post(CHAT, content=chat(model=name)).json()["error"]["message"]

    (secret := home / "secret.txt").write_text("The door code.")
    entries = {"chat": {"path": tiny_chat}}
    for name, template in TEMPLATES.items():
        template = template.replace("SECRET", secret.as_posix())
        entries[name] = {"path": templates.with_template(tiny_chat, home / name, template)}
    server = serve(config={"models": entries}, environment=injected(home, SHORTER_SPIN))
    server.say("chat", max_tokens=1)
    with ThreadPoolExecutor() as threads:
        spinning = {name: threads.submit(refusal, name) for name in ("loops", "powers")}
        eventually(lambda: len(server.activity()) == 3)
        assert server.say("chat", max_tokens=1) and not spinning["loops"].done()
        messages = {name: refusal(name) for name in TEMPLATES if name not in spinning}
    messages |= {name: reply.result() for name, reply in spinning.items()}
    assert "is unsafe" in messages["escapes"] and "no loader" in messages["imports"]
    assert "not finish in 2 s" in messages["loops"] and "not finish in 2 s" in messages["powers"]
    assert "MemoryError" in messages["swells"] and "recursion" in messages["recurses"]
    server.say("chat", max_tokens=1)
    renderers = [each for each in server.descendants() if "ovswap.chat.renderer" in each.cmdline()]
    for each in renderers:
        each.kill()
    assert renderers and server.say("chat")


@contextlib.contextmanager
def stalled_http_stream(server):
    # Every event repeats the model's name, so a long one fills the socket's buffers.
    fields = {"prompt": "1, 2,", "max_tokens": 60, "stream": True, "ignore_eos": True}
    body = json.dumps({**fields, "model": LONG_NAME}).encode()
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", server.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        stalled.sendall(head.encode() + b"\r\n\r\n" + body)
        assert b"200" in stalled.recv(20)
        yield lambda: next(each for each in server.activity() if each["route"] == "/v1/completions")


@contextlib.contextmanager
def stalled_grpc_stream(server):
    request = message_class("InferRequest")(
        model_name="chat",
        id=LONG_NAME * 3,  # Every message repeats it.
        inputs=[{"name": "text_input", "datatype": "BYTES", "shape": [1]}],
        parameters=[{"key": "max_tokens", "value": {"signed": 30}}],
        raw_inputs=[join_strings([b"1, 2, 3, 4,"])],
    )
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        infer = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        replies = infer(iter([request.SerializeToString()]))
        assert next(replies)
        yield lambda: next(
            each for each in server.activity() if each["route"] == "ModelStreamInfer"
        )


@pytest.mark.parametrize("stalled_stream", [stalled_http_stream, stalled_grpc_stream])
def test_a_client_that_stops_reading_holds_no_model(server, stalled_stream):
    with stalled_stream(server) as record:
        assert server.http.post(INFER, content=tensor("[1, 2]")).status_code == 200
        assert record()["stage"] == "running" and "stopped reading" not in server.log


def test_clients_that_stop_reading_are_dropped(tiny_chat):
    with (
        serving(tiny_chat, stallTimeout=3) as server,
        stalled_http_stream(server) as over_http,
        stalled_grpc_stream(server) as over_grpc,
    ):
        eventually(lambda: "the client stopped reading" in server.log)
        for record in over_http, over_grpc:
            eventually(lambda record=record: record()["error"] == "the client stopped reading")


def test_unfinished_bodies_are_bounded_together_and_small_ones_still_pass(serve, home):
    entries = {"sums": {"path": adder(home / "sums", 1)}}
    server = serve(config={"maxBodySize": "8MiB", "models": entries})
    head = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {8 << 20}\r\n\r\n"
    large, address = tensor("[1, 2]") + " " * (2 << 20), ("127.0.0.1", server.port)
    with contextlib.ExitStack() as stack:
        slow = []

        def refusal():
            # One that is still being read when the large body comes can be refused in its place.
            slow[:] = [each for each in slow if not select.select([each], [], [], 0)[0]]
            while len(slow) < 4:
                slow.append(stack.enter_context(socket.create_connection(address)))
                slow[-1].sendall(head.encode() + bytes(31 << 18))
                server.http.get("/health")
            reply = server.http.post(INFER, content=large)
            return reply.status_code == 429 and reply.text

        assert "32 MiB of request bodies" in eventually(refusal)
        assert server.http.post(INFER, content=tensor("[1, 2]")).status_code == 200
    eventually(lambda: server.http.post(INFER, content=large).status_code == 200)
