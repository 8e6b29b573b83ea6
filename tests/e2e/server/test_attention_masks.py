"""Every engine keeps a model's sliding window or ALiBi, or makes way for one that does."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import masked_decoder
from support.faults import injected
from support.masked_decoder import TOKENS
from support.models import scratch_folder
from support.precision import IN_F32
from support.server import Server, eventually

SAMPLES = Path(__file__).parents[4] / "shared/samples/exports"
EXPORTS = ["phi3-2025", "gemma3-2025", "mpt"]
KINDS = ["window", "prompt_window", "alibi", "chunks"]
ROUNDING = 0.1
"""What bf16 or an 8-bit KV cache can do to a logprob here. A lost window does far more."""
NO_CHECK = """
import sys
if "ovswap.worker" in sys.orig_argv:
    from ovswap.worker.text.attention import check
    check.PagedGraph.differences = lambda *_: {}
    check.lost_windows = lambda _: {}
"""


@pytest.fixture(scope="module")
def folders():
    with scratch_folder() as root:
        yield {kind: masked_decoder.write(root / kind, kind) for kind in KINDS}


@pytest.fixture(scope="module")
def server(folders):
    models = {kind: {"path": folder} for kind, folder in folders.items()}
    models |= {
        "stateful": {"path": folders["prompt_window"], "engine": "stateful"},
        "batched": {"path": folders["window"], "engine": "batched"},
        "drafted": {"path": folders["window"], "draftModel": folders["chunks"]},
    }
    if SAMPLES.exists():
        models |= {name: {"path": SAMPLES / name} for name in EXPORTS}
        models["stateful gemma"] = {"path": SAMPLES / "gemma3-2025", "engine": "stateful"}
        in_f32 = {"properties": IN_F32}
        models |= {f"{name} f32": models[name] | in_f32 for name in (*EXPORTS, "stateful gemma")}
    with scratch_folder() as home, Server(home, config={"models": models}) as server:
        yield server


def complete(server, model, prompt, **options):
    options = {"max_tokens": 1, "temperature": 0, "logprobs": 0, **options}
    return server.openai.completions.create(model=model, prompt=prompt, **options)


def echoed(server, model, tokens):
    logprobs = complete(server, model, tokens, echo=True).choices[0].logprobs
    return logprobs.token_logprobs[1 : len(tokens)]


def best_next(server, model, tokens):
    return complete(server, model, tokens).choices[0].logprobs.token_logprobs[0]


@pytest.mark.skipif(not SAMPLES.exists(), reason="the sample exports are not here")
@pytest.mark.parametrize(
    ("model", "export", "engine"),
    [*((name, name, "paged") for name in EXPORTS), ("stateful gemma", "gemma3-2025", "stateful")],
)
@pytest.mark.parametrize(("suffix", "error"), [("", ROUNDING), (" f32", 0.01)])
def test_a_real_export_gives_the_logprobs_of_transformers(
    server, model, export, engine, suffix, error
):
    model += suffix
    expected = json.loads((SAMPLES / export / "expected.json").read_bytes())
    tokens = expected["tokens"]
    assert echoed(server, model, tokens) == pytest.approx(expected["logprobs"][-329:], abs=error)
    for length in 200, 201, 330:  # From cached tokens, and through the kernel for a lone token.
        best = expected["best_next_logprobs"][length - 1]
        assert best_next(server, model, tokens[:length]) == pytest.approx(best, abs=error)
    assert server.models()[model]["engine"] == engine


@pytest.mark.parametrize(
    ("model", "kind", "engine"),
    [
        ("window", "window", "paged"),
        ("prompt_window", "prompt_window", "paged"),
        ("alibi", "alibi", "paged"),
        ("drafted", "window", "paged"),
        ("chunks", "chunks", "stateful"),
        ("stateful", "prompt_window", "stateful"),
        ("batched", "window", "stateful"),
    ],
)
def test_a_mask_is_mended_or_the_model_falls_back(server, model, kind, engine):
    expected = masked_decoder.logprobs(kind, TOKENS)
    of_tokens = expected[np.arange(len(TOKENS) - 1), TOKENS[1:]]
    assert echoed(server, model, TOKENS) == pytest.approx(of_tokens, abs=ROUNDING)
    assert best_next(server, model, TOKENS) == pytest.approx(expected[-1].max(), abs=ROUNDING)
    assert server.models()[model]["engine"] == engine


def test_the_log_says_why_a_model_fell_back(server):
    for model in "chunks", "batched":
        complete(server, model, TOKENS[:3])
    assert "its mask is neither causal, a sliding window nor ALiBi" in server.log
    assert "its sliding window would be lost" in server.log


def test_after_a_fallback_the_plan_is_that_of_the_engine_that_runs(serve, folders):
    """A token takes 320 bytes in the paged engine's 8-bit cache, and 512 in the stateful one's."""
    models = {"tight": {"path": folders["chunks"], "kvCache": "256KiB"}}
    server = serve(config={"models": models, "prewarm": False})  # To see the plan before a load.
    assert server.models()["tight"]["context_length"] == 819
    complete(server, "tight", TOKENS[:3])
    assert server.models()["tight"]["context_length"] == 512
    worker = psutil.Process(server.models()["tight"]["pid"])

    def running_and_waiting():
        status = server.models()["tight"]
        return status["running"] + status["waiting"] == 3 and (status["running"], status["waiting"])

    with ThreadPoolExecutor(3) as clients:
        worker.suspend()
        try:
            replies = [clients.submit(complete, server, "tight", TOKENS[:3]) for _ in range(3)]
            assert eventually(running_and_waiting) == (1, 2)
        finally:
            worker.resume()
    assert all(reply.result().choices for reply in replies)


@pytest.mark.parametrize(("engine", "kind"), [("auto", "window"), ("stateful", "prompt_window")])
def test_nothing_that_a_wrong_graph_stored_is_used(serve, home, folders, engine, kind):
    """The first server stands for a release that had no check, and so kept no verdict."""
    config = {"models": {"m": {"path": folders[kind], "engine": engine}}}
    expected = pytest.approx(masked_decoder.logprobs(kind, TOKENS)[-1].max(), abs=ROUNDING)
    unchecked = serve(config=config, environment=injected(home, NO_CHECK))
    assert best_next(unchecked, "m", TOKENS) != expected
    unchecked.change("unload", "m")
    eventually(lambda: list(home.rglob("*.block")))
    unchecked.stop()
    (verdict,) = home.rglob("*-attention.json")
    verdict.unlink()
    server = serve(config=config)
    reply = complete(server, "m", TOKENS)
    assert reply.choices[0].logprobs.token_logprobs[0] == expected
    assert reply.usage.prompt_tokens_details.cached_tokens == 0
    server.change("unload", "m")
    assert best_next(server, "m", TOKENS) == expected  # With the verdict that was kept.
    assert [blob.name for blob in home.rglob("*.blob")] == (
        ["mended-model.blob"] if engine == "stateful" else []
    )
