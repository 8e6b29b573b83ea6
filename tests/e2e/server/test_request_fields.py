"""A field that would change a reply is either honoured or refused."""

import re

import pytest
from support import tiny
from support.models import scratch_folder, transformers
from support.precision import EXACT
from support.server import Server

from ovswap.protocol.constraints import Pattern
from ovswap.protocol.text import Sampling
from ovswap.worker.text.decoding import grammar
from ovswap.worker.text.decoding.sampler import Samplers

END = 2
ENGINES = ["paged", "batched"]


@pytest.fixture(scope="module")
def server():
    model = {"path": tiny.random_decoder(), "properties": EXACT}
    models = {engine: {**model, "engine": engine} for engine in ENGINES}
    with scratch_folder() as home, Server(home, config={"models": models}) as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    source = tiny.random_decoder().with_name("source")
    return transformers().AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)


def post(server, model="paged", path="/v1/completions", **fields):
    usual = {"model": model, "prompt": "Hello", "max_tokens": 8, "temperature": 0}
    return server.http.post(path, json=usual | fields)


def complete(server, model="paged", **fields):
    reply = post(server, model, **fields).raise_for_status().json()
    return reply["choices"][0] | reply["usage"]


def generated_ids(server, **fields):
    return post(server, path="/completion", return_tokens=True, **fields).json()["tokens"]


def test_the_harness_slice_scores_the_whole_answer_before_an_end_token(server, reference):
    import torch

    ids, context = [40, 50, 60, 70, 80], 3
    request = {"prompt": ids, "max_tokens": 1, "logprobs": 1, "echo": True, "seed": 1234}
    choice = complete(server, logit_bias={END: 100}, **request)
    logprobs = choice["logprobs"]["token_logprobs"]
    assert choice["finish_reason"] == "stop" and len(logprobs) == choice["total_tokens"]
    expected = reference(torch.tensor([ids])).logits[0].log_softmax(1)
    score = float(expected[2, 70] + expected[3, 80])
    assert sum(logprobs[context:-1]) == pytest.approx(score, abs=0.01)
    assert logprobs[-1] == pytest.approx(float(expected[4, END]), abs=0.01)


@pytest.mark.parametrize("model", ENGINES)
def test_every_counted_token_has_its_logprob(server, model):
    fields = {"stop_token_ids": [generated_ids(server)[1]]}
    choice = complete(server, model, logprobs=0, **fields)
    assert len(choice["logprobs"]["token_logprobs"]) == choice["completion_tokens"] == 2
    native = post(server, model, "/completion", n_probs=1, **fields).json()
    assert len(native["completion_probabilities"]) == native["tokens_predicted"] == 2


def test_offsets_count_characters_even_where_tokens_split_them(server):
    choice = complete(server, prompt="a 🙂🦀 b", max_tokens=2, echo=True, logprobs=0)
    tokens, offsets = (choice["logprobs"][name] for name in ("tokens", "text_offset"))
    assert "\ufffd" in tokens
    for token, offset in zip(tokens, offsets, strict=True):
        assert "\ufffd" in token or choice["text"][offset:].startswith(token)


def test_a_beam_search_has_transformers_repetition_penalty(server, reference):
    import torch

    ids = [40, 50, 60]
    options = {"num_beams": 2, "max_new_tokens": 8, "repetition_penalty": 0.1}
    expected = reference.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()
    assert generated_ids(server, prompt=ids, best_of=2, repetition_penalty=0.1) == expected
    assert generated_ids(server, prompt=ids, best_of=2) != expected


@pytest.mark.parametrize("model", ENGINES)
def test_ignore_eos_leaves_the_clients_own_stop_tokens(server, model):
    choice = complete(server, model, stop_token_ids=[generated_ids(server)[1]], ignore_eos=True)
    assert (choice["finish_reason"], choice["completion_tokens"]) == ("stop", 2)
    assert choice["text"] == complete(server, model, max_tokens=1)["text"]


def test_other_servers_names_are_honoured(server):
    for name in "max_completion_tokens", "max_new_tokens", "max_output_tokens":
        assert complete(server, **{name: 2})["completion_tokens"] == 2, name
    text = complete(server)["text"]
    for more in {}, {"stop": "never"}:
        stopped = complete(server, stop_sequences=[text[5:9]], **more)["text"]
        assert stopped == text.partition(text[5:9])[0]
    assert complete(server, regex="yes")["text"] == "yes"
    assert complete(server, ebnf='root ::= "yes"')["text"] == "yes"


@pytest.mark.parametrize(
    ("model", "fields", "named"),
    [
        ("paged", {"temperature": 3}, "temperature"),
        ("paged", {"structural_tag": "{}"}, "structural_tag"),
        ("paged", {"stop_regex": "a+"}, "stop_regex"),
        ("batched", {"best_of": 2, "repetition_penalty": 1.5}, "repetition_penalty"),
        ("batched", {"best_of": 2, "regex": "yes"}, "best_of"),
        ("batched", {"best_of": 2, "min_tokens": 4}, "min_tokens"),
        ("batched", {"regex": "yes", "min_tokens": 4}, "min_tokens"),
        ("batched", {"logprobs": 2}, "logprobs"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, model, fields, named):
    reply = post(server, model, **fields)
    assert reply.status_code == 400 and named in reply.json()["error"]["message"]


def test_a_prediction_refuses_a_constraint(server):
    body = {"instances": ["Hello"], "parameters": {"structured_outputs": {"regex": "yes"}}}
    reply = server.http.post("/v1/models/paged:predict", json=body)
    assert reply.status_code == 400 and "structured_outputs" in reply.text


def test_genai_does_not_call_a_sampled_token_the_likeliest(server):
    options = {"temperature": 2, "top_k": 0, "seed": 1, "n_probs": 1, "max_tokens": 1}
    (sampled,) = post(server, "batched", "/completion", **options).json()[
        "completion_probabilities"
    ]
    assert sampled["id"] != generated_ids(server)[0] and sampled["top_logprobs"] == []


@pytest.mark.parametrize("model", ENGINES)
def test_messages_with_no_room_for_a_reply_only_prefill_the_prompt(server, model):
    body = {"model": model, "max_tokens": 0, "messages": [{"role": "user", "content": "Hi"}]}
    reply = server.http.post("/v1/messages", json=body).raise_for_status().json()
    assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")
    assert reply["usage"]["output_tokens"] == 0


def test_min_tokens_holds_for_as_long_as_a_constraint_allows_more(server):
    eager = {"logit_bias": {END: 100}, "min_tokens": 5}
    choice = complete(server, regex=r"\d+", **eager)
    assert re.fullmatch(r"\d{5}", choice["text"]) and choice["finish_reason"] == "stop"
    choice = complete(server, regex=r"\d{1,2}", **eager)
    assert re.fullmatch(r"\d{2}", choice["text"]) and choice["finish_reason"] == "stop"


def test_other_stop_tokens_do_not_index_the_vocabulary_again(monkeypatch):
    made, make = [], grammar.LLTokenizer
    monkeypatch.setattr(grammar, "LLTokenizer", lambda *a, **k: made.append(1) or make(*a, **k))
    samplers = Samplers(str(tiny.random_decoder()))
    for stops in (END,), (END, 1), (END,), (END, 0):
        sampling = Sampling(max_tokens=9, stop_token_ids=stops, constraint=Pattern("7"))
        matcher = samplers(sampling, []).matcher
        (seven,) = matcher.allowed(1000).nonzero()[0]
        matcher.accept(seven)
        assert set(matcher.allowed(1000).nonzero()[0]) == set(stops)
    assert len(made) == 1
