import base64
import io
import json
import os
import shutil
import subprocess
from datetime import UTC, datetime

import numpy as np
import ollama
import pydantic
import pytest
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from llama_index.embeddings.ollama import OllamaEmbedding
from llama_index.llms.ollama import Ollama
from PIL import Image
from support import tiny
from support.hub import local_hub
from support.server import ONLY_ON_REQUEST, ask, eventually

FRANCE = "What is the capital of France?"
GREEDY = {"temperature": 0, "num_predict": 12, "num_ctx": 99999}
LONG = "river " * 2000


class Harbour(pydantic.BaseModel):
    deep: bool


def tide(port: str) -> str:
    """When is high tide?"""


@pytest.fixture
def client(server):
    return ollama.Client(server.url)


def test_chat_and_generate_give_openais_answer_streamed_or_not(server, client):
    expected = server.chat("plain", FRANCE, max_tokens=12)
    text, pid = expected.choices[0].message.content, server.models()["plain"]["pid"]
    whole = client.chat("plain:latest", ask(FRANCE), options=GREEDY, logprobs=True, top_logprobs=2)
    *pieces, last = client.chat("plain", ask(FRANCE), options=GREEDY, stream=True)
    assert whole.message.content == "".join(each.message.content for each in pieces) == text
    assert len(whole.logprobs[0].top_logprobs) == 2 and not any(each.done for each in pieces)
    counts = expected.usage.prompt_tokens, expected.usage.completion_tokens
    assert (last.done, last.prompt_eval_count, last.eval_count) == (True, *counts)
    assert last.total_duration > last.eval_duration > 0
    assert client.generate("plain", FRANCE, options=GREEDY).response == text
    raw = client.generate("plain", "One, two, three,", raw=True, options=GREEDY | {"stop": ["six"]})
    assert (raw.response, raw.done_reason) == (" four, five, ", "stop")
    assert server.models()["plain"]["pid"] == pid

    body = {"model": "plain", "messages": ask("Hi"), "options": GREEDY}
    reply = server.http.post("/ollama/api/chat", json=body)
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert json.loads(reply.text.splitlines()[-1])["done"]


def test_a_context_carries_the_last_turn(client):
    first = client.generate("plain", "My name is Ada.", options=GREEDY)
    second = client.generate("plain", "What is my name?", context=first.context, options=GREEDY)
    assert second.context[: len(first.context)] == first.context
    assert second.prompt_eval_count > len(first.context)


def test_a_tool_call_comes_whole_and_its_result_is_matched_by_name(client):
    call = {"function": {"name": "tide", "arguments": {"port": "Oban"}}}
    result = {"role": "tool", "tool_name": "tide", "content": "14:05"}
    history = [*ask("Go."), {"role": "assistant", "tool_calls": [call]}, result] * 4 + ask("Go.")
    options = {"tools": [tide], "think": False, "options": GREEDY | {"num_predict": 40}}
    streamed = [each.message for each in client.chat("thinking", history, stream=True, **options)]
    for messages in [client.chat("thinking", history, **options).message], streamed:
        first, *_ = (each for message in messages for each in message.tool_calls or ())
        assert first.model_dump() == call


def test_thinking_and_formats(client):
    assert client.chat("thinking", ask(FRANCE), options=GREEDY).message.thinking
    assert (
        "Paris" in client.chat("thinking", ask(FRANCE), think=False, options=GREEDY).message.content
    )
    reply = client.generate(
        "plain", "Is it deep?", format=Harbour.model_json_schema(), options=GREEDY
    )
    assert Harbour.model_validate_json(reply.response)


def test_a_chat_that_is_too_long_loses_its_oldest_turns_but_not_its_system_message(server, client):
    system = {"role": "system", "content": "You always answer briefly."}
    turns = [*ask("Tell me about rivers. " * 8), {"role": "assistant", "content": "No."}]
    history = [system, *turns * 30, *ask(FRANCE)]
    counts = [
        client.chat(
            "short", [system, *turns * kept, *ask(FRANCE)], options=GREEDY
        ).prompt_eval_count
        for kept in (3, 4, 30)
    ]
    assert counts[0] < counts[1] == counts[2] < 256 - 12
    body = {"model": "short", "messages": history, "truncate": False}
    assert "prompt is too long" in server.http.post("/api/chat", json=body).json()["error"]


def test_embeddings_are_openais_and_long_texts_are_cut(server, client):
    (expected,) = server.openai.embeddings.create(model="embed", input="a river").data
    both = client.embed("embed", ["a river", LONG]).embeddings
    for vector in both[0], client.embeddings("embed", "a river").embedding:
        assert np.dot(vector, expected.embedding) > 0.999
    with pytest.raises(ollama.ResponseError, match="truncate"):
        client.embed("embed", LONG, truncate=False)


def test_keep_alive_loads_times_out_and_unloads(server, client):
    def running():
        return {each.model: each for each in client.ps().models}

    assert client.generate("rerank", keep_alive="1h30m").done_reason == "load"
    left = running()["rerank:latest"].expires_at - datetime.now(UTC)
    assert 5300 < left.total_seconds() <= 5400
    client.chat("rerank", keep_alive=-1)
    assert running()["rerank:latest"].expires_at.year > 2100
    assert client.generate("rerank", keep_alive=0).done_reason == "unload"
    assert server.states()["rerank"] == "cold"
    client.embed("embed", "a river", keep_alive=0)
    eventually(lambda: "embed:latest" not in running())


def test_listing_and_showing_load_nothing(serve, entries):
    server = serve(config={"models": entries, **ONLY_ON_REQUEST})
    client, before = ollama.Client(server.url), server.states()
    assert [each.model for each in client.list().models] == [f"{name}:latest" for name in before]
    able = {name: client.show(name).capabilities for name in ("thinking", "coder", "embed")}
    assert able == {
        "thinking": ["completion", "tools", "thinking"],
        "coder": ["completion", "insert", "tools"],
        "embed": ["embedding"],
    }
    assert client.show("short").modelinfo["llama.context_length"] == 256
    assert server.states() == before == dict.fromkeys(entries, "cold")


def test_mistakes_are_named_in_ollamas_shape(server, client):
    for problem, status, attempt in (
        ("no model 'absent'", 404, lambda: client.show("absent")),
        ("mirostat", 400, lambda: client.chat("plain", ask("Hi"), options={"mirostat": 2})),
        ("keep_alive", 400, lambda: client.chat("plain", keep_alive="soon")),
        ("template", 400, lambda: client.generate("plain", "Hi", template="{{ .Prompt }}")),
        ("fill-in-the-middle", 400, lambda: client.generate("plain", "a", suffix="b")),
        ("make embeddings", 400, lambda: client.chat("embed", ask("Hi"))),
        ("Hugging Face id", 400, lambda: client.pull("llama3.2:1b")),
        ("in the server's config", 400, lambda: client.delete("plain")),
    ):
        with pytest.raises(ollama.ResponseError, match=problem) as refusal:
            attempt()
        assert refusal.value.status_code == status and isinstance(refusal.value.error, str)


def test_a_picture_a_pull_and_a_deletion(serve, client, tiny_chat, home):
    expected = client.generate("capped", FRANCE, options=GREEDY).response
    picture = io.BytesIO()
    Image.new("RGB", (56, 56), "red").save(picture, "PNG")
    with local_hub({"org/new": tiny_chat}, home / "hf") as hub:
        config = {"apiKeys": ["key"], "models": {"eyes": {"path": tiny.qwen_vision()}}}
        server = serve(config=config, environment=hub.environment)
        with pytest.raises(ollama.ResponseError, match="401"):
            ollama.Client(server.url).delete("org/new")
        client = ollama.Client(server.url, headers={"Authorization": "Bearer key"})
        plain, seeing = (
            client.generate("eyes", "What?", images=images, options=GREEDY).prompt_eval_count
            for images in ([], [base64.b64encode(picture.getvalue()).decode()])
        )
        assert seeing > plain and "vision" in client.show("eyes").capabilities

        assert list(client.pull("hf.co/org/new", stream=True))[-1].status == "success"
        assert client.generate("org/new", FRANCE, options=GREEDY).response == expected != ""
        assert client.delete("org/new:latest").status == "success"
        assert len(client.list().models) == 1 and not (home / "models/org/new").exists()
        with pytest.raises(ollama.ResponseError, match="org/absent"):
            client.pull("org/absent")


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama's command")
def test_ollamas_own_command(server, home):
    def run(*arguments):
        environment = {**os.environ, "OLLAMA_HOST": server.ollama_url, "HOME": str(home)}
        result = subprocess.run(
            ["ollama", *arguments], env=environment, input="", capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert "coder:latest" in run("list") and "context length" in run("show", "short")
    assert run("run", "short", FRANCE).strip()
    assert "100% CPU" in next(each for each in run("ps").splitlines() if "short:latest" in each)
    run("stop", "short")
    assert server.states()["short"] == "cold"
    versions = [server.http.get(f"{url}/api/version").json() for url in (server.ollama_url, "")]
    assert versions[0] == {"version": "0.13.4"} != versions[1]


def test_langchain_and_llamaindex(server):
    place = {"base_url": server.url, "model": "plain", "temperature": 0}
    chat = ChatOllama(**place, num_predict=20)
    assert "Paris" in chat.invoke(FRANCE).content
    assert isinstance(chat.with_structured_output(Harbour).invoke("Is Oban deep?"), Harbour)
    assert "Paris" in OllamaLLM(**place, num_predict=20).invoke(FRANCE)
    assert len(OllamaEmbeddings(base_url=server.url, model="embed").embed_query(LONG)) == 384
    index_chat = Ollama(**place, additional_kwargs={"num_predict": 20})
    assert index_chat.metadata.context_window == server.models()["plain"]["context_length"]
    assert "Paris" in list(index_chat.stream_complete(FRANCE))[-1].text
    assert len(OllamaEmbedding("embed", server.url).get_text_embedding(LONG)) == 384


def test_options_are_not_held_to_openais_bounds(client):
    def said(**options):
        return client.generate("plain", FRANCE, options={**GREEDY, **options}).response

    assert said(repeat_penalty=0) == said(temperature=2.5, top_k=1) == said()
    assert said(temperature=50, seed=1) != said(temperature=2, seed=1)


def test_the_list_has_each_models_capabilities_and_context(server, client):
    listed = {each["name"]: each for each in server.http.get("/api/tags").json()["models"]}
    for name in "plain", "thinking", "embed":
        assert listed[f"{name}:latest"]["capabilities"] == client.show(name).capabilities
    assert listed["short:latest"]["details"]["context_length"] == 256
