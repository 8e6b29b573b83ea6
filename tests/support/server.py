"""A real server process on loopback."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time

import httpx
import openai
import psutil
import pytest

from ovswap.bench.ports import free_port
from support.models import OVSWAP

ONLY_ON_REQUEST = {"prewarm": False, "loadAhead": False}
"""For a test that counts loads, or checks that a model has not been loaded."""

GREEDY_BY_DEFAULT = {"defaults": {"temperature": 0}}
"""For a model whose replies are checked, but whose requests set no temperature and would sample."""

SLOW_WORKERS = """
import os, sys, time
if "ovswap.worker" in sys.orig_argv:
    from ovswap.protocol.loading import Loaded
    from ovswap.protocol.text import Tokens
    from ovswap.worker.channel import Channel
    send = Channel.send
    def is_on(name):
        return os.path.exists(f"{os.environ['OVSWAP_HOME']}/{name}")
    def slow_send(self, reports):
        while any(isinstance(each, Loaded) for each in reports) and is_on("hold loads"):
            time.sleep(0.02)
        if is_on("slow tokens"):
            counts = [len(each.ids) for each in reports if isinstance(each, Tokens)]
            time.sleep(0.05 * max(counts, default=0))
        send(self, reports)
    Channel.send = slow_send
"""
"""For `faults.injected`, since a tiny model may finish before a test can act on it.

While the home has a file "hold loads", no load ends. While it has "slow tokens", each takes 50 ms.
"""

FREQUENT_KEEP_ALIVES = """
import sys
if "serve" in sys.orig_argv:
    from ovswap.api.http import replies
    replies.KEEP_ALIVE_SECONDS /= 20
"""
"""For `faults.injected`. A stream that waits for its model begins with a keep-alive."""

needs_parking = pytest.mark.skipif(sys.platform != "linux", reason="parking is Linux's")
needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")

EAGER_DRAFTS = """
import sys
if "ovswap.worker" in sys.orig_argv:
    from ovswap.worker.text.decoding.step_costs import StepCosts
    StepCosts.estimate = lambda self, context, sizes: [1.0] * len(sizes)
"""
"""For `injected`. A tiny model's steps are too short to time, so chance would decide on drafts."""


@contextlib.contextmanager
def refusing_port():
    """It is bound, so that nothing else takes it, but does not listen."""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield deaf.getsockname()[1]


def eventually(check, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def peak_megabytes(server):
    with open(f"/proc/{server.process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) >> 10


def ask(text):
    return [{"role": "user", "content": text}]


class BegunStream:
    """A chat's whole stream, once its first token has come. During a slow load, the response
    begins earlier, with keep-alives, and a crash at that point would be retried."""

    def __init__(self, stream):
        self.close, early = stream.close, []
        for chunk in stream:
            early.append(chunk)
            if chunk.choices and chunk.choices[0].delta.content:
                break
        self._chunks = itertools.chain(early, stream)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._chunks)

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.close()


class Server:
    """Give `config` for `ovswap serve --config`, or arguments with {port} and {grpc_port}."""

    def __init__(
        self,
        home,
        *arguments,
        config=None,
        environment=None,
        cwd=None,
        scheme="http",
        program=OVSWAP,
        port=None,
    ):
        self.port = port or free_port()
        self.grpc_port = free_port()
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        self.config_file = home / f"config-{self.port}.yaml"
        self._log = home / f"server-{self.port}.log"
        arguments = list(map(self._filled, arguments))
        environment = {name: self._filled(value) for name, value in (environment or {}).items()}
        if config is not None:
            self.write_config(config)
            arguments = ["serve", "--config", str(self.config_file), *arguments]
        settings = {"OVSWAP_HOME": str(home), "OVSWAP_LISTEN": f"127.0.0.1:{self.port}"}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*program, *arguments],
                env={**os.environ, "PYTHONUTF8": "1", **settings, **environment},
                stdout=log,
                stderr=log,
                cwd=cwd,
            )
        self.http = httpx.Client(base_url=self.url, timeout=180, trust_env=False, verify=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def __enter__(self):
        eventually(self._is_up, 180)
        return self

    def __exit__(self, *failure):
        self.stop()
        print(self.log)  # pytest shows this only when the test fails.
        assert "Unexpected failure" not in self.log
        assert "A background task failed" not in self.log
        assert "Exception in" not in self.log

    def stop(self):
        self.http.close()
        self.openai.close()
        self.process.send_signal(signal.SIGTERM if sys.platform == "win32" else signal.SIGINT)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    @property
    def log(self):
        return self._log.read_text(encoding="utf-8", errors="replace")

    def write_config(self, config):
        text = json.dumps(config, default=str, indent=1, ensure_ascii=False)
        self.config_file.write_text(text, encoding="utf-8")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def workers(self):
        return [each for each in self.descendants() if "ovswap.worker" in each.cmdline()]

    def models(self):
        return {model["id"]: model for model in self.http.get("/api/models").json()["models"]}

    def states(self):
        return {name: model["state"] for name, model in self.models().items()}

    def activity(self):
        """The recent requests, newest first."""
        return self.http.get("/api/activity").json()["requests"]

    def change(self, verb, model):
        self.http.post(f"/api/models/{verb}/{model}").raise_for_status()
        return self.models()[model]

    def chat(self, model, text="Say hello.", **options):
        options = {"max_tokens": 8, "temperature": 0, **options}
        return self.openai.chat.completions.create(model=model, messages=ask(text), **options)

    def say(self, model, text="Say hello.", **options):
        return self.chat(model, text, **options).choices[0].message.content

    def long_stream(self, model, tokens=4000, **options):
        options |= {"max_tokens": tokens, "stream": True, "extra_body": {"ignore_eos": True}}
        return BegunStream(self.chat(model, "Count.", **options))

    def _filled(self, text):
        return (
            str(text).replace("{port}", str(self.port)).replace("{grpc_port}", str(self.grpc_port))
        )

    def _is_up(self):
        assert self.process.poll() is None, self.log
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False
