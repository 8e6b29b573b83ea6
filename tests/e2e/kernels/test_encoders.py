"""Quantized embedders and rerankers on the native kernels, against the plugin with no rounding."""

import shutil

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest
from support import tiny
from support.models import EMBEDDER, RERANKER, pulled
from support.precision import UNROUNDED
from support.retrieval_models import token_rows

from ovswap.programs.torch_imports import hide_broken_torchvision
from ovswap.protocol.loading import Load
from ovswap.protocol.retrieval import Encode
from ovswap.worker.mapped.weights_file import mapped_weights
from ovswap.worker.retrieval.encoders import EmbeddingEngine, RerankEngine

TEXTS = ["The clerk keeps the ledger.", "Crème brûlée 🙂", "Ships wait for the tide. " * 18]


def ours_and_the_plugins(kind, source, folder, **fields):
    hide_broken_torchvision()
    import nncf

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("openvino_model.*"))
    model = nncf.compress_weights(ov.Core().read_model(source / "openvino_model.xml"))
    ov.save_model(model, folder / "openvino_model.xml")
    fields |= {"path": str(folder), "engine": "batched", "device": "CPU", "kv_tokens": 0}
    before = set(mapped_weights())
    ours = kind(Load(maps_weights=True, max_length=128, **fields))
    assert set(mapped_weights()) - before
    return ours, kind(Load(properties=UNROUNDED, max_length=128, **fields))


def results(engine, job):
    reports = engine.submit(job)
    while engine.busy:
        reports += engine.step()
    return np.array(reports[-1].rows)


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_embeddings_are_those_of_genais_pipeline(tmp_path, pooling):
    source = tiny.last_token_embedder() if pooling == "last" else pulled(EMBEDDER)
    engines = ours_and_the_plugins(EmbeddingEngine, source, tmp_path / "int8", pooling=pooling)
    job = Encode(rows=token_rows(source, TEXTS), pooling=pooling)
    config, kinds = genai.TextEmbeddingPipeline.Config(), genai.TextEmbeddingPipeline.PoolingType
    config.pooling_type = {"cls": kinds.CLS, "mean": kinds.MEAN, "last": kinds.LAST_TOKEN}[pooling]
    config.normalize, config.padding_side = False, "right"
    pipeline = genai.TextEmbeddingPipeline(tmp_path / "int8", "CPU", config, **UNROUNDED)
    expected = np.array(pipeline.embed_documents(TEXTS))
    for engine, most in zip(engines, (0.05, 1e-4), strict=True):
        errors = np.linalg.norm(results(engine, job) - expected, axis=1)
        assert (errors / np.linalg.norm(expected, axis=1)).max() < most


def test_scores_are_the_plugins(tmp_path):
    engines = ours_and_the_plugins(RerankEngine, pulled(RERANKER), tmp_path / "int8")
    job = Encode(rows=token_rows(pulled(RERANKER), TEXTS, "Who keeps the ledger?"))
    ours, expected = (results(engine, job) for engine in engines)
    np.testing.assert_allclose(ours, expected, rtol=0.1)
    assert ours[0] > 0.9 > 0.01 > ours[1:].max()
