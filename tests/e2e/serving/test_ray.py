"""`serve run` on a real local cluster, with two replicas."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from support.server import ask, eventually, is_gone
from support.tensor_models import adder

from ovswap.bench.ports import free_port
from ovswap.runtime.client_scope import ClientScope, digest

pytestmark = [
    pytest.mark.long,
    pytest.mark.starts_first,
    pytest.mark.skipif(sys.platform != "linux", reason="only run on Linux"),
]


@pytest.fixture
def cluster(home, small):
    models = {"chat": {"path": small, "aliases": ["gpt"]}, "a/b": {"path": adder(home / "m/1", 1)}}
    config = {"apiKeys": ["key"], "models": models}
    (home / "config.yaml").write_text(json.dumps(config, default=str))
    # Without this file, Ray asks cloud metadata services where it is, even with its reports off.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0")
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="ray") as short_path, (home / "log").open("w") as log:
        environment = {
            "HOME": str(home),
            "OVSWAP_HOME": str(home),
            "RAY_TMPDIR": short_path,
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Stay on loopback.
        }
        arguments = {"config": "config.yaml", "replicas": 2, "cpus": 0.5}
        application = {"import_path": "ovswap.ray_serve:app", "args": arguments}
        settings = {
            "http_options": {"host": "127.0.0.1", "port": port},
            "applications": [application],
        }
        (home / "serve.yaml").write_text(json.dumps(settings))
        process = psutil.Popen(
            [Path(sys.executable).with_name("serve"), "run", "serve.yaml"],
            env=os.environ | environment,
            cwd=home,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        headers = {"Authorization": "Bearer key"}
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120)

        def is_up():
            assert process.poll() is None
            with contextlib.suppress(httpx.TransportError):
                names = {http.get("/health").headers.get("x-ovswap-replica") for _ in range(10)}
                return len(names - {None}) == 2

        try:
            eventually(is_up, 180)
            yield http
        finally:
            family = process.children(recursive=True) if process.poll() is None else []
            for each in process, *family:
                with contextlib.suppress(psutil.Error):
                    each.send_signal(signal.SIGKILL)
            psutil.wait_procs([process, *family], 10)
            print((home / "log").read_text())


def test_affinity_streaming_cancellation_and_a_killed_replica(cluster):
    client = openai.OpenAI(base_url=f"{cluster.base_url}/v1", api_key="key", max_retries=0)

    def say(model="chat"):
        reply = client.chat.completions.with_raw_response.create(
            model=model, messages=ask("Say hello."), max_tokens=5, temperature=0
        )
        return reply.headers["x-ovswap-replica"], reply.parse().choices[0].message.content

    def add():
        reply = cluster.post("/v1/models/a/b:predict", json={"instances": [[1, 2]]})
        assert reply.json() == {"predictions": [[2, 3]]}
        return reply.headers["x-ovswap-replica"]

    def status():
        return cluster.post("/api/models/load/chat").json()

    holder, text = say()
    assert {say(model) for model in ("chat", "gpt") * 5} == {(holder, text)}
    assert len({add() for _ in range(10)}) == 1
    assert len({cluster.get("/v1/models").headers["x-ovswap-replica"] for _ in range(40)}) == 2
    assert cluster.get("/v1/models", headers={"Authorization": ""}).status_code == 401
    with pytest.raises(openai.NotFoundError, match="there is no model 'absent'"):
        say("absent")

    def cached(salt):
        body = {"model": "chat", "prompt": "1, 2, " * 30, "max_tokens": 1, "cache_salt": salt}
        usage = cluster.post("/v1/completions/", json=body).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [bool(cached(salt)) for salt in "aab"] == [False, True, False]
    # Either replica may list its requests, and one of them has the salted ones on top.
    listed = eventually(lambda: cluster.get("/api/activity").json()["requests"])
    assert listed[-1]["client"] == ClientScope(digest(b"key"), "127.0.0.1").history_name
    assert (
        cluster.post("/v1/completions", json={}, headers={"Authorization": ""}).status_code == 401
    )
    assert cluster.get("/health", headers={"Cookie": "a" * 66_000}).status_code == 431

    with client.completions.create(
        model="chat", prompt="1, 2,", max_tokens=8000, stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        assert next(stream).choices[0].text and status()["running"] == 1
    eventually(lambda: status()["running"] == 0, 10)
    body = {"model": "chat", "prompt": "1, 2,", "max_tokens": 8000, "ignore_eos": True}
    with pytest.raises(httpx.ReadTimeout):
        cluster.post("/v1/completions", json=body, timeout=1)
    eventually(lambda: status()["running"] == 0, 10)

    replica = psutil.Process(status()["pid"]).parent()
    workers = replica.children(recursive=True)
    replica.kill()
    successor, same_text = say()
    assert successor != holder and same_text == text and add()
    eventually(lambda: all(map(is_gone, workers)), 10)
