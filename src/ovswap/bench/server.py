"""An ovswap server of the benchmark's own, and a client light enough not to disturb it."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ovswap.bench.ports import free_port
from ovswap.bench.workloads import Prompt
from ovswap.errors import OvswapError
from ovswap.system import children, host

_TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Reply:
    first_token_seconds: float
    text: str
    seconds: float
    prompt_tokens: int
    tokens: int
    accepted_drafts: int = 0
    """How many of its tokens came from speculation."""
    prefill_seconds: float = 0
    """This and `decode_seconds` are as the server timed them."""
    decode_seconds: float = 0
    cached_tokens: int = 0

    @property
    def decode_rate(self) -> float:
        """Tokens a second, after the first."""
        return (self.tokens - 1) / (self.seconds - self.first_token_seconds)


class Server:
    """A running ovswap or llama-server, and the requests that benchmarks make of it."""

    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self.process = process
        self.port = port
        self.log = log
        self.start_seconds = 0.0

    @contextlib.contextmanager
    def send(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, _TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            content = None if body is None else json.dumps(body).encode()
            connection.request("GET" if body is None else "POST", path, content)
            response = connection.getresponse()
            if response.status != 200:
                raise OvswapError(f"{path} answered {response.status}: {response.read().decode()}")
            yield response

    def request(self, path: str, body: object = None) -> Any:
        with self.send(path, body) as response:
            return json.load(response)

    def generate(self, model: str, prompt: Prompt, tokens: int = 1, **fields: object) -> Reply:
        is_chat = not isinstance(prompt, str)
        body = {
            "model": model,
            "messages" if is_chat else "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **fields,
        }
        began, first, text = time.perf_counter(), 0.0, ""
        totals: dict[str, Any] = {}
        with self.send("/v1/chat/completions" if is_chat else "/v1/completions", body) as response:
            for line in response:
                chunk = json.loads(line[6:]) if line.startswith(b"data: {") else {}
                if "error" in chunk:
                    raise OvswapError(chunk["error"]["message"])
                totals |= (chunk.get("usage") or {}) | chunk.get("timings", {})
                for choice in chunk.get("choices", ()):
                    text += (choice["delta"].get("content") or "") if is_chat else choice["text"]
                    if not first and (text or choice["finish_reason"]):
                        first = time.perf_counter() - began
        counts = (
            totals.get(n, 0) for n in ("prompt_tokens", "completion_tokens", "draft_n_accepted")
        )
        phases = (totals.get(n, 0) / 1000 for n in ("prompt_ms", "predicted_ms"))
        cached = (totals.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        seconds = time.perf_counter() - began
        return replace(Reply(first, text, seconds, *counts, *phases), cached_tokens=cached)

    def first_token(self, model: str, prompt: Prompt) -> float:
        return self.generate(model, prompt).first_token_seconds

    def models(self) -> dict[str, dict[str, Any]]:
        return {model["id"]: model for model in self.request("/api/models")["models"]}

    def change(self, verb: str, model: str) -> dict[str, Any]:
        """Load, park or unload a model, and give its status."""
        with self.send(f"/api/models/{verb}/{quote(model)}", {}):
            return self.models()[model]

    def wait_until_listening(self, began: float, probe: str = "/health") -> None:
        while self.process.poll() is None and time.perf_counter() - began < 60:
            with contextlib.suppress(ConnectionError, OvswapError), self.send(probe):
                self.start_seconds = time.perf_counter() - began
                return
            time.sleep(0.01)
        raise OvswapError(f"the server did not start: {self.read_log()}")

    def read_log(self) -> str:
        return self.log.read_text("utf-8", errors="replace")


@contextlib.contextmanager
def started(
    arguments: Sequence[str],
    port: int,
    scratch: Path,
    environment: Mapping[str, str] | None = None,
    on_start: Callable[[int], None] | None = None,
    program: Sequence[str] = (),
) -> Iterator[Server]:
    """Run ovswap, or else `program`, with these arguments until the `with` ends."""
    log = scratch / f"server-{port}.log"
    began = time.perf_counter()
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*(program or children.command("ovswap")), *arguments],
            stdout=output,
            stderr=output,
            env={**os.environ, "OVSWAP_HOME": str(scratch / "home"), **(environment or {})},
        )
    try:
        host.adopt(process.pid)
        if on_start:
            on_start(process.pid)
        server = Server(process, port, log)
        server.wait_until_listening(began)
        yield server
    finally:
        process.send_signal(signal.SIGTERM if sys.platform == "win32" else signal.SIGINT)
        process.wait()


def serving(
    config: Mapping[str, Any],
    scratch: Path,
    environment: Mapping[str, str] | None = None,
    on_start: Callable[[int], None] | None = None,
) -> contextlib.AbstractContextManager[Server]:
    """Serve this config. Features that would load models unasked are off unless it sets them."""
    port = free_port()
    (scratch / "home/cache/habits.json").unlink(missing_ok=True)  # The last measure's history.
    file = scratch / f"config-{port}.yaml"
    plain = {"prewarm": False, "loadAhead": False, "shareWorkers": False}
    file.write_text(json.dumps({**plain, **config}, default=str))
    arguments = ["serve", "--config", str(file), "--listen", f"127.0.0.1:{port}"]
    return started(arguments, port, scratch, environment, on_start)
