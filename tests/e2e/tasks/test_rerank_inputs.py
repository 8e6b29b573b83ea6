"""A reranker reads the tokens that its makers' own code would give it."""

import functools
import json
import math

import openvino as ov
import pytest
from openvino_tokenizers import convert_tokenizer
from support.models import RERANKER, linked_copy, pulled, scratch_folder, transformers
from support.precision import IN_F32
from support.retrieval_models import qwen3_judge, write_json
from support.server import Server

QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin is known for its museums.", "Berlin has 3.5 million inhabitants.", "Tea."]
OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
WEB_SEARCH = "Given a web search query, retrieve relevant passages that answer the query"
OWN_TEMPLATE = (
    'Q: {{ (messages | selectattr("role", "eq", "query") | first).content }}\n'
    'D: {{ (messages | selectattr("role", "eq", "document") | first).content }}\nRelevant:'
)
SHORT_CONTEXT = 128


def without_tokenizer_ir(folder):
    for file in folder.glob("openvino_tokenizer.*"):
        file.unlink()
    return folder


@pytest.fixture(scope="module")
def server():
    with scratch_folder() as home:
        ovms = without_tokenizer_ir(linked_copy(pulled(RERANKER), home / "ovms"))
        tokenizer = transformers().AutoTokenizer.from_pretrained(ovms)
        bare = convert_tokenizer(tokenizer, add_special_tokens=False)
        ov.save_model(bare, ovms / "openvino_tokenizer.xml")
        unreadable = without_tokenizer_ir(linked_copy(pulled(RERANKER), home / "unreadable"))
        other_ir = ov.Core().read_model(unreadable / "openvino_detokenizer.xml")
        ov.save_model(other_ir, unreadable / "openvino_tokenizer.xml")
        (linked_copy(pulled(RERANKER), home / "only-ir") / "tokenizer.json").unlink()
        own = linked_copy(qwen3_judge(), home / "own")
        (own / "chat_template.jinja").write_text(OWN_TEMPLATE)
        write_json(own, {"1_LogitScore/config.json": {"true_token_id": 40, "false_token_id": 41}})
        config = json.loads((own / "config.json").read_bytes())
        other = linked_copy(qwen3_judge(), home / "other")
        write_json(other, {"config.json": config | {"model_type": "gemma"}})
        models = {
            "ovms": {"path": ovms, "properties": IN_F32},
            "unreadable": {"path": unreadable, "properties": IN_F32},
            "only-ir": {"path": home / "only-ir"},
            "only-ir-stated": {"path": home / "only-ir", "task": "rerank"},
            "qwen": {"path": qwen3_judge(), "properties": IN_F32},
            "short": {"base": "qwen", "contextLength": SHORT_CONTEXT},
            "own": {"path": own, "properties": IN_F32},
            "other": {"path": other, "task": "rerank"},
        }
        with Server(home, config={"models": models}) as server:
            yield server


def ask(server, model, query=QUERY, documents=DOCUMENTS, **fields):
    body = {"model": model, "query": query, "documents": documents, **fields}
    return server.http.post("/v1/rerank", json=body)


def logits(server, *arguments, **fields):
    reply = ask(server, *arguments, **fields)
    assert reply.status_code == 200, reply.text
    results = sorted(reply.json()["results"], key=lambda each: each["index"])
    return [math.log(each["relevance_score"] / (1 - each["relevance_score"])) for each in results]


def near(expected):
    return pytest.approx(expected, abs=0.03)


@functools.cache
def reference(kind, source):
    library = transformers()
    model = getattr(library, kind).from_pretrained(source).requires_grad_(False)
    return library.AutoTokenizer.from_pretrained(source), model


def minilm_logits(query, documents):
    tokenizer, model = reference("AutoModelForSequenceClassification", RERANKER)
    pairs = tokenizer(
        [query] * len(documents), documents, padding=True, truncation=True, return_tensors="pt"
    )
    return model(**pairs).logits.flatten().tolist()


def qwen():
    return reference("AutoModelForCausalLM", qwen3_judge().with_name("Qwen3-Reranker-tiny"))


def qwen_logit(text, answers=None):
    tokenizer, model = qwen()
    no, yes = answers or tokenizer.convert_tokens_to_ids(["no", "yes"])
    last = model(**tokenizer(text, return_tensors="pt")).logits[0, -1]
    return float(last[yes] - last[no])


def wrapped(documents, instruction=WEB_SEARCH):
    query = f"{OPENING}<Instruct>: {instruction}\n<Query>: {QUERY}\n"
    return query, [f"<Document>: {each}{CLOSING}" for each in documents]


def qwen_logits(documents, instruction=WEB_SEARCH):
    query, documents = wrapped(documents, instruction)
    return [qwen_logit(query + each) for each in documents]


@pytest.mark.parametrize("model", ["ovms", "unreadable"])
def test_the_folders_tokenizer_ir_does_not_matter(server, model):
    assert logits(server, model) == near(minilm_logits(QUERY, DOCUMENTS))


@pytest.mark.parametrize("model", ["only-ir", "only-ir-stated"])
def test_a_folder_with_only_a_tokenizer_ir_is_refused_with_the_cause(server, model):
    reply = ask(server, model)
    assert reply.is_error and "tokenizer IR cannot stand in" in reply.text


@pytest.mark.parametrize("repeats", [42, 90])
def test_a_query_is_cut_only_as_far_as_the_pair_needs(server, repeats):
    query = "Ships wait for the tide here. " * repeats + QUERY
    assert logits(server, "ovms", query) == near(minilm_logits(query, DOCUMENTS))


def test_a_replacement_character_is_read_as_transformers_reads_it(server):
    documents = ["Ber\ufffdlin has 3.5 million inhabi\ufffdtants."]
    assert logits(server, "ovms", QUERY, documents) == near(minilm_logits(QUERY, documents))


def test_coheres_limits_on_a_document_are_honoured(server):
    short = logits(server, "ovms", QUERY, ["Berlin has"])
    assert logits(server, "ovms", QUERY, DOCUMENTS[1:2], max_tokens_per_doc=2) == near(short)
    late = ["Ships wait for the tide. " * 90 + DOCUMENTS[1]]
    first = logits(server, "ovms", QUERY, late, max_chunks_per_doc=1)
    assert first == near(minilm_logits(QUERY, late))
    assert logits(server, "ovms", QUERY, late)[0] > first[0] + 1


def test_a_converted_folder_of_qwen3s_reranker_gets_its_prompt(server):
    assert (qwen3_judge() / "config_sentence_transformers.json").exists()
    assert logits(server, "qwen") == near(qwen_logits(DOCUMENTS))


@pytest.mark.parametrize("instruction", [WEB_SEARCH, "Find figures"])
def test_a_client_can_write_the_prompt_or_give_the_instruction(server, instruction):
    expected = near(qwen_logits(DOCUMENTS, instruction))
    assert logits(server, "qwen", *wrapped(DOCUMENTS, instruction)) == expected
    assert logits(server, "qwen", instruction=instruction) == expected


def test_each_chunk_gets_the_whole_prompt_whoever_wrote_it(server):
    query, (empty,) = wrapped([""])
    room = SHORT_CONTEXT + 1 - len(qwen()[0](query + empty)["input_ids"])
    chunks = [" ".join([word] * room) for word in ("tea", "water", "city")]
    for order in chunks, chunks[::-1]:
        document = [" ".join(order)]
        assert ask(server, "short", QUERY, document).json()["usage"]["total_tokens"] == 3 * 128
        expected = near([max(qwen_logits(chunks))])
        assert logits(server, "short", QUERY, document) == expected
        assert logits(server, "short", *wrapped(document)) == expected


def test_a_models_own_template_and_answers_come_first(server):
    texts = [f"Q: {QUERY}\nD: {each}\nRelevant:" for each in DOCUMENTS]
    assert logits(server, "own") == near([qwen_logit(text, (41, 40)) for text in texts])


def test_what_cannot_be_scored_rightly_is_refused(server):
    assert "no prompt for reranking" in ask(server, "other").json()["error"]["message"]
    assert ask(server, "ovms", instruction="Find figures").json()["error"]["param"] == "instruction"
    assert "prompt alone" in ask(server, "short", instruction="Find figures. " * 99).text
    assert ask(server, "qwen", "Why? " * 9999, ["Tea"] * 9999).status_code == 413
