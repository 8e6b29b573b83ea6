"""Each text engine on the GPU plugin must say what the CPU says in f32."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from e2e.gpu import models, rig
from e2e.gpu.models import QUESTIONS, TOKENS
from support.models import run_ovswap, scratch_folder
from support.server import ONLY_ON_REQUEST, is_gone

pytestmark = [pytest.mark.long, pytest.mark.starts_first]

STORY = " ".join(f"Ship {number} left at {(number * 7 + 9) % 24}." for number in range(11, 19))


@pytest.fixture(scope="module")
def folder():
    with scratch_folder() as folder:
        models.large_opposites(folder / "first", folder / "second")
        yield folder


@pytest.fixture(scope="module")
def server(folder):
    only_for_auto = {"ENABLE_STARTUP_FALLBACK": True, "INFERENCE_NUM_THREADS": 1}
    entries = {
        "cpu": rig.EXACT_CPU,
        "paged": {"device": "AUTO", "properties": only_for_auto},
        "batched": {"engine": "batched"},
        "stateful": {"device": "AUTO:NPU,GPU,CPU", "engine": "stateful"},
        "sequential": {"engine": "sequential"},
        "hetero": {"device": "HETERO:GPU,CPU"},
        "excluded": {"device": "AUTO:-GPU"},
    }
    entries = {name: {"path": folder / "first", **entry} for name, entry in entries.items()}
    entries["second-cpu"] = {"path": folder / "second", **rig.EXACT_CPU}
    # A prewarm would fill the compile cache, which first loads are checked not to hit.
    with rig.GpuServer(folder, {"models": entries, "prewarm": False}) as server:
        yield server


def complete(server, model, prompt):
    reply = server.openai.completions.create(
        model=model, prompt=prompt, max_tokens=TOKENS, temperature=0
    )
    details = reply.usage.prompt_tokens_details
    return reply.choices[0].text, details and details.cached_tokens


def test_doctor_finds_the_gpu_and_its_pool(home):
    for discrete, pools in ("0", ["host"]), ("1", ["host", "GPU"]):
        result = run_ovswap(
            home, "doctor", "--json", **rig.environment(), GPU_RIG_DISCRETE=discrete
        )
        report = json.loads(result.stdout)
        assert (report["default_device"], list(report["budgets"])) == ("GPU", pools)


def test_the_default_and_auto_are_the_gpu_which_shares_the_hosts_memory(server):
    placed = {name: (each["device"], each["pool"]) for name, each in server.models().items()}
    assert placed["sequential"] == placed["paged"] == placed["stateful"] == ("GPU", "host")
    assert placed["excluded"] == ("CPU", "host")


@pytest.mark.parametrize("model", ["paged", "batched", "stateful", "sequential", "hetero"])
def test_each_engine_answers_as_the_cpu_does(server, model):
    say = functools.partial(server.say, max_tokens=TOKENS)
    expected = [say("cpu", question) for question in QUESTIONS]
    assert len(set(expected)) == len(QUESTIONS)
    with ThreadPoolExecutor(len(QUESTIONS)) as clients:
        assert list(clients.map(functools.partial(say, model), QUESTIONS)) == expected
    assert say(model, QUESTIONS[0]) == expected[0]  # Its prefix may be cached by now.
    assert server.models()[model]["engine"] == {"hetero": "batched"}.get(model, model)
    # The spare worker began with the bound that parking needs.
    assert {each.kernel_cache_capacity for each in server.programs(model)} == {"default"}


@pytest.mark.parametrize("model", ["paged", "batched"])
def test_a_constrained_reply_is_the_cpus(server, model):
    schema = {"enum": ["river", "candle", "window"]}
    options = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    reply = server.say(model, max_tokens=16, **options)
    assert json.loads(reply) in schema["enum"]
    assert json.loads(reply) == json.loads(server.say("cpu", max_tokens=16, **options))


@pytest.mark.parametrize("model", ["paged", "batched", "stateful"])
def test_a_second_load_takes_its_kernels_from_the_compile_cache(server, model):
    expected = complete(server, model, "Ship")[0]
    assert not server.hit_compile_cache(model)
    server.change("unload", model)
    assert complete(server, model, "Ship")[0] == expected
    assert server.hit_compile_cache(model)


@pytest.mark.parametrize("model", ["paged", "stateful"])
def test_a_conversation_is_restored_after_an_unload(server, model):
    complete(server, model, STORY)
    server.change("unload", model)
    text, cached = complete(server, model, STORY + "?")
    assert cached == len(STORY)
    assert text == complete(server, "cpu", STORY + "?")[0] != complete(server, "cpu", "?")[0]


def test_draft_tokens_leave_the_reply_as_it_is(server):
    options = {"prompt": QUESTIONS[0], "max_tokens": 12, "temperature": 0, "logprobs": 0}
    options["logit_bias"] = {"50": 100}  # A reply that repeats itself is worth drafting.
    expected, got = (
        server.openai.completions.create(model=model, **options) for model in ("cpu", "paged")
    )
    assert got.choices[0].logprobs.token_logprobs == pytest.approx(
        expected.choices[0].logprobs.token_logprobs, abs=0.15
    )
    assert got.timings["draft_n_accepted"] > 0


def test_a_discrete_gpu_swaps_by_request_and_by_reload(server, folder, home):
    entries = {"a": {"path": folder / "first", "device": "AUTO"}, "b": {"path": folder / "second"}}
    entries["b"]["engine"] = "stateful"
    config = {"maxResident": 1, "models": entries, **ONLY_ON_REQUEST}
    first, second = (complete(server, name, STORY)[0] for name in ("cpu", "second-cpu"))
    assert first != second
    with rig.GpuServer(home, config, discrete=True) as discrete:
        assert complete(discrete, "a", STORY) == (first, 0)
        assert complete(discrete, "b", STORY) == (second, 0)
        assert discrete.states() == {"a": "cold", "b": "resident"}
        pools = {
            each["name"]: each["used_bytes"]
            for each in discrete.http.get("/api/models").json()["pools"]
        }
        assert pools["host"] == 0 < pools["GPU"]
        assert complete(discrete, "a", STORY) == (first, len(STORY) - 1)

        assert discrete.hit_compile_cache("a")

        # As an OVMS client swaps: it rewrites the config, and then asks for a reload.
        evicted = psutil.Process(discrete.models()["a"]["pid"])
        discrete.write_config({**config, "models": {"b": entries["b"]}})
        discrete.http.post("/v1/config/reload").raise_for_status()
        assert complete(discrete, "b", STORY) == (second, len(STORY) - 1)
        assert list(discrete.models()) == ["b"] and is_gone(evicted)


def test_a_new_driver_compiles_again_but_keeps_the_conversations(server, folder):
    expected, _ = complete(server, "stateful", STORY)
    server.change("unload", "stateful")
    assert list(folder.rglob("model.blob"))
    with rig.GpuServer(
        folder, json.loads(server.config_file.read_bytes()), driver="2.0"
    ) as updated:
        assert complete(updated, "stateful", STORY) == (expected, len(STORY) - 1)
        assert not updated.hit_compile_cache("stateful")
