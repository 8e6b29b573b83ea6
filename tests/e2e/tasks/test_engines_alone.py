"""Encoders and image pipelines without a server, as the planner would have a worker build them.

No NPU is here, so its plans run on the CPU. That shows that the fixed shapes give the same
answers, and nothing about the NPU's compiler.
"""

import io
import json
import shutil

import msgspec
import numpy as np
import openvino_genai
import pytest
from e2e.gpu import models
from PIL import Image
from support import tiny
from support.models import EMBEDDER, ENTITY_FINDER, RERANKER, pulled
from support.precision import UNROUNDED
from support.retrieval_models import qwen3_judge, token_rows

from ovswap.config.spec import Policy, WorkerOptions, WorkerSpec
from ovswap.protocol.base import JobFailed, Outcome
from ovswap.protocol.classification import Classify
from ovswap.protocol.media import Draw
from ovswap.protocol.retrieval import Encode
from ovswap.runtime.planning.machine import Device, Machine
from ovswap.runtime.planning.planner import Planner
from ovswap.store.inspection import inspect_model
from ovswap.store.measurements import Measurements
from ovswap.worker.loading import build_engine

MACHINE = Machine((Device("CPU", "Intel Core"), Device("NPU", "Intel AI Boost")))
TEXTS = ["Tea.", "Berlin has 3.5 million inhabitants.", "Tides follow the moon."]


@pytest.fixture
def engine(tmp_path):
    def engine(folder, device="CPU", task=None, **options):
        planner = Planner(MACHINE, Policy(), Measurements(tmp_path / "measured.json"))
        spec = WorkerSpec(
            name="a", device=device, properties=UNROUNDED, options=WorkerOptions(**options)
        )
        plan = planner.plan(spec, inspect_model(folder, task), (), {"host": 8 << 30}, 0)
        return build_engine(msgspec.structs.replace(plan.load, device="CPU"))

    return engine


def outcome(engine, job):
    reports = engine.submit(job)
    while engine.busy:
        reports += engine.step()
    (only,) = (report for report in reports if isinstance(report, Outcome))
    return only


def embed(engine, folder, texts=TEXTS, pooling="mean"):
    return np.array(outcome(engine, Encode(rows=token_rows(folder, texts), pooling=pooling)).rows)


def rerank(engine, folder, query="Berlin?", texts=TEXTS, **fields):
    return np.ravel(outcome(engine, Encode(rows=token_rows(folder, texts, query), **fields)).rows)


@pytest.mark.parametrize("pooling", ["last", "cls", "mean"])
def test_a_batch_embeds_as_single_texts_do(engine, pooling):
    model = engine(folder := tiny.last_token_embedder(), pooling=pooling)
    alone = [embed(model, folder, [text], pooling)[0] for text in TEXTS]
    assert np.allclose(embed(model, folder, TEXTS, pooling), alone, atol=1e-4)


def test_an_output_that_is_not_finite_fails_its_job(engine, home):
    folder = models.overflowing(tiny.last_token_embedder(), home / "model", by=1e30)
    job = Encode(rows=token_rows(folder, TEXTS), pooling="last")
    failure = outcome(engine(folder, pooling="last"), job)
    assert isinstance(failure, JobFailed) and "not finite" in failure.cause


def test_a_language_models_logits_are_never_pooled(engine):
    with pytest.raises(RuntimeError, match="no hidden states"):
        engine(qwen3_judge(), task="embeddings", pooling="last")


def test_a_decoder_with_a_kv_cache_reranks_as_genais_pipeline_does(engine, home):
    folder = shutil.copytree(models.int4_decoder(), home / "model")
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps({**config, "model_type": "qwen3"}))
    reference = openvino_genai.TextRerankPipeline(folder, "CPU", **UNROUNDED)
    expected = [reference.rerank("Berlin?", [text])[0][1] for text in TEXTS]
    vocabulary = openvino_genai.Tokenizer(folder).get_vocab()
    model, answers = engine(folder, task="rerank"), (vocabulary[b"no"], vocabulary[b"yes"])
    for _ in range(2):  # Its state must not carry over.
        assert rerank(model, folder, answers=answers) == pytest.approx(expected, rel=0.02)


def test_an_npus_embedder_has_one_shape(engine):
    fixed = engine(folder := pulled(EMBEDDER), "NPU", max_length=32)
    assert np.allclose(embed(fixed, folder), embed(engine(folder), folder), atol=1e-4)
    with pytest.raises(ValueError, match=r"\(32,\)"):
        embed(fixed, folder, ["Tea. " * 20])


def test_an_npus_reranker_has_one_shape(engine):
    fixed = engine(folder := pulled(RERANKER), "NPU", max_length=32)
    reference = openvino_genai.TextRerankPipeline(folder, "CPU", **UNROUNDED)
    for query in "Berlin?", "Is [SEP] tea?":
        expected = [score for _, score in sorted(reference.rerank(query, TEXTS))]
        assert rerank(fixed, folder, query) == pytest.approx(expected, rel=1e-3)
    with pytest.raises(ValueError, match=r"\(32,\)"):
        rerank(fixed, folder, "Tea? " * 20)


def test_an_npus_entity_finder_has_one_shape(engine):
    fixed, free = engine(folder := pulled(ENTITY_FINDER), "NPU", max_length=32), engine(folder)
    assert [each.shape for each in fixed.signature.inputs] == [[1, 32]] * 3
    job = Classify(inputs=token_rows(folder, TEXTS), activation="softmax")
    for ours, expected in zip(outcome(fixed, job).rows, outcome(free, job).rows, strict=True):
        assert ours == pytest.approx(expected, abs=1e-4)


def test_an_npus_image_pipeline_has_one_shape(engine):
    def draw(model, image=None, **settings):
        settings = {"rng_seed": 7, "num_inference_steps": 2, **settings}
        return outcome(model, Draw(prompt="a cat", settings=settings, image=image))

    def pixels(files):
        return np.array([Image.open(io.BytesIO(each)) for each in files.contents], int)

    free, fixed = engine(tiny.diffusion()), engine(tiny.diffusion(), "NPU", image_size=(96, 64))
    fixed.warm_up(thorough=True)
    expected = draw(free, width=96, height=64)
    for each in free, fixed:
        each.probe()  # As at a wake.
    first, second = pixels(draw(fixed, num_images_per_prompt=2))
    assert np.abs(first - pixels(expected)[0]).max() <= 1 < np.abs(first - second).max()
    edits = (pixels(draw(each, expected.contents[0], strength=0.7)) for each in (free, fixed))
    assert np.abs(np.subtract(*edits)).max() <= 1
    assert "compiled for 96x64" in draw(fixed, width=64, height=64).cause
    assert "guidance_scale above 1" in draw(fixed, guidance_scale=1.0).cause
    assert pixels(draw(engine(tiny.diffusion(), "NPU"))).shape == (1, 64, 64, 3)
