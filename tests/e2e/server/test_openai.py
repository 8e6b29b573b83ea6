import functools
import json
import math

import openai
import pytest
from support.models import SMALL, scratch_folder, transformers
from support.server import ONLY_ON_REQUEST, Server, ask

pytestmark = pytest.mark.starts_first

STORY = "Tell me a long story about a lighthouse."


@pytest.fixture(scope="module")
def models(small):
    return {
        "paged": {"path": small, "aliases": ["gpt-4o"]},
        "batched": {"path": small, "engine": "batched"},
        "stateful": {"path": small, "engine": "stateful"},
        "sequential": {"path": small, "engine": "sequential"},
        "org/unused:1": {"path": small},
    }


@pytest.fixture(scope="module")
def server(models):
    with scratch_folder() as home, Server(home, config={"models": models}) as server:
        yield server


@pytest.fixture(scope="module")
def cold_server(models):
    config = {"models": models, **ONLY_ON_REQUEST}
    with scratch_folder() as home, Server(home, config=config) as server:
        yield server


@pytest.fixture(params=["paged", "batched", "stateful", "sequential"])
def model(request):
    return request.param


def streamed(chunks, index=0):
    choices = [c for chunk in chunks for c in chunk.choices if c.index == index]
    return "".join(c.delta.content or "" for c in choices), choices[-1].finish_reason


def test_the_listing_has_state_and_context_and_loads_nothing(cold_server):
    listed = {model.id: model for model in cold_server.openai.models.list()}
    assert list(listed) == ["paged", "batched", "stateful", "sequential", "org/unused:1"]
    one = cold_server.openai.models.retrieve("org/unused:1")
    assert (one.state, one.context_length) == ("cold", 8192)
    assert cold_server.models()["org/unused:1"]["pid"] is None


def test_a_chat_ends_by_itself_and_streams_the_same(server, model):
    question = "What is the capital of France?"
    reply = server.chat(model, question, max_tokens=None)
    (choice,) = reply.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert "Paris" in choice.message.content and "<|" not in choice.message.content
    chunks = list(server.chat(model, question, max_tokens=None, stream=True))
    assert streamed(chunks) == (choice.message.content, "stop")
    assert all(chunk.choices for chunk in chunks)
    assert len({chunk.id for chunk in chunks}) == 1 and chunks[0].id
    assert chunks[0].choices[0].delta.role == "assistant"


def test_usage_and_the_length_limit(server, model):
    options = {"max_tokens": None, "max_completion_tokens": 5}
    whole = server.chat(model, STORY, **options)
    usage = {"include_usage": True}
    *chunks, last = server.chat(model, STORY, stream=True, stream_options=usage, **options)
    assert streamed(chunks)[1] == whole.choices[0].finish_reason == "length"
    assert last.choices == []
    for counted in whole.usage, last.usage:
        assert (counted.completion_tokens, counted.total_tokens) == (
            5,
            whole.usage.prompt_tokens + 5,
        )


@pytest.mark.parametrize(
    "messages",
    [
        ask("  Héllo 🙂 12345\r\n\t<|im_end|> "),
        [
            {"role": "system", "content": "Be brief."},
            *ask("One"),
            {"role": "assistant", "content": "Two"},
            {"role": "system", "content": "Now be kind."},
            *ask("漢字"),
        ],
    ],
)
def test_prompts_equal_those_of_transformers(server, messages):
    reference = transformers().AutoTokenizer.from_pretrained(SMALL)
    ids = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    options = {"model": "paged", "max_tokens": 4, "temperature": 0}
    server.openai.completions.create(prompt=ids, **options)  # Both then come from the cache.
    plain = server.openai.completions.create(prompt=ids, logprobs=0, **options)
    chat = server.openai.chat.completions.create(messages=messages, logprobs=True, **options)
    assert chat.usage.prompt_tokens == len(ids)
    logprobs = [token.logprob for token in chat.choices[0].logprobs.content]
    assert logprobs == pytest.approx(plain.choices[0].logprobs.token_logprobs, abs=0.02)


def test_stop_strings_cut_across_tokens(server, model):
    options = {"model": model, "prompt": "1, 2, 3, 4,", "max_tokens": 40, "temperature": 0}
    stops = ["a", "b", "c", "d", "7, 8"]
    (whole,) = server.openai.completions.create(stop=stops, **options).choices
    assert (whole.text, whole.finish_reason) == (" 5, 6, ", "stop")
    chunks = server.openai.completions.create(stop="7, 8", stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.text


def test_characters_that_span_tokens_stream_whole(server, model):
    prompt = "龘🦩" * 12
    options = {"model": model, "prompt": prompt, "max_tokens": 20, "temperature": 0}
    texts = [c.choices[0].text for c in server.openai.completions.create(stream=True, **options)]
    assert "龘🦩" in "".join(texts)
    assert "\ufffd" not in "".join(texts[:-1])


def test_seeds_repeat_and_choices_differ(server, model):
    def sample(**options):
        reply = server.chat(model, STORY, temperature=1.2, max_tokens=10, **options)
        return [choice.message.content for choice in reply.choices]

    sample()
    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample() != sample()
    assert len(set(sample(seed=1, n=3))) == 3
    chunks = list(server.chat(model, STORY, temperature=1, n=2, stream=True))
    assert all(streamed(chunks, index)[1] for index in (0, 1))


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 0.999}])
def test_narrow_sampling_is_greedy(server, model, narrowing):
    options = {"model": model, "prompt": "1, 2, 3, 4, 5, 6,", "max_tokens": 6, "temperature": 2}
    reply = server.openai.completions.create(extra_body=narrowing, **options)
    assert reply.choices[0].text == " 7, 8,"


@functools.cache
def distinct_words(server, model, **penalties):
    options = {"model": model, "prompt": "The cat sat.", "max_tokens": 40, "temperature": 0}
    reply = server.openai.completions.create(
        extra_body={"ignore_eos": True, **penalties}, **options
    )
    return len(set(reply.choices[0].text.split()))


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_penalties_break_a_repetition(server, model, penalty):
    assert distinct_words(server, model, **{penalty: 2}) > distinct_words(server, model)


@pytest.mark.parametrize("model", ["paged", "batched"])
def test_a_schema_leaves_the_answer_to_the_model(server, model):
    city = {"enum": ["Lyon", "Paris", "Rome"]}
    schema = {
        "type": "object",
        "properties": {"city": city},
        "required": ["city"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    reply = server.say(
        model, "What is the capital of France?", max_tokens=40, response_format=wanted
    )
    assert json.loads(reply) == {"city": "Paris"}


@pytest.mark.parametrize("model", ["paged", "batched", "stateful"])
def test_logprobs_spell_the_reply(server, model):
    (choice,) = server.chat(model, STORY, logprobs=True, top_logprobs=1).choices
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content
    assert all(1e-3 < math.exp(token.logprob) < 1 for token in tokens)
    assert [token.top_logprobs[0].token for token in tokens] == [token.token for token in tokens]


def test_several_prompts_are_answered_in_order_with_an_echo(server, model):
    reply = server.openai.completions.create(
        model=model, prompt=["1, 2, 3,", "a, b, c,"], max_tokens=2, temperature=0, echo=True
    )
    assert [choice.text for choice in reply.choices] == ["1, 2, 3, 4", "a, b, c, d,"]
    assert reply.usage.completion_tokens == 4


def test_an_alias_reaches_its_model(server):
    assert server.chat("gpt-4o").model == "gpt-4o"


def test_an_unknown_model_is_a_404_that_lists_the_known_ones(server):
    with pytest.raises(openai.NotFoundError, match="paged, batched, stateful, sequential, org/"):
        server.chat(SMALL, stream=True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temperature": 3}, "temperature: Input should be less than or equal to 2 (got 3)"),
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "wizard"}]}, "messages.0.role"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": ask("word " * 9000), "stream": True}, "9031 tokens"),
        ({"logit_bias": {"1": 500}}, "logit_bias"),
        ({"model": 5}, "model"),
    ],
)
def test_a_bad_request_is_a_400_that_loads_nothing(cold_server, fields, message):
    body = {"model": "org/unused:1", "messages": ask("Hi"), **fields}
    response = cold_server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
    assert cold_server.states()["org/unused:1"] == "cold"


@pytest.mark.parametrize(
    "content",
    [b"{", b"[]", b"\xff\x00", b"[" * 100_000, b'{"model":"batched","prompt":[99999999]}'],
    ids=range(5),
)
def test_a_malformed_body_is_a_400(server, content):
    assert server.http.post("/v1/completions", content=content).status_code == 400
