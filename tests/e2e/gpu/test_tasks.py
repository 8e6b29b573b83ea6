"""Vision models and encoders on the GPU plugin must match the CPU in f32."""

import base64
import io

import numpy as np
import pytest
from e2e.gpu import models, rig
from PIL import Image
from support import tiny
from support.layered_embedders import embedding_gemma
from support.models import RERANKER, SENTIMENT, pulled, scratch_folder

pytestmark = [pytest.mark.long, pytest.mark.starts_first]

TEXTS = ["Tea.", "Tides follow the moon, and ships follow the tides."]


@pytest.fixture(scope="module")
def server():
    with scratch_folder() as home:
        embedder = tiny.last_token_embedder()
        entries = {
            "vision": {"path": tiny.qwen_vision()},
            "embed": {"path": embedder, "pooling": "last"},
            "huge": {"path": models.overflowing(embedder, home / "huge"), "pooling": "last"},
            "gemma": {"path": embedding_gemma()},
            "huge-gemma": {"path": models.overflowing(embedding_gemma(), home / "huge-gemma")},
            "rerank": {"path": pulled(RERANKER)},
            "sentiment": {"path": pulled(SENTIMENT)},
        }
        entries |= {f"{name}-cpu": entry | rig.EXACT_CPU for name, entry in entries.items()}
        # A prewarm would fill the compile cache, which a first load is checked not to hit.
        config = {"models": entries, "prewarm": False, "parkDevices": True}
        with rig.GpuServer(home, config) as server:
            yield server


def embed(server, model):
    reply = server.openai.embeddings.create(model=model, input=TEXTS)
    return np.array([each.embedding for each in reply.data])


def test_a_vision_model_sees_what_the_cpu_sees(server):
    def describe(model, seed):
        file = io.BytesIO()
        pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
        Image.fromarray(pixels).resize((56, 56)).save(file, "png")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return server.say(model, [{"type": "image_url", "image_url": {"url": url}}], max_tokens=3)

    expected = [describe("vision-cpu", seed) for seed in (0, 1)]
    assert expected[0] != expected[1]
    assert [describe("vision", seed) for seed in (0, 1)] == expected
    assert server.programs("vision")
    assert server.change("park", "vision")["state"] == "parked"
    assert describe("vision", 0) == expected[0]


def test_embeddings_match_the_cpus_also_after_a_wake_and_from_the_compile_cache(server):
    expected = embed(server, "embed-cpu")
    assert np.allclose(embed(server, "embed"), expected, atol=5e-3)
    assert not server.hit_compile_cache("embed")
    assert server.change("park", "embed")["state"] == "parked"
    assert np.allclose(embed(server, "embed"), expected, atol=5e-3)
    server.change("unload", "embed")
    assert np.allclose(embed(server, "embed"), expected, atol=5e-3)
    assert server.hit_compile_cache("embed")


def test_a_classifier_matches_the_cpus_also_after_a_wake(server):
    def scores(model):
        reply = server.http.post("/classify", json={"model": model, "input": TEXTS})
        return np.array([each["probs"] for each in reply.raise_for_status().json()["data"]])

    assert np.allclose(scores("sentiment"), expected := scores("sentiment-cpu"), atol=0.02)
    assert server.change("park", "sentiment")["state"] == "parked"
    assert np.allclose(scores("sentiment"), expected, atol=0.02)


def test_embedding_gemmas_kind_matches_the_cpus(server):
    assert np.allclose(embed(server, "gemma"), embed(server, "gemma-cpu"), atol=5e-3)


@pytest.mark.parametrize("model", ["huge", "huge-gemma"])
def test_an_embedder_that_overflows_f16_moves_to_f32(server, model):
    assert np.allclose(embed(server, model), embed(server, f"{model}-cpu"), atol=1e-4)
    assert "compiled again in f32" in server.http.get(f"/api/logs?model={model}").text


def test_reranking_keeps_the_order_of_scores_that_f16_cannot_hold(server):
    def scores(model):
        body = {"model": model, "query": "Berlin population", "documents": ["Tea", "Oak", "Go"]}
        results = server.http.post("/v1/rerank", json=body).raise_for_status().json()["results"]
        return {each["index"]: each["relevance_score"] for each in results}

    expected, ours = scores("rerank-cpu"), scores("rerank")
    assert max(expected.values()) < 1e-4
    assert ours == pytest.approx(expected, rel=0.03) and list(ours) == list(expected)
    assert server.programs("rerank")
