"""Importing a blob without a copy of its weights, on a simulated Lunar Lake."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from e2e.gpu import models, rig
from support import faults
from support.models import scratch_folder
from support.server import ONLY_ON_REQUEST, eventually, is_gone

pytestmark = pytest.mark.long

VARIABLE = "OV_GPU_ENABLE_ZERO_COPY_CACHE_LOAD"
EMBEDDING_BYTES = 262 * 128
"""The decoder's table of int8 token embeddings. No other tensor has its size."""
APPROVED = {"version": 1, "problem": None}

# The simulated GPU's timings are noise, so each trial is told which import is the slower.
FAULTS = """
import ctypes, mmap, os, signal, sys, time
home = os.environ["OVSWAP_HOME"]
def is_on(name):
    return os.path.exists(f"{home}/{name}")

if "serve" in sys.orig_argv and is_on("impatient"):
    from ovswap.runtime import zero_copy_trials
    zero_copy_trials._QUIET_SECONDS = 1

if "ovswap.worker.text.zero_copy" in sys.orig_argv:
    from ovswap.worker.text.stateful.context import Context
    extend, clock, contexts, lost = Context.extend, time.perf_counter, [], [0]
    time.perf_counter = lambda: clock() + lost[0]
    def faulty_extend(self, tokens):
        contexts.append(self)
        is_zero_copy = self is not contexts[0]
        lost[0] += 100 * (is_zero_copy == is_on("slower"))
        if is_zero_copy and is_on("crashes"):
            os.kill(os.getpid(), signal.SIGKILL)
        if is_zero_copy and is_on("fails"):
            raise RuntimeError("CL_OUT_OF_RESOURCES")
        while is_zero_copy and is_on("waits"):
            time.sleep(0.05)
        logits = extend(self, tokens)
        return -logits if is_zero_copy and is_on("wrong") else logits
    Context.extend = faulty_extend

if "ovswap.worker" in sys.orig_argv:
    def drop_pages(*_):
        [line] = [line for line in open("/proc/self/maps") if line.rstrip().endswith(".blob")]
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        size = ctypes.c_size_t(end - start)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)
    signal.signal(signal.SIGRTMIN, drop_pages)
"""


def start(home, *switches, **options):
    for name in switches:
        (home / name).touch()
    folder = models.int4_decoder()
    entries = {
        "stateful": {"path": folder, "engine": "stateful"},
        "paged": {"path": folder},
        "cpu": {"path": folder, **rig.EXACT_CPU},
    }
    config = {"models": entries, **ONLY_ON_REQUEST}
    variables = faults.injected(home, FAULTS)
    return rig.GpuServer(home, config, lunar_lake=True, **variables, **options)


def check_text(server, model="stateful", question=models.QUESTIONS[0]):
    expected = server.say("cpu", question, max_tokens=models.TOKENS)
    assert server.say(model, question, max_tokens=models.TOKENS) == expected
    assert server.models()[model]["engine"] == model


def check_new_worker(server, model="stateful"):
    server.change("unload", model)
    check_text(server, model)


def blob_in(home, name="model.blob"):
    [blob] = home.rglob(name)
    return blob


def identity_of(blob):
    return blob.stat().st_ino, blob.read_bytes()


def proof_in(home):
    return blob_in(home).with_name("zero-copy-proof.json")


def blob_mappings(server, model="stateful"):
    maps = psutil.Process(server.models()[model]["pid"]).memory_maps(grouped=False)
    return [each for each in maps if each.path.endswith(".blob")]


def copied_the_weights(server, model="stateful"):
    """And so has let go of the blob."""
    events = server.memory_events(model)
    has_copy = any(e.kind in rig.ALLOCATIONS and e.size == EMBEDDING_BYTES for e in events)
    return has_copy and server.hit_compile_cache(model) and not blob_mappings(server, model)


def await_log(server, words):
    eventually(lambda: words in server.log, 180)


def trial_process(server):
    [trial] = [p for p in server.descendants() if "ovswap.worker.text.zero_copy" in p.cmdline()]
    return trial


@pytest.fixture(scope="module")
def compile_cache():
    with scratch_folder() as home:
        with start(home, **{VARIABLE: "NO"}) as server:
            server.change("load", "stateful")
            server.change("unload", "stateful")
        yield Path(home, "cache", "compiled")


@pytest.fixture
def warm_home(home, compile_cache):
    shutil.copytree(compile_cache, home / "cache" / "compiled")
    return home


def test_after_its_trial_a_model_reads_its_weights_from_the_blob(home):
    with start(home) as server:
        check_text(server, "paged")  # If it had a trial, that would come first.
        check_text(server)
        await_log(server, "later loads will leave the weights in the compile cache (a step took")
        proof = json.loads(proof_in(home).read_bytes())
        assert proof["problem"] is None
        assert 0 < proof["zero_copy_step_seconds"] < proof["copying_step_seconds"]
        check_new_worker(server)
        assert "the weights stay in the compile cache, without a copy" in server.log

        events, [mapping] = server.memory_events("stateful"), blob_mappings(server)
        [buffer] = [each for each in events if each.kind == "host-buffer"]
        assert mapping.perms == "r--s"
        assert buffer.host_address == int(mapping.addr.partition("-")[0], 16)
        assert buffer.size == blob_in(home).stat().st_size and buffer.size % 4096 == 0
        parts = [e.size for e in events if (e.kind, e.handle) == ("sub-buffer", buffer.handle)]
        assert sum(parts) >= (models.int4_decoder() / "openvino_model.bin").stat().st_size
        assert [each.kind for each in events if each.size == EMBEDDING_BYTES] == ["sub-buffer"]
        assert not [each for each in events if each.kind == "copy" and each.size >= 4096]

        os.kill(server.models()["stateful"]["pid"], signal.SIGRTMIN)
        eventually(lambda: blob_mappings(server)[0].rss == 0)
        check_text(server, question=models.QUESTIONS[1])
        assert blob_mappings(server)[0].rss >= sum(parts) // 2
        assert server.log.count("trying an import without a copy") == 1


def test_the_variable_turns_it_off_whatever_the_verdict(warm_home):
    proof_in(warm_home).write_text(json.dumps(APPROVED))
    with start(warm_home, **{VARIABLE: "NO"}) as server:
        check_text(server)
        assert copied_the_weights(server) and "without a copy" not in server.log


def test_a_discrete_gpu_copies_even_when_it_is_asked_not_to(home):
    with start(home, discrete=True, **{VARIABLE: "YES"}) as server:
        server.change("load", "stateful")
        check_new_worker(server)
        assert copied_the_weights(server) and "without a copy" not in server.log


def test_the_variable_turns_it_on_without_a_trial_even_for_a_blob_with_no_padding(warm_home):
    blob = blob_in(warm_home)
    size = -(-len(blob.read_bytes().rstrip(b"\0")) // 128) * 128 + 128  # The plugin's own padding.
    os.truncate(blob, size + 128 * (size % 4096 == 0))
    with start(warm_home, **{VARIABLE: "YES"}) as server:
        check_text(server)
        assert blob_mappings(server) and not copied_the_weights(server)
        assert not proof_in(warm_home).exists()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", "the logits differ"),
        ("slower", "steps are slower"),
        ("fails", "CL_OUT_OF_RESOURCES"),
        ("crashes", "crashed or hung"),
    ],
)
def test_a_bad_trial_costs_neither_the_blob_nor_the_worker(warm_home, fault, reason):
    before = identity_of(blob_in(warm_home))
    with start(warm_home, "impatient", fault) as server:
        worker = server.change("load", "stateful")["pid"]
        await_log(server, "loads will go on copying the weights")
        assert reason in json.loads(proof_in(warm_home).read_bytes())["problem"]
        assert server.models()["stateful"]["pid"] == worker
        check_new_worker(server)
        assert copied_the_weights(server)
    assert identity_of(blob_in(warm_home)) == before


def test_a_trial_makes_way_for_any_models_request_and_for_the_servers_end(warm_home):
    with start(warm_home, "impatient", "waits") as server:
        server.change("load", "stateful")
        eventually(proof_in(warm_home).exists, 180)
        first = trial_process(server)
        server.say("cpu")
        await_log(server, "made way for other work")
        assert is_gone(first)
        eventually(lambda: server.log.count("trying an import") == 2)
        eventually(proof_in(warm_home).exists, 180)
        second = trial_process(server)
    assert is_gone(second) and not proof_in(warm_home).exists()


def test_a_worker_that_fails_without_a_copy_is_followed_by_one_that_copies(warm_home):
    proof_in(warm_home).write_text(json.dumps(APPROVED))
    with start(warm_home) as server:
        worker = server.change("load", "stateful")["pid"]
        assert blob_mappings(server)
        os.kill(worker, signal.SIGKILL)
        await_log(server, "SIGKILL")
        check_new_worker(server)
        assert copied_the_weights(server)


def test_the_plugin_cannot_share_a_paged_models_blob_so_that_load_copies(home):
    """Once a release of OpenVINO fails this test, the paged engine can have a trial too."""
    with start(home, **{VARIABLE: "YES"}) as server:
        server.change("load", "paged")
        server.change("unload", "paged")
        before = identity_of(blob_in(home, "paged-model.blob"))
        check_text(server, "paged")
        sizes = [each.size for each in server.memory_events("paged") if each.kind == "sub-buffer"]
        assert 0 in sizes
        assert re.search("its weights were copied after all: .*CL_INVALID_BUFFER_SIZE", server.log)
        assert copied_the_weights(server, "paged")
    assert identity_of(blob_in(home, "paged-model.blob")) == before


def test_a_device_without_memory_costs_neither_the_blob_nor_its_verdict(warm_home):
    before, refusal = identity_of(blob_in(warm_home)), '{"version": 1, "problem": "slower"}'
    proof_in(warm_home).write_text(refusal)
    with start(warm_home) as server:
        server.change("load", "cpu")
        server.hold_memory("cpu")
        assert "allocate" in server.http.post("/api/models/load/stateful").text
    assert identity_of(blob_in(warm_home)) == before
    assert proof_in(warm_home).read_text() == refusal


@pytest.mark.parametrize("damage", ["cut short", "bad kernels"])
def test_a_damaged_blob_is_compiled_again_and_loses_its_verdict(warm_home, damage):
    blob, proof = blob_in(warm_home), proof_in(warm_home)
    proof.write_text(json.dumps(APPROVED))
    content = blob.read_bytes()
    damaged = content[:100_000] if damage == "cut short" else content.replace(b"\x7fELF", b"oops")
    assert damaged != content
    blob.write_bytes(damaged)
    with start(warm_home, "waits") as server:
        server.change("load", "stateful")
        assert not proof.exists()
        check_new_worker(server)
        assert copied_the_weights(server)
