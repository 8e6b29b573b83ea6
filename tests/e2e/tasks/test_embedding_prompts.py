"""e5, whose files name no prompts, gets them from the config. Texts are cut as vLLM cuts them."""

import functools
import shutil

import huggingface_hub
import numpy as np
import ollama
import pytest
import tritonclient.grpc as triton
from support.layered_embedders import reference
from support.models import (
    EMBEDDER,
    PROMPTED_EMBEDDER,
    RERANKER,
    linked_copy,
    pulled,
    scratch_folder,
    transformers,
)
from support.precision import IN_F32
from support.server import Server

PROMPTS = {"query": "query: ", "document": "passage: "}
TEXTS = ["When does the ferry leave?", "Die Fähre geht um neun, and calls at three islands. " * 3]


def config_with(prompts):
    e5 = {"path": pulled(PROMPTED_EMBEDDER), "properties": IN_F32}
    models = {
        "e5": e5 | {"prompts": prompts},
        "bare": e5,
        "questions": {"base": "e5", "defaults": {"prompt_name": "query"}},
        "rerank": {"path": pulled(RERANKER), "properties": IN_F32},
    }
    return {"models": models}


@pytest.fixture(scope="module")
def server():
    grpc = "--grpc-listen", "{grpc_port}"
    with scratch_folder() as home, Server(home, *grpc, config=config_with(PROMPTS)) as server:
        yield server


def reload(server, prompts):
    server.write_config(config_with(prompts))
    server.http.post("/v1/config/reload").raise_for_status()


def post(server, path, **fields):
    reply = server.http.post(path, json=fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def by_openai(server, model, texts=TEXTS, **fields):
    reply = server.openai.embeddings.create(model=model, input=texts, extra_body=fields)
    return np.array([each.embedding for each in reply.data])


def by_v3(server, model, **fields):
    reply = post(server, "/v3/embeddings", model=model, input=TEXTS, **fields)
    return [each["embedding"] for each in reply["data"]]


def by_ollama(server, model, **fields):
    return ollama.Client(server.url).embed(model, TEXTS, options=fields).embeddings


def by_older_ollama(server, model, **fields):
    replies = (post(server, "/api/embeddings", model=model, prompt=t, **fields) for t in TEXTS)
    return [each["embedding"] for each in replies]


def by_llama_cpp(server, model, **fields):
    reply = post(server, "/embedding", model=model, content=TEXTS, **fields)
    return [each["embedding"][0] for each in reply]


def by_predict(server, model, **fields):
    reply = post(server, f"/v1/models/{model}:predict", instances=TEXTS, parameters=fields)
    return reply["predictions"]


def by_infer(server, model, **fields):
    inputs = [{"name": "text_input", "datatype": "BYTES", "shape": [2], "data": TEXTS}]
    reply = post(server, f"/v2/models/{model}/infer", inputs=inputs, parameters=fields)
    return np.reshape(reply["outputs"][0]["data"], (2, -1))


def by_grpc(server, model, **fields):
    texts = triton.InferInput("text_input", [2], "BYTES")
    texts.set_data_from_numpy(np.array([text.encode() for text in TEXTS], object))
    with triton.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
        return client.infer(model, [texts], parameters=fields).as_numpy("embeddings")


@functools.cache
def expected(prompt, *texts):
    theirs = reference(PROMPTED_EMBEDDER).encode(list(texts) or TEXTS, prompt=prompt)
    return pytest.approx(theirs, abs=5e-4)


@pytest.mark.parametrize(
    "embed",
    [by_openai, by_v3, by_ollama, by_older_ollama, by_llama_cpp, by_predict, by_infer, by_grpc],
)
def test_every_route_gives_sentence_transformers_vectors(server, embed):
    for model, fields, prompt in [
        ("e5", {}, ""),
        ("e5", {"input_type": "query"}, "query: "),
        ("e5", {"prompt_name": "document"}, "passage: "),
        ("questions", {}, "query: "),
        ("questions", {"input_type": "passage"}, "passage: "),
    ]:
        assert np.array(embed(server, model, **fields)) == expected(prompt), (model, fields)


def with_card(model, folder):
    """A copy that was pulled by an earlier release has none."""
    card = huggingface_hub.hf_hub_download(model, "README.md")
    shutil.copyfile(card, linked_copy(pulled(model), folder) / "README.md")
    return {"path": folder, "properties": IN_F32}


def test_a_model_that_needs_no_prompts_says_once_that_a_type_changes_nothing(serve, home):
    server = serve(config={"models": {"plain": with_card(EMBEDDER, home / "plain")}})
    usual = pytest.approx(by_openai(server, "plain"))
    for _ in range(2):
        assert by_openai(server, "plain", input_type="query") == usual
    assert server.http.get("/api/logs").text.count("plain has no prompts") == 1


def test_a_type_is_refused_if_only_the_card_gives_the_prefixes(serve, home):
    e5 = with_card(PROMPTED_EMBEDDER, home / "e5")
    server = serve(config={"models": {"e5": e5, "as-is": e5 | {"prompts": {"query": ""}}}})
    body = {"model": "e5", "input": ["query: a", "b"], "input_type": "search_query"}
    reply = server.http.post("/v1/embeddings", json=body)
    assert reply.status_code == 400
    assert '{query: "query: ", document: "passage: "}' in reply.json()["error"]["message"]
    prefixed = [f"query: {text}" for text in TEXTS]
    assert by_openai(server, "e5", prefixed, input_type="query") == expected("query: ")
    assert by_openai(server, "e5") == expected("")
    assert by_openai(server, "as-is", input_type="query") == expected("")


def test_names_with_other_prompts_share_a_worker_that_a_change_leaves_running(server):
    by_openai(server, "e5"), by_openai(server, "bare")
    pid = server.models()["e5"]["pid"]
    assert pid and server.models()["bare"]["pid"] == pid
    try:
        reload(server, {"query": "Frage: "})
        assert by_openai(server, "e5", input_type="query") == expected("Frage: ")
        assert server.models()["e5"]["pid"] == pid
    finally:
        reload(server, PROMPTS)


def test_a_text_is_cut_from_either_side_but_never_its_prompt(server):
    text, cut = ["one two three four five six"], {"truncate_prompt_tokens": 6}
    assert by_openai(server, "e5", text, **cut) == expected("", "one two three four")
    ours = by_openai(server, "questions", text, truncation_side="left", **cut)
    assert ours == expected("query: ", "five six")
    long = ["ferry " * 600 + "island"]
    assert by_openai(server, "e5", long, truncate_prompt_tokens=-1) == expected("", *long)
    ours = by_openai(server, "e5", long, truncate=True, truncation_direction="Left")
    assert ours == expected("", "ferry " * 509 + "island")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("query", [TEXTS[0], TEXTS[1] + "Why?"])
def test_a_pair_is_cut_as_transformers_cuts_it(server, query, side):
    library = transformers()
    tokenizer = library.AutoTokenizer.from_pretrained(RERANKER, truncation_side=side)
    pairs = tokenizer([query] * 2, TEXTS, truncation=True, max_length=20, padding=True)
    model = library.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    theirs = model(**pairs.convert_to_tensors("pt")).logits[:, 0].sigmoid().tolist()
    cut = {"truncate_prompt_tokens": 20, "truncation_side": side}
    reply = post(server, "/v1/rerank", model="rerank", query=query, texts=TEXTS, **cut)
    ours = [each["score"] for each in sorted(reply, key=lambda each: each["index"])]
    assert ours == pytest.approx(theirs, rel=0.02)


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/v1/embeddings", {"model": "bare", "prompt_name": "query"}, "set 'prompts'"),
        ("/api/embed", {"options": {"prompt_name": "code"}}, "one of query, document"),
        ("/v1/embeddings", {"truncate_prompt_tokens": 513}, "the model reads 512"),
        ("/v1/embeddings", {"truncate_prompt_tokens": -2}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"truncate_prompt_tokens": 2}, "only its prompt and special"),
        ("/v1/embeddings", {"truncation_direction": "up"}, "truncation_direction"),
        ("/v1/rerank", {"model": "rerank", "truncate_prompt_tokens": 3}, "prompt alone"),
        ("/v1/rerank", {"model": "rerank", "truncation_side": "left"}, "truncate_prompt_tokens"),
        ("/v1/models/e5:predict", {"instances": [{"text": "a", "input_type": "query"}]}, "own"),
    ],
)
def test_what_cannot_be_done_is_a_400(server, path, fields, cause):
    usual = {"model": "e5", "input": TEXTS, "query": "a", "documents": TEXTS}
    reply = server.http.post(path, json=usual | fields)
    assert reply.status_code == 400 and cause in reply.text
