import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.clients import triton_grpc
from support.models import EMBEDDER, OVSWAP, pulled
from support.server import eventually
from support.tensor_models import adder


def added(server, target):
    reply = server.http.post(f"/v1/models/{target}:predict", json={"instances": [[0, 0]]})
    return reply.json()["predictions"][0][0] if reply.is_success else reply.json()["error"]


def test_a_new_version_takes_over_with_no_failed_request(serve, home):
    adder(home / "model/1", 1)
    server = serve("serve", home / "model", environment={"MODEL_NAME": "sums"})
    answers, done = [added(server, "sums")], threading.Event()

    def keep_asking():
        while not done.wait(0.005):
            answers.append(added(server, "sums"))

    with ThreadPoolExecutor() as threads:
        asking = threads.submit(keep_asking)
        try:
            whole = adder(home / "elsewhere", 10)
            (home / "model/10").mkdir()
            shutil.copy(whole / "model.xml", home / "model/10")
            (home / "model/10/model.bin").write_bytes(b"")
            eventually(lambda: "version 1 stays, as 10 failed" in server.log)
            assert set(answers) == {1}
            shutil.copy(whole / "model.bin", home / "model/10")
            eventually(lambda: answers[-1] == 10)
        finally:
            done.set()
        asking.result()
    assert set(answers) == {1, 10} and answers == sorted(answers)
    assert added(server, "sums/versions/1") == "sums has no version 1; it has 10"
    shutil.rmtree(home / "model/10")
    assert added(server, "sums") == 1


def test_the_server_is_ready_unless_every_model_is_broken(serve, home):
    adder(home / "good/1", 1)
    (adder(home / "bad/1", 2) / "model.bin").write_bytes(b"")
    bad, good = {"bad": {"path": "bad"}}, {"good": {"path": "good"}}
    server = serve("--grpc-listen", "127.0.0.1:{grpc_port}", config={"models": bad | good})

    def is_ready():
        status = server.http.get("/v2/health/ready").status_code
        with triton_grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
            return {(200, True): True, (503, False): False}[status, client.is_server_ready()]

    assert "cannot be loaded" in added(server, "bad")
    assert is_ready() and server.states() == {"bad": "failed", "good": "cold"}
    server.write_config({"models": bad})
    server.http.post("/v1/config/reload")
    assert "cannot be loaded" in added(server, "bad")
    assert not is_ready() and server.http.get("/v2/health/live").is_success
    adder(home / "bad/1", 2)
    eventually(lambda: server.http.get("/v2/health/ready").is_success)
    assert is_ready() and added(server, "bad") == 2


def test_version_policies(serve, home):
    for version in 1, 2, 3:
        adder(home / f"model/{version}", version)
    policies = {
        "all": {"all": {}},
        "two": {"latest": {"num_versions": 2}},
        "first": {"specific": {"versions": [1]}},
        "absent": {"specific": {"versions": [9]}},
    }
    models = {name: {"path": home / "model", "versions": each} for name, each in policies.items()}
    server = serve(config={"models": {**models, "file": {"path": home / "model/2/model.xml"}}})
    assert [added(server, name) for name in ("all", "two", "first", "file")] == [3, 3, 1, 2]
    assert [added(server, f"all/versions/{version}") for version in (1, 2, 3)] == [1, 2, 3]
    assert added(server, "two/versions/1") == "two has no version 1; it has 2, 3"
    assert "none of the versions" in added(server, "absent")
    statuses = server.http.get("/v1/config").json()["two"]["model_version_status"]
    assert [each["version"] for each in statuses] == ["2", "3"]
    assert server.http.post("/v1/config/reload").status_code == 200
    assert added(server, "all/versions/2") == 2


def test_a_folder_of_small_models_shares_one_worker_within_the_budget(serve, home):
    for number in range(60):
        adder(home / f"models/team {number % 2}/m{number}/1", number)
    names = [f"team {number % 2}/m{number}" for number in range(60)]
    server = serve("serve", home / "models", "--memory-budget", "140MiB")
    assert set(server.http.get("/v1/models").json()["models"]) == set(names)
    assert all(server.http.get(f"/v1/models/{name}").json()["ready"] for name in names[:5])
    assert set(server.states().values()) == {"cold"}
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda name: added(server, name), names * 2)) == [*range(60)] * 2
    resident = [model for model in server.models().values() if model["state"] == "resident"]
    assert 5 < len(resident) < 40 and sum(m["memory_bytes"] for m in resident) <= 70 << 20
    (pid,) = {model["pid"] for model in resident}

    psutil.Process(pid).kill()
    # One may be resident again already, in a new worker, if it has been loaded ahead.
    eventually(
        lambda: all(m["state"] != "resident" or m["pid"] != pid for m in server.models().values())
    )
    assert added(server, names[59]) == 59
    adder(home / "models/late/1", 99)
    assert server.http.post("/v2/repository/models/late/load").json()["load"]
    assert added(server, "late") == 99


@pytest.mark.skipif(not os.access("/sys/fs/cgroup/cpu", os.W_OK), reason="makes a cgroup")
def test_models_under_a_cpu_quota_get_that_many_threads(serve, small):
    group = f"/sys/fs/cgroup/cpu/ovswap-test-{os.getpid()}"
    entering = 'echo 100000 >"$0/cpu.cfs_quota_us" && echo $$ >"$0/cgroup.procs" && exec "$@"'
    models = {"chat": {"path": small}, "embed": {"path": pulled(EMBEDDER)}}
    os.mkdir(group)
    try:
        server = serve(config={"models": models}, program=["sh", "-c", entering, group, *OVSWAP])
        try:
            assert server.openai.embeddings.create(model="embed", input="Tea").data
            worker = psutil.Process(server.change("load", "chat")["pid"])
            before = {thread.id: thread.user_time for thread in worker.threads()}
            list(server.long_stream("chat", 40))
            work = [thread.user_time - before.get(thread.id, 0) for thread in worker.threads()]
            assert max(work) > 0.8 * sum(work)
        finally:
            server.stop()
    finally:
        os.rmdir(group)
