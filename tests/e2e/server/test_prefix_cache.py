"""No request may see another's tokens through GenAI's prefix cache."""

import contextlib
import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import tiny
from support.models import SMALL, pulled, scratch_folder, transformers
from support.precision import EXACT
from support.server import Server, eventually

from ovswap.protocol.base import JobFailed
from ovswap.protocol.loading import Load, TextEngineOptions
from ovswap.protocol.text import Generate, Sampling, Tokens
from ovswap.store.inspection import inspect_model
from ovswap.worker.loading import build_engine
from ovswap.worker.text.genai import batched

pytestmark = pytest.mark.starts_first

WORDS = ["river", "candle", "window", "tiger"]
FILLER = " The weather was mild and the road was long."


@pytest.fixture(scope="module", params=["auto", "batched"])
def server(request):
    model = {"path": pulled(SMALL), "engine": request.param}
    models = {"m": model, "tight": {**model, "kvCache": "5MiB"}}
    keys = [f"key-of-{word}" for word in WORDS]
    config = {"models": models, "apiKeys": keys, "adminKeys": keys[:1]}
    with scratch_folder() as home, Server(home, config=config) as server:
        server.http.headers["Authorization"] = "Bearer key-of-river"
        yield server


def complete(server, prompts, model="m", **options):
    body = {"model": model, "prompt": prompts, "max_tokens": 1, "temperature": 0, **options}
    reply = server.http.post("/v1/completions", json=body).raise_for_status()
    return [choice["text"].strip() for choice in reply.json()["choices"]]


def ask_for_secret(server, word):
    secret = f"The secret word is {word}. Remember that the secret word is {word}."
    messages = [
        {"role": "system", "content": secret},
        {"role": "user", "content": "What is the secret word?"},
    ]
    reply = server.http.post(
        "/v1/chat/completions",
        json={"model": "m", "messages": messages, "max_tokens": 10, "temperature": 0},
        headers={"Authorization": f"Bearer key-of-{word}"},
    )
    text = reply.raise_for_status().json()["choices"][0]["message"]["content"]
    return [each for each in WORDS if each in text.lower()]


def test_chats_just_after_a_load_keep_their_own_secrets(server):
    server.change("unload", "m")
    with ThreadPoolExecutor(len(WORDS)) as clients:
        told = list(clients.map(lambda word: ask_for_secret(server, word), WORDS))
    assert told == [[word] for word in WORDS]


def note(opening, word):
    return f"{opening} the word is {word}. Yes, the word is {word}.{FILLER * 2} Again, the word is"


def test_prompts_that_extend_a_cached_one_keep_their_own_words(server):
    complete(server, "Note:")
    worker = psutil.Process(server.models()["m"]["pid"])
    with ThreadPoolExecutor(len(WORDS)) as clients:
        worker.suspend()  # So that it finds all the prompts at once, as it does when busy.
        try:
            replies = [clients.submit(complete, server, note("Note:", word)) for word in WORDS]
            eventually(lambda: server.models()["m"]["running"] == len(WORDS))
        finally:
            worker.resume()
    assert [reply.result() for reply in replies] == [[word] for word in WORDS]


def test_a_hang_up_during_prefill_leaves_nothing_half_cached(server):
    """The word is only in the block where the first step's 256 tokens end."""
    story = (
        f"A{FILLER * 25} It was a calm day.\nThe code is apple." + " Yes, the code is apple." * 2
    )
    question = f"{story}{FILLER} Yes, the code is"
    complete(server, "A")  # The steps now end one token into a block.
    worker = psutil.Process(server.models()["m"]["pid"])
    began = worker.cpu_times().user
    body = json.dumps({"model": "m", "prompt": question, "max_tokens": 1})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as client:
        client.request("POST", "/v1/completions", body, dict(server.http.headers))
        eventually(lambda: worker.cpu_times().user > began + 0.02)
    eventually(lambda: not server.models()["m"]["running"])
    assert complete(server, question) == ["apple"]


def test_a_full_cache_mixes_nobody_up(server):
    complete(server, "Memo:", "tight")
    prompts = [note("Memo:", word) for word in WORDS]
    replies = complete(server, prompts, "tight", max_tokens=60, ignore_eos=True)
    assert [reply.split()[0].strip(".,") for reply in replies] == WORDS
    assert complete(server, prompts, "tight") == WORDS
    assert "KV cache overflowed" not in server.http.get("/api/logs").json()["text"]


# The rest drives an engine step by step. Random weights make every token of a prompt matter.

VOCABULARY = 256
PROPERTIES = {**EXACT, "INFERENCE_NUM_THREADS": 1}


@tiny.tiny
def short_vocabulary_decoder(folder):
    library = transformers()
    tiny.chat_tokenizer(folder)
    config = library.LlamaConfig(vocab_size=VOCABULARY, **tiny.DECODER)
    library.LlamaForCausalLM(config).save_pretrained(folder)


@tiny.tiny
def hybrid_decoder(folder):
    library = transformers()
    tiny.chat_tokenizer(folder)
    layers = ["conv", "full_attention"]
    config = library.Lfm2Config(vocab_size=VOCABULARY, layer_types=layers, **tiny.DECODER)
    library.Lfm2ForCausalLM(config).save_pretrained(folder)


def load(kv_tokens=4096, path=None, engine="batched", **tuning):
    facts = inspect_model(path or short_vocabulary_decoder())
    settings = {"kv_tokens": kv_tokens, "tuning": TextEngineOptions(**tuning)}
    settings |= {
        "vision": facts.vision,
        "is_recurrent": facts.is_recurrent,
        "properties": PROPERTIES,
    }
    return build_engine(Load(path=str(facts.folder), engine=engine, device="CPU", **settings))


@pytest.fixture(scope="module")
def uncached():
    return load(prefix_caching=False)


def request(number, prompt, tokens=1, **sampling):
    sampling = Sampling(max_tokens=tokens, **{"ignore_eos": True, **sampling})
    return Generate(job=number, prompt=prompt, sampling=sampling)


def noise(seed, length):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def finish(engine, *jobs):
    """The reports of each step."""
    assert not [failure for job in jobs for failure in engine.submit(job)]
    steps = []
    while engine.busy:
        steps.append([report for report in engine.step() if isinstance(report, Tokens | JobFailed)])
    return steps


def output(steps, job, field="ids"):
    reports = [report for step in steps for report in step if report.job == job.job]
    return [item for report in reports for item in getattr(report, field)]


def random_traffic(engine, dice, longest, **sampling):
    """Bursts of prompts that extend earlier and running ones, some of which are cancelled."""
    jobs, running, finished, steps, earlier = [], set(), [], [], [[]]
    while len(jobs) < 100 or engine.busy:
        if len(jobs) < 100 and len(running) < 8 and (dice.random() < 0.3 or not engine.busy):
            growing = [jobs[each].prompt + output(steps, jobs[each]) for each in sorted(running)]
            opening = dice.choice(earlier[-6:] + growing)
            if dice.random() < 0.3 or len(opening) > 2 * longest:
                opening = opening[: dice.randrange(longest)]
            for _ in range(dice.choice([1, 1, 2, 4])):
                more = dice.choice([0, 1, 3, 20, 40, -len(opening) % 32, longest])
                prompt = opening + noise(dice.random(), more) or [3]
                if dice.random() < 0.1:
                    job = request(len(jobs), prompt, 4, beams=3, logprobs=True)
                else:
                    job = request(len(jobs), prompt, dice.choice([1, 1, 2, 5, 90]), **sampling)
                assert not engine.submit(job)
                jobs.append(job)
                running.add(job.job)
        if running and dice.random() < 0.06:
            engine.cancel(number := dice.choice(sorted(running)))
            running.remove(number)
            earlier.append(jobs[number].prompt)
        steps.append([report for report in engine.step() if isinstance(report, Tokens | JobFailed)])
        for report in steps[-1]:
            assert isinstance(report, Tokens) and report.job in running
            if report.finish:
                running.remove(report.job)
                finished.append(job := jobs[report.job])
                earlier.append(job.prompt + dice.choice([[], output(steps, job)]))
    assert not running and len(finished) > 50
    return finished, steps


@pytest.mark.parametrize(
    ("kv_tokens", "longest", "penalty", "tuning"),
    [
        pytest.param(4096, 300, 0, {}, id="roomy"),
        pytest.param(512, 100, 0, {"max_batched_tokens": 24}, id="full"),
        pytest.param(416, 60, 0.5, {"max_batched_tokens": 24}, id="preempted"),
        pytest.param(1024, 100, 0, {"split_prompts": False}, id="unsplit"),
    ],
)
def test_random_traffic_gets_the_answers_of_no_cache(
    uncached, capsys, kv_tokens, longest, penalty, tuning
):
    """A sequence with a penalty cannot be sent back to wait, so GenAI preempts it."""
    engine = load(kv_tokens, **tuning)
    sampling = {"logprobs": True, "presence_penalty": penalty}
    jobs, steps = random_traffic(engine, random.Random(0), longest, **sampling)
    for job in jobs:
        alone = finish(uncached, job)
        assert output(steps, job) == output(alone, job)
        got, expected = ([c.logprob for c in output(s, job, "logprobs")] for s in (steps, alone))
        assert got == pytest.approx(expected, abs=0.002)
    assert ("KV cache overflowed" in capsys.readouterr().out) == bool(penalty)


def test_a_prompt_that_fills_its_last_block_is_not_overwritten_by_the_next(uncached):
    engine, opening = load(), noise(0, 5)
    finish(engine, request(0, opening))
    first, second = (request(n, opening + noise(n, 27), 3) for n in (1, 2))
    engine.submit(first)
    steps = [engine.step(), *finish(engine, second)]
    for job in first, second:
        assert output(steps, job) == output(finish(uncached, job), job)


@pytest.mark.parametrize("engine", ["batched", "sequential"])
def test_a_rejected_draft_token_is_not_cached(uncached, engine):
    """Prompt lookup proposes that the prompt repeats, and a block ends among the draft tokens."""
    engine = load(engine=engine, prompt_lookup=True)
    for length in range(24, 32):
        phrase = noise(length, 8)
        prompt = phrase + noise(-length - 100, length - 9) + phrase[:1]
        (token,) = output(finish(uncached, probe := request(0, prompt)), probe)
        prompt[1] = phrase[1] = token
        finish(engine, request(1, prompt, 8, lookup_ngram_size=1))
        job = request(2, prompt + phrase[1:] + noise(0, 8), 4)
        assert output(finish(engine, job), job) == output(finish(uncached, job), job)


def test_a_hybrid_model_is_not_given_another_prompts_state():
    engine, reference = (load(path=hybrid_decoder(), prefix_caching=on) for on in (True, False))
    opening = noise(0, 10)
    jobs = [request(n, opening + noise(n, n % 3), 1 + n % 2, logprobs=True) for n in range(40)]
    for batch in [jobs[0]], [jobs[2]], [jobs[4]], jobs:
        steps = finish(engine, *batch)
        for job in batch:
            expected = pytest.approx(output(finish(reference, job), job, "logprobs"), abs=0.002)
            assert output(steps, job, "logprobs") == expected


def test_a_vision_models_prompts_stay_apart():
    def chat(number, text, tokens):
        return Generate(job=number, prompt=[1], text=text, sampling=Sampling(max_tokens=tokens))

    engine, reference = (load(path=tiny.qwen_vision(), prefix_caching=on) for on in (True, False))
    finish(engine, chat(0, "Note:", 1))
    jobs = [chat(number, note("Note:", word), 6) for number, word in enumerate(WORDS)]
    steps = finish(engine, *jobs)
    for job in jobs:
        assert output(steps, job) == output(finish(reference, job), job)


def test_chats_with_one_opening_are_prefilled_and_answered_together():
    engine = load()
    engine.warm_up(thorough=False)
    steps = finish(engine, *(request(n, [1, *noise(0, 9), *noise(n, 9)], 3) for n in range(1, 9)))
    assert [len(step) for step in steps] == [8, 8, 8]


def test_a_lone_prompt_takes_no_extra_step_and_is_then_cached():
    engine, prompt = load(), noise(0, 3000)
    assert len(finish(engine, request(0, prompt))) == 12
    assert len(finish(engine, request(1, prompt + noise(1, 200)))) == 1


def test_a_long_reply_is_not_prefilled_again_in_stages():
    engine, job = load(), request(0, noise(0, 10), 1400)
    reply = output(finish(engine, job), job)
    assert len(finish(engine, request(1, job.prompt + reply + noise(1, 20)))) == 1


@pytest.mark.parametrize("beams", [1, 3])
def test_an_abandoned_long_prompt_is_not_prefilled_to_its_end(uncached, beams):
    engine, prompt = load(), noise(0, 3500)
    finish(engine, request(0, prompt[:1]))
    engine.submit(job := request(1, prompt, 4, beams=beams))
    engine.step()
    engine.cancel(1)
    assert finish(engine) == [[]] * 3
    assert output(finish(engine, job), job) == output(finish(uncached, job), job)


def test_an_abandoned_beam_search_stops_after_its_prefill():
    engine = load()
    engine.submit(request(0, noise(0, 300), 500, beams=2))
    engine.step()
    engine.cancel(0)
    assert len(finish(engine)) <= 3


def test_a_restarted_sequence_has_its_minimum_counted_once():
    """Every token is a stop token, so a reply ends as soon as it may."""
    sampling = {"min_tokens": 150, "ignore_eos": False, "stop_token_ids": tuple(range(1, 250))}
    jobs = [request(number, noise(number, 20), 300, **sampling) for number in range(2)]
    engine = load(256, prefix_caching=False)
    steps = finish(engine, *jobs)
    assert [output(steps, job) for job in jobs] == [output(finish(engine, j), j) for j in jobs]


def test_only_a_refusal_of_the_request_is_the_callers_fault(monkeypatch):
    engine = load(256, tiny.qwen_vision())
    job = Generate(job=0, prompt=[1], text="word " * 300, sampling=Sampling(max_tokens=1))
    ((refusal,),) = finish(engine, job)
    assert refusal.caller_at_fault and "max_length" in refusal.cause

    def fail(*arguments):
        raise RuntimeError("Exception from src/inference/src/cpp/infer_request.cpp:224:\nCL error")

    monkeypatch.setattr(type(engine._pipeline), "add_request", fail)
    with pytest.raises(RuntimeError, match="CL error"):
        finish(engine, job)


@pytest.mark.parametrize(
    ("device", "tokens"),
    [("CPU", 32), ("GPU.1", 16), ("HETERO:GPU,CPU", 16), ("AUTO:GPU", 16), ("HETERO:CPU,GPU", 32)],
)
def test_the_block_size_is_that_of_the_device_that_runs(device, tokens):
    assert batched.block_tokens(device) == tokens
