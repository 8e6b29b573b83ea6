"""What one request's handler does must reach no other request, and end with its worker."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from support.clients import triton_grpc as triton
from support.faults import injected
from support.models import scratch_folder
from support.server import Server, eventually, is_gone, needs_signals
from support.tensor_models import adder
from support.tiny import random_decoder

pytestmark = pytest.mark.starts_first

MOTIONLESS_SECONDS = 3
QUICK_WATCHDOG = f"""
from ovswap.runtime.processes import watchdog
watchdog.MOTIONLESS_SECONDS = min(watchdog.MOTIONLESS_SECONDS, {MOTIONLESS_SECONDS})
"""
HANDLER = """
import os, pathlib, sqlite3, subprocess, sys, time

HERE = pathlib.Path(__file__).parent
latest = None

def load(model):
    model.calls, model.notes = 0, {}
    model.database = sqlite3.connect(":memory:")  # Refuses any thread but this one.

def act(body, step):
    with open(HERE / f"{body['note']}.log", "a") as log:
        log.write(step + " ")
    match body.get(step):
        case "raise":
            try:
                int(body["secret"])
            except ValueError as error:
                raise KeyError(body["secret"]) from error
        case "crash once" if not (HERE / f"{body['note']}.crashed").exists():
            (HERE / f"{body['note']}.crashed").touch()
            os._exit(3)
        case "wait":
            time.sleep(body.get("idle_seconds", 0))  # Unlike polling, this uses no CPU time.
            while not (HERE / f"{body['note']}.go").exists():
                time.sleep(0.05)
        case "start children":
            reader = [sys.executable, "-c", "import sys, time; sys.stdin.read(); time.sleep(600)"]
            started = [subprocess.Popen(reader, start_new_session=new) for new in (False, True)]
            body["children"] = [each.pid for each in started]

def preprocess(body, model):
    global latest
    latest = model.note = model.notes["latest"] = body["kept"] = body["note"]
    model.calls += model.database.execute("select 1").fetchone()[0]
    act(body, "before")
    time.sleep(0.002)
    return INPUTS

def postprocess(outputs, body, model):
    act(body, "after")
    notes = [latest, model.note, model.notes["latest"], body.get("kept")]
    return {"notes": notes, "calls": model.calls, "children": body.get("children")}
"""
INPUTS = {"text": {"text_input": ["Hello"]}, "tensor": {"x": [[1, 2]]}}
each_kind = pytest.mark.parametrize("kind", INPUTS)


def models_in(home):
    for kind, inputs in INPUTS.items():
        (home / f"{kind}.py").write_text(HANDLER.replace("INPUTS", repr(inputs)))
    folders = {"text": random_decoder(), "tensor": adder(home / "sums", 1)}
    return {kind: {"path": folders[kind], "handler": f"{kind}.py"} for kind in INPUTS}


@pytest.fixture(scope="module")
def server():
    with scratch_folder() as home:
        config = {"models": models_in(home), "logToStdout": "both"}
        grpc = "--grpc-listen", "127.0.0.1:{grpc_port}"
        with Server(
            home, *grpc, config=config, environment=injected(home, QUICK_WATCHDOG)
        ) as server:
            assert "sitecustomize" not in server.log
            yield server


@pytest.fixture(scope="module")
def impatient():
    with (
        scratch_folder() as home,
        Server(home, config={"models": models_in(home), "stallTimeout": 3}) as server,
    ):
        yield server


def predict(server, kind, note, timeout=180, **body):
    body |= {"note": note, "parameters": {"max_tokens": 4}}
    return server.http.post(f"/v1/models/{kind}:predict", json=body, timeout=timeout)


def steps(server, note):
    log = server.config_file.with_name(f"{note}.log")
    return log.read_text().split() if log.exists() else []


def release(server, note):
    server.config_file.with_name(f"{note}.go").touch()


def complete(server):
    options = {"max_tokens": 3, "temperature": 0, "timeout": 60}
    return server.openai.completions.create(model="text", prompt="Hi", **options)


@each_kind
def test_each_request_keeps_its_own_values_and_all_share_a_counter(server, kind):
    before = predict(server, kind, "first").json()["calls"]
    notes = [f"{kind}-{number}" for number in range(24)]
    with ThreadPoolExecutor(4) as clients:
        replies = list(clients.map(lambda note: predict(server, kind, note).json(), notes))
    assert [reply["notes"] for reply in replies] == [[note] * 4 for note in notes]
    assert sorted(reply["calls"] - before for reply in replies) == list(range(1, 25))


@each_kind
def test_grpc_cannot_get_around_the_handler(server, kind):
    with (
        triton.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client,
        pytest.raises(triton.InferenceServerException, match="only JSON over REST"),
    ):
        client.infer(kind, [])


@each_kind
def test_a_request_is_retried_from_its_start_after_a_crash(server, kind):
    note = f"crash-{kind}"
    assert predict(server, kind, note, after="crash once").json()["notes"] == [note] * 4
    assert steps(server, note) == ["before", "after"] * 2


def test_a_request_is_retried_from_its_start_when_its_worker_dies_while_generating(server):
    body = {"note": "killed", "parameters": {"max_tokens": 400, "ignore_eos": True}}
    worker = psutil.Process(server.change("load", "text")["pid"])
    with ThreadPoolExecutor() as clients:
        reply = clients.submit(server.http.post, "/v1/models/text:predict", json=body)
        eventually(lambda: steps(server, "killed"))
        worker.kill()
        assert reply.result().json()["notes"] == ["killed"] * 4
    assert steps(server, "killed") == ["before", "before", "after"]


@each_kind
def test_a_client_that_goes_away_holds_nobody_up(server, kind):
    server.change("load", kind)
    with pytest.raises(httpx.ReadTimeout):
        predict(server, kind, f"gone-{kind}", timeout=1, before="wait")
    with ThreadPoolExecutor() as clients:
        reply = clients.submit(predict, server, kind, "next")
        release(server, f"gone-{kind}")
        assert reply.result().json()["notes"] == ["next"] * 4


@each_kind
@pytest.mark.parametrize(("step", "status"), [("before", 400), ("after", 500)])
def test_an_exceptions_message_goes_only_to_its_own_client(server, kind, step, status):
    before = server.log
    reply = predict(server, kind, "raises", secret="Bob's diagnosis", **{step: "raise"})
    assert reply.status_code == status and "Bob's diagnosis" in reply.text
    eventually(lambda: f":predict {status}" in server.log[len(before) :])
    eventually(lambda: ": KeyError" in server.log[len(before) :])
    assert f'{kind}.py", line' in server.log[len(before) :]
    shown = [server.http.get(f"/api/{page}").text for page in ("logs", "activity", "models")]
    assert "diagnosis" not in "".join([server.log, *shown])


@each_kind
def test_a_body_that_python_cannot_hold_is_refused(server, kind):
    pid = server.change("load", kind)["pid"]
    reply = server.http.post(f"/v1/models/{kind}:predict", content=b'{"note": 1e999}')
    assert reply.status_code == 400 and server.models()[kind]["pid"] == pid


def test_a_handler_may_sleep_while_others_generate(server):
    pids = [server.change("load", kind)["pid"] for kind in INPUTS]
    sleep = {"before": "wait", "idle_seconds": MOTIONLESS_SECONDS + 5}
    with ThreadPoolExecutor() as clients:
        replies = [clients.submit(predict, server, k, f"slow-{k}", **sleep) for k in INPUTS]
        eventually(lambda: steps(server, "slow-text"))
        assert complete(server).usage.completion_tokens
        assert steps(server, "slow-text") == ["before"]
        for kind in INPUTS:
            release(server, f"slow-{kind}")
        assert [reply.result().status_code for reply in replies] == [200, 200]
    assert [steps(server, f"slow-{kind}") for kind in INPUTS] == [["before", "after"]] * 2
    assert [server.models()[kind]["pid"] for kind in INPUTS] == pids


@each_kind
def test_a_handler_that_overruns_fails_once_and_the_next_request_gets_a_new_worker(impatient, kind):
    server, first, second = impatient, f"stuck-{kind}", f"behind-{kind}"
    pid = server.change("load", kind)["pid"]
    with ThreadPoolExecutor() as clients:
        stuck = clients.submit(predict, server, kind, first, before="wait")
        eventually(lambda: steps(server, first))
        assert predict(server, kind, second).json()["notes"] == [second] * 4
        assert stuck.result().status_code == 500 and "stallTimeout" in stuck.result().text
    assert (steps(server, first), steps(server, second)) == (["before"], ["before", "after"])
    assert server.models()[kind]["pid"] != pid


def test_a_stream_outlives_a_handler_that_overruns(impatient):
    server = impatient
    pid = server.change("load", "text")["pid"]
    body = {"model": "text", "prompt": ["Hi"] * 500, "max_tokens": 500, "ignore_eos": True}
    with ThreadPoolExecutor() as clients:
        stuck = clients.submit(predict, server, "text", "stuck", before="wait")
        eventually(lambda: steps(server, "stuck"))
        with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as stream:
            lines = filter(None, stream.iter_lines())
            while not stuck.done():
                assert '"choices"' in next(lines)
            deadline = time.monotonic() + 2
            while time.monotonic() < deadline:
                assert '"choices"' in next(lines)
            assert server.models()["text"]["pid"] == pid
    assert predict(server, "text", "later").json()["notes"] == ["later"] * 4


def test_a_model_is_not_swapped_out_between_its_handlers_functions(serve, home):
    server = serve(config={"models": models_in(home), "maxResident": 1, "maxWait": 0})
    with ThreadPoolExecutor() as clients:
        reply = clients.submit(predict, server, "text", "held", before="wait")
        eventually(lambda: steps(server, "held"))
        rival = clients.submit(predict, server, "tensor", "rival")
        eventually(lambda: server.models()["tensor"]["waiting"])
        release(server, "held")
        assert reply.result().json()["notes"] == ["held"] * 4
        assert rival.result().status_code == 200
    assert steps(server, "held") == ["before", "after"]


@pytest.mark.parametrize(
    "ending", ["unload", "crash", pytest.param("server killed", marks=needs_signals)]
)
def test_a_handlers_children_end_with_its_worker(server, serve, home, ending):
    if ending == "server killed":
        server = serve(config={"models": models_in(home)})
    reply = predict(server, "tensor", "parent", before="start children").json()
    children = [psutil.Process(pid) for pid in reply["children"]]
    try:
        assert predict(server, "tensor", "again", timeout=20).status_code == 200
        if ending == "unload":
            server.http.post("/api/models/unload/tensor", timeout=20).raise_for_status()
        else:
            pid = server.models()["tensor"]["pid"] if ending == "crash" else server.process.pid
            psutil.Process(pid).kill()
        eventually(lambda: all(map(is_gone, children)), 20)
    finally:
        for child in filter(lambda each: not is_gone(each), children):
            child.kill()
