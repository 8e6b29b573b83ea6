"""GGUF files, against what llama.cpp makes of the same files."""

import json

import numpy as np
import openai
import pytest
from support.hub import local_hub
from support.llama import llama_serving, needs_llama_server, run_llama_tool, small_gguf
from support.models import run_ovswap, scratch_folder
from support.precision import EXACT
from support.random_gguf import TEXT, write_random_gguf
from support.server import Server, ask

pytestmark = [needs_llama_server, pytest.mark.starts_first]

RANDOM = {
    "llama 2": ("llama", None),
    "llama 3": ("llama", "llama-bpe"),
    "mistral": ("llama", "tekken"),
    "qwen2": ("qwen2", "qwen2"),
    "qwen3": ("qwen3", "gpt-2"),
    "smollm3": ("smollm3", "smaug-bpe"),
}
HUB_ID = "Example/small-GGUF"


@pytest.fixture(scope="module")
def server():
    with scratch_folder() as home:
        models = {
            name: {"path": write_random_gguf(home / f"{name}.gguf", *kind), "properties": EXACT}
            for name, kind in RANDOM.items()
        }
        (home / "cut.gguf").write_bytes((home / "qwen2.gguf").read_bytes()[:-1000])
        (home / "foreign.gguf").write_text("<html>Sign in</html>")
        models |= {name: {"path": home / f"{name}.gguf"} for name in ("cut", "foreign")}
        with Server(home, config={"models": models}) as server:
            server.home = home
            yield server


def post(server, path, **body):
    return server.http.post(path, json=body).raise_for_status().json()


def next_logprobs(server, model, tokens):
    body = {"prompt": tokens, "n_predict": 1, "n_probs": 20, "temperature": 0}
    body["grammar"] = 'root ::= "e"'  # llama-server fails on a random byte that is not UTF-8.
    (step,) = post(server, "/completion", model=model, **body)["completion_probabilities"]
    return {each["id"]: each["logprob"] for each in step["top_logprobs"]}


def logprob_errors(server, model, llama, text):
    """Of llama.cpp's three likeliest tokens, at several lengths of the text."""
    question = {"model": model, "content": text, "add_special": True}
    tokens = post(llama, "/tokenize", **question)["tokens"]
    assert post(server, "/tokenize", **question)["tokens"] == tokens
    for length in 3, len(tokens) // 2, len(tokens):
        ours, theirs = (next_logprobs(each, model, tokens[:length]) for each in (server, llama))
        yield from (abs(ours[token] - theirs[token]) for token in list(theirs)[:3])


@pytest.mark.parametrize("name", RANDOM)
def test_each_architecture_and_tokenizer_agrees_with_llama_cpp(server, name):
    with llama_serving(server.home, server.home / f"{name}.gguf") as llama:
        assert max(logprob_errors(server, name, llama, f"{TEXT}<|turn|>lamp")) < 0.05
    assert server.models()[name]["engine"] == "paged"


@pytest.mark.parametrize(("name", "cause"), [("cut", "cut short"), ("foreign", "not a GGUF file")])
def test_a_bad_file_is_named_and_leaves_nothing_behind(server, name, cause):
    with pytest.raises(openai.APIStatusError, match=f"{name}.gguf.*{cause}"):
        server.say(name)
    cache = server.home / "cache/gguf"
    assert len(list(cache.rglob("openvino_model.xml"))) == len(RANDOM)
    assert not [each for each in cache.glob(".unfinished/*") if each.is_dir()]


def test_a_file_is_converted_once_and_again_when_it_changes(serve, home):
    file = write_random_gguf(home / "my model.gguf", "llama")
    first = serve("serve", file)
    said = next_logprobs(first, "my model", [5, 6])
    first.stop()
    second = serve("serve", file)
    assert next_logprobs(second, "my model", [5, 6]) == said
    assert "Converting" in first.log and "Converting" not in second.log
    second.stop()
    write_random_gguf(file, "qwen2")
    assert next_logprobs(serve("serve", file), "my model", [5, 6]) != said
    assert len(list((home / "cache/gguf").rglob("openvino_model.xml"))) == 1


def test_a_split_quantized_model_is_pulled_by_its_tag_and_is_like_any_other(serve, home):
    (origin := home / "origin").mkdir()
    run_llama_tool("llama-quantize", small_gguf(), home / "whole.gguf", "Q4_K_M")
    split = "--split-max-size", "60M", home / "whole.gguf", origin / "small-Q4_K_M"
    run_llama_tool("llama-gguf-split", *split)
    (origin / "small-Q8_0.gguf").write_text("It is not asked for.")
    with local_hub({HUB_ID: origin}, home / "hf") as hub:
        assert "Q4_K_M" in run_ovswap(home, "pull", f"{HUB_ID}:Q2_K", **hub.environment).stderr
        pulled = run_ovswap(home, "pull", name := f"{HUB_ID}:Q4_K_M", **hub.environment)
    assert pulled.returncode == 0, pulled.stderr
    (listed,) = json.loads(run_ovswap(home, "list", "--json").stdout)["models"]
    assert listed["id"] == name and not list((home / "models").rglob("*.gguf"))

    server = serve("serve", name)
    with llama_serving(home, home / "whole.gguf") as llama:
        chat = {"model": name, "messages": ask("What is the capital of France?")}
        prompt = post(llama, "/apply-template", **chat)["prompt"]
        assert post(server, "/apply-template", **chat)["prompt"] == prompt
        # Both sides round their activations and KV caches to 8 bits, each in its own way.
        assert np.mean(list(logprob_errors(server, name, llama, prompt))) < 0.3
    reply = server.chat(name, "What is the capital of France?", max_tokens=40).choices[0]
    assert "Paris" in reply.message.content
    server.change("park", name)
    again = server.chat(name, "What is the capital of France?")
    assert again.timings["prompt_n"] == 1
