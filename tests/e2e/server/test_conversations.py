import fnmatch
import json
import os
import shutil
import stat
import sys
import time
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import psutil
import pytest
import tokenizers
from support.faults import injected
from support.models import linked_copy, run_ovswap
from support.precision import EXACT
from support.server import eventually

from ovswap.worker.text.decoding.self_test import MAX_ERROR
from ovswap.worker.text.stateful.context import Context
from ovswap.worker.text.stateful.engine import score_only_last_tokens
from ovswap.worker.text.stateful.self_test import measure_errors

pytestmark = pytest.mark.starts_first

LEDGER = " ".join(f"Crate {number} holds {number * 7 % 23} pears." for number in range(40))
STALLED_WRITE = """
import os, sys, time
if "ovswap.worker" in sys.orig_argv:
    replace = os.replace
    def stalled(draft, file):
        if str(file).endswith(".block") and os.path.exists(os.environ["OVSWAP_HOME"] + "/stall"):
            os.truncate(draft, 1000)
            time.sleep(600)
        replace(draft, file)
    os.replace = stalled
"""
# The GPU plugin drops a state that is set on a request which has not inferred, and says nothing.
# With NEEDED_TOKENS=2, it does so in spite of the priming token.
IGNORED_STATE = """
import os, sys
if "ovswap.worker" in sys.orig_argv:
    import openvino as ov
    create = ov.CompiledModel.create_infer_request
    class State:
        def __init__(self, real, request):
            self.real, self.request, self.name = real, request, real.name
        @property
        def state(self):
            return self.real.state
        @state.setter
        def state(self, tensor):
            if self.request.inferred >= int(os.environ["NEEDED_TOKENS"]):
                self.real.state, self.request.held = tensor, tensor.shape[2]
    class Request:
        def __init__(self, compiled):
            self.real, self.inferred, self.held = create(compiled), 0, 0
        def __getattr__(self, name):
            return getattr(self.real, name)
        def query_state(self):
            return [State(each, self) for each in self.real.query_state()]
        def infer(self, inputs, **options):
            self.inferred += inputs["input_ids"].size
            self.held += inputs["input_ids"].size
            mask = inputs["attention_mask"][:, : self.held]
            return self.real.infer({**inputs, "attention_mask": mask}, **options)
    ov.CompiledModel.create_infer_request = lambda compiled: Request(compiled)
"""
MISPLACED_CUT = """
import sys
if "ovswap.worker" in sys.orig_argv:
    from ovswap.worker.text.stateful.context import Context
    def keep_the_end(self, length):
        states = list(self.slices(len(self.tokens) - length))
        self.fill(self.tokens[:length], lambda at, into: into.__setitem__(..., states[at]), "f2")
    Context.cut_to = keep_the_end
"""
# Cuts and restores are weighed against a prefill, which a tiny model does almost as quickly.
COSTLY_PREFILL = """
import sys
if "ovswap.worker" in sys.orig_argv:
    from ovswap.worker.text.stateful.context import Context
    Context.seconds_per_token = property(lambda self: 0.01, lambda self, measured: None)
"""
EITHER_ENGINE = pytest.mark.parametrize("engine", ["paged", "stateful"])
NOT_RESTORED = "Conversations will be read again, not restored"
LAZY_SELF_TEST = {"prewarm": False}
"""A prewarm would run the self-test before any request needs it."""


@pytest.fixture
def engine():
    return "stateful"


@pytest.fixture
def start(serve, tiny_chat, engine):
    def start(environment=None, model=None, **config):
        # The stateful engine computes a restored prompt just as it does a new one.
        properties = EXACT if engine == "paged" else {}
        entry = {"path": tiny_chat, "engine": engine, "properties": properties, **(model or {})}
        models = {"a": entry}
        return serve(config={"parking": False, "models": models, **config}, environment=environment)

    return start


def complete(server, prompt, key="unused"):
    client = server.openai.with_options(api_key=key)
    reply = client.completions.create(model="a", prompt=prompt, max_tokens=8, temperature=0)
    usage = reply.usage
    return reply.choices[0].text, usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens


def recent_log(server):
    """Unlike the console, this has what workers print."""
    return server.http.get("/api/logs").text


def stored(home, pattern="*.block"):
    folders = os.walk(home / "cache/conversations")  # The server removes empty ones meanwhile.
    return [Path(at, name) for at, _, names in folders for name in fnmatch.filter(names, pattern)]


@pytest.mark.parametrize(
    ("engine", "model"),
    [
        ("paged", "small"),
        ("stateful", "tiny_chat"),
        pytest.param("stateful", "small", marks=pytest.mark.long),
    ],
)
def test_a_conversation_outlives_a_side_request_an_unload_and_a_restart(
    start, home, request, model
):
    entry = {"path": request.getfixturevalue(model), "properties": {}}
    environment = injected(home, COSTLY_PREFILL) if model == "tiny_chat" else None
    prompt = f"{LEDGER * 5}\nCrate 3 holds"
    server = start(environment, entry)
    expected, cached, length = complete(server, prompt)
    assert cached == 0 and length > 2000
    assert complete(server, "A title for this:")[1] == 0
    assert complete(server, prompt) == (expected, length - 1, length)
    server.change("unload", "a")
    assert complete(server, prompt) == (expected, length - 1, length)
    mapped = [each.path for each in psutil.Process(server.models()["a"]["pid"]).memory_maps()]
    assert any(path.endswith("model.blob") for path in mapped)
    phases = server.models()["a"]["load_phases"]
    assert set(phases) == {"wait_for_process", "compile", "set_up", "warm_up"}
    first = stored(home)
    server.stop()

    server = start(environment, entry)
    assert complete(server, prompt) == (expected, length - 1, length)
    rewritten = f"{LEDGER * 5}\nBarrel {LEDGER}"
    assert length - 8 < complete(server, rewritten)[1] < length - 1
    server.change("unload", "a")
    assert 0 < len(set(stored(home)) - set(first)) < len(first) / 3
    if sys.platform != "win32":
        modes = [stat.S_IMODE(each.stat().st_mode) for each in (first[0], first[0].parent)]
        assert modes == [0o600, 0o700]
    assert run_ovswap(home, "forget").returncode == 0
    assert stored(home) == [] and complete(server, LEDGER)[1] == 0


@EITHER_ENGINE
def test_damage_and_a_kill_in_mid_write_cost_only_time(start, home):
    (home / "stall").touch()
    server = start(injected(home, STALLED_WRITE))
    expected = complete(server, LEDGER)
    eventually(
        lambda: [file for file in stored(home, "*.unfinished") if file.stat().st_size == 1000]
    )
    psutil.Process(server.models()["a"]["pid"]).kill()
    (home / "stall").unlink()
    eventually(lambda: server.states()["a"] == "failed")
    for position in None, 10, -100:
        for file in stored(home) if position else ():
            content = bytearray(file.read_bytes())
            content[position] ^= 1
            file.write_bytes(content)
        assert complete(server, LEDGER)[0] == expected[0]
        server.change("unload", "a")
    for blob in home.rglob("model.blob"):
        os.truncate(blob, 5000)
    assert complete(server, LEDGER)[:2] == (expected[0], expected[2] - 1)


@EITHER_ENGINE
def test_keys_are_apart_and_new_weights_start_afresh(start, tiny_chat, home):
    folder = linked_copy(tiny_chat, home / "model")
    server = start(model={"path": folder}, apiKeys=["unused", "other"])
    server.http.headers["x-api-key"] = "unused"
    assert [complete(server, LEDGER, key)[1] > 0 for key in ("unused", "other", "unused")] == [
        False,
        False,
        True,
    ]
    server.change("unload", "a")
    old = stored(home) + list(home.rglob("model.blob"))
    os.utime(folder / "openvino_model.xml")
    assert complete(server, LEDGER)[1] == 0
    server.change("unload", "a")
    assert len(old) >= 3 and not any(file.exists() for file in old)


@pytest.mark.parametrize(
    ("engine", "mapped"),
    [("paged", True), pytest.param("stateful", True, marks=pytest.mark.long), ("stateful", False)],
)
def test_one_cap_and_an_expiry_hold_at_the_start_and_on_each_write(start, home, mapped):
    other = home / "cache/conversations" / ("a" * 16) / ("b" * 16) / "anyone"
    other.mkdir(parents=True)
    for name, age in ("e" * 16, 30), ("2" * 16, 2), ("1" * 16, 1):
        (other / f"{name}.kv").write_bytes(bytes(1280 << 10 if age < 30 else 1))
        os.utime(other / f"{name}.kv", (time.time() - age * 86400,) * 2)
    server = start(model={"mappedWeights": mapped, "properties": {}}, diskBudget="2MiB")
    eventually(lambda: [file.stem for file in stored(home, "*.kv")] == ["1" * 16])
    complete(server, LEDGER * 6)
    server.change("unload", "a")
    assert stored(home, "*.kv") == []  # The new conversation needed its room.
    blobs = list(home.rglob("*.blob"))
    assert stored(home) and (mapped or not blobs)  # A blob with the weights in it does not fit.
    assert sum(f.stat().st_size for f in stored(home) + stored(home, "*.kv") + blobs) <= 2 << 20


def test_a_state_that_cannot_be_set_is_recomputed(start, home):
    server = start(model={"properties": {"KV_CACHE_PRECISION": "u4"}})
    assert complete(server, LEDGER) == complete(server, LEDGER)
    server.change("unload", "a")
    assert stored(home) == []


def test_a_restore_works_on_a_device_that_must_infer_first(start, home):
    server = start(injected(home, IGNORED_STATE) | {"NEEDED_TOKENS": "1"}, **LAZY_SELF_TEST)
    expected, _, length = complete(server, LEDGER)
    assert not list(home.rglob("restore-proof.json"))  # Nothing has needed it yet.
    for _ in "before the self-test", "after it":
        server.change("unload", "a")
        assert complete(server, LEDGER) == (expected, length - 1, length)
    assert NOT_RESTORED not in recent_log(server)


def test_an_ignored_restore_is_found_out_once_and_recomputed(start, home):
    server = start(injected(home, IGNORED_STATE) | {"NEEDED_TOKENS": "2"}, **LAZY_SELF_TEST)
    expected = complete(server, LEDGER)
    server.change("unload", "a")
    assert stored(home) and complete(server, LEDGER) == expected
    eventually(lambda: "the logits after a restore are wrong" in recent_log(server))

    server.stop()
    server = start()  # Without the fault, so a second self-test would pass.
    assert complete(server, LEDGER) == expected
    eventually(lambda: NOT_RESTORED in recent_log(server))
    server.change("unload", "a")
    (verdict,) = home.rglob("restore-proof.json")
    verdict.write_text(json.dumps({**json.loads(verdict.read_text()), "version": 0}))
    assert complete(server, LEDGER) == (expected[0], expected[2] - 1, expected[2])


def test_a_wrong_cut_is_found_out_and_recomputed(start, home):
    server = start(injected(home, MISPLACED_CUT), conversationTTL=0, **LAZY_SELF_TEST)
    assert complete(server, LEDGER) == complete(server, LEDGER)
    eventually(lambda: "the logits after a cut are wrong" in recent_log(server))


@pytest.mark.parametrize(
    ("inference", "cache"),
    [pytest.param("f32", "f32", marks=pytest.mark.long), ("f32", "u8"), ("bf16", "u8")],
)
def test_the_self_test_allows_for_rounding(small, inference, cache):
    properties = {"INFERENCE_PRECISION_HINT": inference, "KV_CACHE_PRECISION": cache}
    score_only_last_tokens(model := ov.Core().read_model(small / "openvino_model.xml"))
    compiled = ov.Core().compile_model(model, "CPU", properties)
    context = Context(compiled.create_infer_request, is_readable=True, seconds_per_token=1)
    errors = measure_errors(context)
    assert max(errors.values()) < MAX_ERROR


def test_the_compile_cache_is_filled_in_idle_time_and_a_request_is_its_warm_up(start, home):
    server = start()
    eventually(lambda: list(home.rglob("model.blob")) and server.states()["a"] == "cold")
    assert list(home.rglob("restore-proof.json"))
    expected = complete(server, LEDGER)
    assert server.models()["a"]["load_phases"]["warm_up"] < 0.001
    server.stop()
    server = start()
    assert complete(server, LEDGER)[:2] == (expected[0], expected[2] - 1)
    assert "prewarming" not in server.log


def test_a_recurrent_state_is_extended_but_never_cut_or_stored(start, tiny_chat, home):
    folder = shutil.copytree(
        tiny_chat, home / "recurrent", ignore=shutil.ignore_patterns("*_model.*")
    )
    dice = np.random.default_rng(0)
    table, head = (dice.standard_normal(s, np.float32) for s in ((49152, 8), (8, 49152)))
    ids, mask = (ops.parameter([1, -1], np.int64, name=n) for n in ("input_ids", "attention_mask"))
    before = ops.read_value(ops.constant(np.zeros((1, 1, 8), np.float32)), "running_sum")
    after = before + ops.reduce_sum(ops.gather(table, ids, 0), [1], True)
    logits = ops.result(ops.matmul(after, head, False, False))
    model = ov.Model([logits], [ops.assign(after, "running_sum")], [ids, mask])
    ov.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)
    server = start(model={"path": folder})

    def next_token_and_cached(prompt):
        reply = server.openai.completions.create(
            model="a", prompt=prompt, max_tokens=1, temperature=0
        )
        return reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens

    tokenizer = tokenizers.Tokenizer.from_file(str(tiny_chat / "tokenizer.json"))
    opening = list(range(1000, 1200))
    for prompt, cached in (opening, 0), ([*opening, 5, 6], 200), ([*opening, 7, 8], 0):
        expected = tokenizer.decode([int((table[prompt].sum(0) @ head).argmax())])
        assert next_token_and_cached(prompt) == (expected, cached)
    assert server.models()["a"]["engine"] == "stateful"
    server.change("unload", "a")
    assert stored(home) == []


def test_doctor(home):
    report = json.loads(run_ovswap(home, "doctor", "--json").stdout)
    assert "CPU" in report["devices"] and report["budgets"]["host"] > 0
    assert f"Engine: {report['engine']}" in run_ovswap(home, "doctor").stdout
