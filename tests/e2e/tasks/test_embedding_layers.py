"""The layers after an embedder's pooling give sentence-transformers' vectors."""

import shutil

import numpy as np
import pytest
from support import layered_embedders as embedders
from support.hub import local_hub
from support.layered_embedders import library_modules, reference
from support.models import linked_copy, pulled, run_ovswap, scratch_folder
from support.precision import IN_F32
from support.retrieval_models import modules, write_json
from support.server import Server

# They share a batch, in which the first one's padding is longer than Gemma's window.
TEXTS = ["Tea.", "Tides follow the moon, and the ships wait here for them. " * 3 + "Ahoy!"]
COPY = "Someone/gemma-ov"


def with_other_layers(folder, target):
    """Its prompt is not pooled, and it has each kind of layer, with one of them in bf16."""
    library = library_modules()
    import torch

    torch.manual_seed(0)
    norm = library.LayerNorm(40)
    for values in norm.parameters():
        torch.nn.init.normal_(values)
    layers = [
        library.Pooling(64, include_prompt=False),
        library.Normalize(),
        library.Dense(64, 40).bfloat16(),
        library.Dropout(),
        norm,
    ]
    listed = modules("Transformer", *(type(each).__name__ for each in layers))
    linked_copy(folder, target)
    for layer, entry in zip(layers, listed[1:], strict=True):
        (target / entry["path"]).mkdir(exist_ok=True)
        layer.save(str(target / entry["path"]))
    return write_json(target, {"modules.json": listed})


def original(converted):
    return converted.with_name("source")


@pytest.fixture(scope="module")
def server():
    with scratch_folder() as home, local_hub({}, home / "hf") as hub:
        gemma = embedders.embedding_gemma()
        copy = linked_copy(gemma, home / "copy")
        for folder in copy.glob("?_*"):
            shutil.rmtree(folder)
        for name in "ovswap.json", "modules.json", "config_sentence_transformers.json":
            (copy / name).unlink()
        (copy / "README.md").write_text("---\nbase_model: Maker/gemma\n---\n")
        hub.folders = {COPY: copy, "Maker/gemma": original(gemma)}
        entries = {
            "gemma": {"path": gemma},
            "other": {"path": with_other_layers(gemma, home / "other")},
            "retrained": {"path": linked_copy(gemma, home / "retrained")},
            "copy": {"source": COPY},
        }
        models = {name: entry | {"properties": IN_F32} for name, entry in entries.items()}
        with Server(home, config={"models": models}, environment=hub.environment) as server:
            server.home = home
            yield server


def ask(server, model, **fields):
    return server.http.post("/v1/embeddings", json={"model": model, "input": TEXTS, **fields})


def embed(server, model, **fields):
    reply = ask(server, model, **fields)
    assert reply.status_code == 200, reply.text
    return np.array([each["embedding"] for each in reply.json()["data"]])


def expected(source, **options):
    options = {"normalize_embeddings": True, "batch_size": 1, **options}
    return pytest.approx(reference(source).encode(TEXTS, **options), abs=3e-3)


@pytest.mark.parametrize("model", ["gemma", "copy"])
def test_embedding_gemmas_kind_reads_both_ways_and_keeps_its_layers(server, model):
    source = original(embedders.embedding_gemma())
    assert embed(server, model) == expected(source)
    assert embed(server, model, input_type="query") == expected(source, prompt_name="query")


@pytest.mark.long
def test_a_conversion_keeps_the_card(home):
    source = shutil.copytree(original(embedders.embedding_gemma()), home / "source")
    (source / "README.md").write_text("Begin with `query: ` or `passage: `.")
    with local_hub({"Maker/gemma": source}, home / "hf") as hub:
        result = run_ovswap(home, "pull", "Maker/gemma", **hub.environment)
    assert result.returncode == 0, result.stderr
    assert "`query: `" in (home / "models/Maker/gemma/README.md").read_text()


def test_its_layers_outlast_parking(server):
    before = embed(server, "gemma")
    server.change("park", "gemma")
    assert embed(server, "gemma") == pytest.approx(before)


def test_the_width_is_the_last_layers(server):
    source = original(embedders.embedding_gemma())
    assert server.http.get("/v2/models/gemma").json()["outputs"][0]["shape"] == [-1, 48]
    assert embed(server, "gemma", dimensions=16) == expected(source, truncate_dim=16)
    assert "the model has 48" in ask(server, "gemma", dimensions=49).text


def test_each_kind_of_layer_follows_a_pooling_that_leaves_out_the_prompt(server):
    source = with_other_layers(original(embedders.embedding_gemma()), server.home / "other-source")
    ours = embed(server, "other", prompt_name="query", normalize=False)
    assert ours == expected(source, prompt_name="query", normalize_embeddings=False)


def test_a_layer_that_is_replaced_is_read_again(server):
    assert embed(server, "retrained").shape == (2, 48)
    library_modules().Dense(96, 20).save(str(server.home / "retrained/3_Dense"))
    server.http.post("/v1/config/reload").raise_for_status()
    assert embed(server, "retrained").shape == (2, 20)


@pytest.mark.long
@pytest.mark.parametrize("build", [embedders.gemma_with_pickled_layer, embedders.t5_embedder])
def test_what_no_worker_can_run_is_exported_whole(build):
    config = {"models": {"whole": {"path": build(), "properties": IN_F32}}}
    with scratch_folder() as home, Server(home, config=config) as server:
        assert embed(server, "whole") == expected(original(build()))


@pytest.mark.long
def test_a_pull_fetches_a_layer_whose_format_is_older_than_the_transformers():
    source = original(embedders.gemma_with_pickled_layer())
    assert (source / "model.safetensors").exists()
    assert not (source / "2_Dense/model.safetensors").exists()
    with scratch_folder() as home, local_hub({"Maker/old": source}, home / "hf") as hub:
        result = run_ovswap(home, "pull", "Maker/old", **hub.environment)
        assert result.returncode == 0, result.stderr
        config = {"models": {"old": {"source": "Maker/old", "properties": IN_F32}}}
        with Server(home, config=config, environment=hub.environment) as server:
            assert embed(server, "old") == expected(source)


@pytest.mark.long
@pytest.mark.parametrize("name", ["distiluse-base-multilingual-cased-v1", "sentence-t5-base"])
def test_real_weights_with_a_dense_layer(name):
    model_id = f"sentence-transformers/{name}"
    config = {"models": {"real": {"path": pulled(model_id)}}}
    with scratch_folder() as home, Server(home, config=config) as server:
        theirs = reference(model_id).encode(TEXTS, normalize_embeddings=True)
        assert (embed(server, "real") * theirs).sum(1).min() > 0.999
