"""Have the server run its self-tests, and read the results that it leaves beside the blobs."""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

from ovswap.bench.device.hardware import ProbedDevice
from ovswap.bench.device.report import NOT_REACHED
from ovswap.bench.device.testbed import Testbed
from ovswap.bench.server import Server
from ovswap.errors import OvswapError
from ovswap.protocol.zero_copy import PROOF_FILE

_PREWARM_START_SECONDS = 15
_TRIAL_START_SECONDS = 20
"""It starts once the server has been idle for ten."""
_TRIAL_PROGRAM = "ovswap.worker.text.zero_copy"


class SelfTest(NamedTuple):
    engine: str
    files: str


SELF_TESTS = {
    "paged_attention": SelfTest("paged", "paged-attention.json"),
    "paged_kv_cache": SelfTest("paged", "*paged-proof.json"),
    "stateful_kv_cache": SelfTest("stateful", "restore-proof.json"),
    "zero_copy": SelfTest("stateful", PROOF_FILE),
}


def why_not_applicable(name: str, device: ProbedDevice) -> str | None:
    if device.kind == "NPU":
        return "an NPU runs only the sequential engine, which has no self-test"
    return device.why_no_zero_copy if name == "zero_copy" else None


def not_yet_run(device: ProbedDevice) -> dict[str, dict[str, Any]]:
    return {
        name: {"result": "not run", "cause": why_not_applicable(name, device) or NOT_REACHED}
        for name in SELF_TESTS
    }


def run_self_tests(bed: Testbed, step: str, engine: str) -> None:
    """A prewarm runs every proof that is due. It also fills the first model's compile cache."""
    names = [
        name
        for name, test in SELF_TESTS.items()
        if test.engine == engine and not why_not_applicable(name, bed.device)
    ]
    cause = f"the step '{step}' did not finish"
    try:
        # `auto` is paged wherever that can run, and is what the cases' blobs are filed under.
        configured = "auto" if engine == "paged" else engine
        parks = bed.device.kind == "CPU"  # There, a model may have no blob to be prewarmed for.
        with bed.serving(
            step, ["first"], configured, parks=parks, prewarms=True, zero_copy=None
        ) as server:
            _wait_for_prewarm(server)
            cause = f"the {engine} engine did not run it for this model"
            if "zero_copy" in names and _comes_true(_is_trial_running, _TRIAL_START_SECONDS):
                while _is_trial_running():
                    time.sleep(0.2)
            elif "zero_copy" in names:
                cause = "the server did not start it; a trial needs much free memory"
    finally:
        for name in names:
            result = _read_result(bed, SELF_TESTS[name])
            bed.report.self_tests[name] = result or {"result": "not run", "cause": cause}


def _wait_for_prewarm(server: Server) -> None:
    if not _comes_true(lambda: server.request("/api/timeline")["events"], _PREWARM_START_SECONDS):
        cause = server.models()["first"]["error"] or "the server did not prewarm the model"
        raise OvswapError(cause)
    while (status := server.models()["first"])["state"] in ("loading", "resident"):
        time.sleep(0.2)
    if status["error"]:
        raise OvswapError(status["error"])


def _comes_true(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if condition():
            return True
        time.sleep(0.2)
    return False


def _is_trial_running() -> bool:
    """Its file does not tell, since a trial writes a refusal first, in case it crashes."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if _TRIAL_PROGRAM in process.cmdline():
                return True
    return False


def _read_result(bed: Testbed, test: SelfTest) -> dict[str, Any] | None:
    if not (file := next(bed.cache.glob(f"compiled/*/*/{test.files}"), None)):
        return None
    stored = json.loads(file.read_bytes())
    problem = stored.get("problem") and bed.scrubber.scrub(stored["problem"])
    timings = {key: value for key, value in stored.items() if key.endswith("_seconds")}
    return {"result": "failed" if problem else "passed", "cause": problem, **timings}
