import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from support.faults import injected
from support.models import linked_copy, run_ovswap
from support.precision import EXACT
from support.server import SLOW_WORKERS, ask, eventually, is_gone, needs_signals

FAULTY_DEVICE = """
import os, sys
if "ovswap.worker" in sys.orig_argv:
    import openvino
    infer = openvino.InferRequest.infer
    def faulty_infer(*arguments, **options):
        if os.path.exists(f"{os.environ['OVSWAP_HOME']}/{os.getpid()}"):
            raise RuntimeError("CL_OUT_OF_RESOURCES")
        return infer(*arguments, **options)
    openvino.InferRequest.infer = faulty_infer
"""


def test_a_crash_or_a_device_error_fails_only_its_own_requests(serve, tiny_chat, home):
    paths = {"a": tiny_chat, "b": linked_copy(tiny_chat, home / "b")}
    config = {"models": {name: {"path": path, "properties": EXACT} for name, path in paths.items()}}
    server = serve(config=config, environment=injected(home, FAULTY_DEVICE + SLOW_WORKERS))
    expected = server.say("b")
    server.change("load", "a")
    (home / "slow tokens").touch()
    bystander = server.long_stream("b", 200)
    stream = server.long_stream("a")
    psutil.Process(server.models()["a"]["pid"]).kill()
    with pytest.raises(
        openai.APIError, match=r"a failed: its worker (was ended by SIGKILL|exited)"
    ):
        list(stream)
    assert server.models()["b"]["running"] == 1
    (home / "slow tokens").unlink()
    assert list(bystander)[-1].choices[0].finish_reason == "length"
    assert server.states()["a"] == "failed"
    assert server.say("a") == expected
    (home / str(server.models()["a"]["pid"])).touch()
    with pytest.raises(openai.InternalServerError, match="CL_OUT_OF_RESOURCES"):
        server.say("a")
    assert server.say("a") == server.say("b") == expected


def test_a_request_whose_worker_died_before_any_output_is_retried_once(serve, tiny_chat, home):
    config = {"models": {"a": {"path": tiny_chat, "properties": EXACT}}}
    server = serve(config=config, environment=injected(home, SLOW_WORKERS))
    expected, killed = server.say("a"), set()

    def kill_next_worker(state):
        def new_pid():
            model = server.models()["a"]
            is_in_use = model["state"] == state and model["running"] + model["waiting"]
            return is_in_use and model["pid"] not in killed and model["pid"]

        killed.add(pid := eventually(new_pid))
        psutil.Process(pid).kill()

    def streamed():
        return "".join(c.choices[0].delta.content for c in server.chat("a", stream=True))

    greedy = {"model": "a", "temperature": 0}

    def as_message():
        body = {**greedy, "messages": ask("Say hello."), "max_tokens": 8}
        return server.http.post("/v1/messages", json=body).json()["content"][0]["text"]

    def as_response():
        created = server.openai.responses.create(**greedy, input="Say hello.", max_output_tokens=16)
        return created.output_text[: len(expected)]

    with ThreadPoolExecutor() as threads:
        for asking in streamed, lambda: server.say("a"), as_message, as_response:
            psutil.Process(server.models()["a"]["pid"]).suspend()
            answer = threads.submit(asking)
            kill_next_worker("resident")
            assert answer.result() == expected
        server.change("unload", "a")
        (home / "hold loads").touch()
        answer = threads.submit(server.say, "a")
        kill_next_worker("loading")
        (home / "hold loads").unlink()
        assert answer.result() == expected

        psutil.Process(server.models()["a"]["pid"]).suspend()
        (home / "hold loads").touch()
        answer = threads.submit(server.say, "a")
        kill_next_worker("resident")
        kill_next_worker("loading")
        (home / "hold loads").unlink()
        with pytest.raises(openai.InternalServerError, match="its worker"):
            answer.result()


def test_a_hung_worker_is_replaced(serve, tiny_chat, home):
    config = {"stallTimeout": 2, "models": {"a": {"path": tiny_chat}}}
    server = serve(config=config, environment=injected(home, SLOW_WORKERS))
    (home / "slow tokens").touch()
    stream = server.long_stream("a")
    worker = psutil.Process(server.models()["a"]["pid"])
    worker.suspend()
    with pytest.raises(openai.APIError, match="no progress for 2 s"):
        list(stream)
    assert is_gone(worker)
    assert server.say("a")


def test_a_load_that_overruns_its_deadline_is_tried_again(serve, tiny_chat):
    # A prewarm would take the spare worker before it can be suspended.
    server = serve(
        config={"loadTimeout": 3, "prewarm": False, "models": {"a": {"path": tiny_chat}}}
    )
    server.models()
    for spare in server.workers():
        spare.suspend()
    with pytest.raises(openai.InternalServerError, match="3 s while loading"):
        server.say("a")
    assert server.say("a")


def test_models_that_cannot_load_fail_alone_with_their_cause(serve, tiny_chat, medium, home):
    broken = linked_copy(tiny_chat, home / "broken")
    (broken / "openvino_model.xml").write_text("<net")
    pointer = linked_copy(tiny_chat, home / "pointer")
    (pointer / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1")
    causes = {
        "broken": ({"path": broken}, "openvino_model.xml"),
        "pointer": ({"path": pointer}, "git lfs pull"),
        "missing": ({"path": home / "missing"}, "does not exist"),
        "large": ({"path": medium}, r"needs \d+ MiB, but the memory budget leaves it 450 MiB"),
        "elsewhere": ({"path": tiny_chat, "device": "GPU.7"}, "no device GPU.7 here, only CPU"),
    }
    models = {name: model for name, (model, _) in causes.items()}
    models["good"] = {"path": tiny_chat}
    server = serve(config={"memoryBudget": "450MiB", "prewarm": False, "models": models})
    for name, (_, cause) in causes.items():
        with pytest.raises(openai.InternalServerError, match=f"{name} cannot be loaded: .*{cause}"):
            server.chat(name, stream=True)
    assert server.states() == {**dict.fromkeys(causes, "failed"), "good": "cold"}
    assert server.say("good")
    assert "Traceback" not in server.log
    (broken / "openvino_model.xml").write_bytes((tiny_chat / "openvino_model.xml").read_bytes())
    assert server.say("broken")
    replaced = psutil.Process(server.models()["broken"]["pid"])
    os.utime(broken / "openvino_model.xml")
    assert server.say("broken")
    eventually(lambda: is_gone(replaced), 10)


def is_listening(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) == 0


@needs_signals
def test_ctrl_c_drains_and_leaves_nothing_behind(serve, tiny_chat, other_tiny_chat, home):
    config = {"models": {"a": {"path": tiny_chat}, "b": {"path": other_tiny_chat}}}
    server = serve(config=config, environment=injected(home, SLOW_WORKERS))
    server.change("park", "b")
    (home / "slow tokens").touch()
    stream = server.long_stream("a", 200)
    workers = server.descendants()
    os.kill(server.process.pid, signal.SIGINT)
    eventually(lambda: not is_listening(server))
    (home / "slow tokens").unlink()
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert server.process.wait(30) == 0
    assert all(map(is_gone, workers))
    assert not list((home / "cache/spill").iterdir())
    assert "Traceback" not in server.log


def test_no_worker_survives_a_killed_server(serve, tiny_chat):
    server = serve(config={"models": {"a": {"path": tiny_chat}}})
    psutil.Process(server.change("load", "a")["pid"]).suspend()
    workers = server.descendants()
    server.process.kill()
    eventually(lambda: all(map(is_gone, workers)), 10)


def test_a_key_guards_everything_but_health(serve, tiny_chat, home):
    (home / "keys").write_text("s3cret\r\n", encoding="utf-16")
    server = serve("serve", tiny_chat, "--api-key-file", home / "keys")
    with pytest.raises(openai.AuthenticationError):
        server.openai.models.list()
    assert server.http.post(f"/api/models/load/{tiny_chat.name}").status_code == 401
    assert server.openai.with_options(api_key="s3cret").models.list().data[0].id == tiny_chat.name


def test_mistakes_at_the_start_get_one_plain_line(tiny_chat, home):
    (home / "config.yaml").write_text(json.dumps({"maxResident": 0}, indent=1))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            ([tiny_chat, "--listen", taken.getsockname()[1]], "the port is in use"),
            ([home, "--listen", "0"], "has no "),
            (["--config", home / "config.yaml"], "config.yaml, line 2, maxResident"),
            (["--config", home / "absent.yaml"], "cannot read"),
            ([tiny_chat, tiny_chat], "two models are named"),
        ]:
            result = run_ovswap(home, "serve", *arguments)
            assert result.returncode == 1
            (line,) = result.stderr.splitlines()
            assert message in line
