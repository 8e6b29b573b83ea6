"""An embedder is prompted and pooled as its own files say, or is refused."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
from support import tiny
from support.hub import COMMIT, local_hub
from support.layered_embedders import reference
from support.models import EMBEDDER, linked_copy, pulled, run_ovswap, scratch_folder
from support.precision import IN_F32
from support.retrieval_models import dense_embedder, modules, write_json
from support.server import Server

TEXTS = ["Tides FOLLOW the Moon.", "How do I reset my pass\ufffdword?", "Ships wait here. " * 12]
PROMPTS = {"query": "Question: ", "passage": "Answer: ", "topic": "The topic of "}
PROMPTED = {
    "modules.json": modules("Transformer", "Pooling"),
    "config_sentence_transformers.json": {"prompts": PROMPTS, "default_prompt_name": "topic"},
    "sentence_bert_config.json": {"do_lower_case": True},
    "1_Pooling/config.json": {"embedding_dimension": 64, "pooling_mode": "mean"},
}
UNPOOLED_PROMPT = PROMPTED | {
    "1_Pooling/config.json": PROMPTED["1_Pooling/config.json"] | {"include_prompt": False}
}
EARLIER = "OpenVINO/mini-fp16-ov"


def as_exported(target):
    """MiniLM as optimum-cli leaves it."""
    shutil.rmtree(linked_copy(pulled(EMBEDDER), target) / "1_Pooling")
    for name in "ovswap.json", "modules.json", "sentence_bert_config.json":
        (target / name).unlink(missing_ok=True)
    return target


def described(folder, target, files):
    tokenizer = json.loads((folder / "tokenizer_config.json").read_bytes())
    short = {"tokenizer_config.json": tokenizer | {"model_max_length": 24}}
    return write_json(linked_copy(folder, target), files | short)


@pytest.fixture(scope="module")
def server():
    with scratch_folder() as home, local_hub({}, home / "hf") as hub:
        cards = {
            "OpenVINO/mini-int8-ov": "---\nbase_model:\n- Maker/mini\n---\n",
            "Someone/tuned": "---\nbase_model: Maker/mini\nbase_model_relation: finetune\n---\n",
        }
        folders = {name: as_exported(home / "hub" / name) for name in cards}
        for name, card in cards.items():
            (folders[name] / "README.md").write_text(card)
        original = {"1_Pooling/config.json": {"pooling_mode_mean_tokens": True}}
        folders["Maker/mini"] = write_json(home / "hub/original", original)
        hub.folders = folders
        for name in cards:
            result = run_ovswap(home, "pull", name, **hub.environment)
            assert result.returncode == 0, result.stderr
        earlier = linked_copy(folders["OpenVINO/mini-int8-ov"], home / "models" / EARLIER)
        write_json(earlier, {"ovswap.json": {"version": 1, "source": EARLIER, "revision": COMMIT}})
        decoder, lost = tiny.last_token_embedder(), modules("Transformer", "Pooling", "Dense")
        paths = {
            "minilm": pulled(EMBEDDER),
            "exported": as_exported(home / "exported"),
            "prompted": described(decoder, home / "prompted", PROMPTED),
            "unpooled": described(decoder, home / "unpooled", UNPOOLED_PROMPT),
            "dense": dense_embedder(),
            "lost": described(decoder, home / "lost", PROMPTED | {"modules.json": lost}),
        }
        models = {name: {"path": path, "properties": IN_F32} for name, path in paths.items()}
        models |= {name: {"source": name, "properties": IN_F32} for name in (*cards, EARLIER)}
        models["repooled"] = {"path": dense_embedder(), "pooling": "cls"}
        with Server(home, config={"models": models}, environment=hub.environment) as server:
            server.home = home
            yield server


def ask(server, model, texts=TEXTS, path="/v1/embeddings", **fields):
    return server.http.post(path, json={"model": model, "input": texts, **fields})


def embed(server, model, **fields):
    reply = ask(server, model, **fields)
    assert reply.status_code == 200, reply.text
    return np.array([each["embedding"] for each in reply.json()["data"]])


def refusal(server, model, **fields):
    reply = ask(server, model, **fields)
    assert reply.is_error
    return reply.json()["error"]["message"]


def expected(source, **options):
    options = {"normalize_embeddings": True, "batch_size": 1, **options}
    return pytest.approx(reference(source).encode(TEXTS, **options), abs=5e-3)


@pytest.fixture(scope="module")
def originals(server):
    source = tiny.last_token_embedder().with_name("source")
    return {
        name: described(source, server.home / f"{name}-original", files)
        for name, files in {"prompted": PROMPTED, "unpooled": UNPOOLED_PROMPT}.items()
    }


def test_a_replacement_character_is_read_as_transformers_reads_it(server):
    assert embed(server, "minilm") == expected(EMBEDDER)


def test_unknown_pooling_is_refused_with_a_command_that_cures_it(server):
    message = refusal(server, "exported")
    assert "'pooling'" in message
    command = shlex.split(re.search(r"ovswap (--configure.*)", message)[1].replace("\\", "/"))
    assert run_ovswap(server.home, *command).returncode == 0
    server.http.post("/v1/config/reload").raise_for_status()
    assert embed(server, "exported") == expected(EMBEDDER)


def test_a_pull_takes_the_pooling_from_the_original_of_a_copy_only(server):
    assert embed(server, "OpenVINO/mini-int8-ov") == expected(EMBEDDER)
    assert "'pooling'" in refusal(server, "Someone/tuned")


def test_a_model_that_an_earlier_release_pulled_gets_its_pooling_at_the_start(server):
    assert embed(server, EARLIER) == expected(EMBEDDER)


@pytest.mark.parametrize("model", ["prompted", "unpooled"])
@pytest.mark.parametrize(
    ("fields", "prompt_name"),
    [
        ({}, None),
        ({"prompt_name": "query"}, "query"),
        ({"input_type": "search_query"}, "query"),
        ({"input_type": "document"}, "passage"),
        ({"input_type": "clustering"}, None),
    ],
)
def test_prompts_case_and_length_are_the_models_own(server, originals, model, fields, prompt_name):
    ours = embed(server, model, truncate=True, **fields)
    assert ours == expected(originals[model], prompt_name=prompt_name)


def test_the_other_dialects_prompt_too(server, originals):
    ollamas = ask(server, "prompted", path="/api/embed").json()["embeddings"]
    assert np.array(ollamas) == expected(originals["prompted"])
    fields = {"content": TEXTS, "prompt_name": "query", "truncate": True}
    native = ask(server, "prompted", None, "/embedding", **fields).json()
    ours = np.array([each["embedding"][0] for each in native])
    assert ours == expected(originals["prompted"], prompt_name="query")


def test_normalize_can_be_turned_off(server, originals):
    theirs = reference(originals["prompted"]).encode(TEXTS, batch_size=1)
    ours = embed(server, "prompted", truncate=True, normalize=False)
    assert ours == pytest.approx(theirs, abs=0.02) and np.linalg.norm(ours[0]) > 2


def test_a_model_with_no_prompts_takes_an_input_type_but_no_prompt_name(server):
    for input_type in "search_document", "search_query", "query", "classification":
        assert embed(server, "minilm", input_type=input_type) == expected(EMBEDDER)
    assert "name no prompts" in refusal(server, "minilm", prompt_name="query")
    assert "query, passage, topic" in refusal(server, "prompted", prompt_name="code")
    assert "input_type" in refusal(server, "minilm", input_type="image")
    assert "output_dtype" in refusal(server, "minilm", output_dtype="int8")


def test_a_graphs_own_pooling_and_dense_layer_are_used(server):
    assert embed(server, "dense", dimensions=48) == expected(dense_embedder().with_name("source"))


def test_a_dense_layer_is_never_skipped(server):
    assert "lacks the Dense layer" in refusal(server, "lost")
    assert "'pooling' would skip" in refusal(server, "repooled")
