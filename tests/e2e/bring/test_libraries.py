"""Libraries are served where they lie, and their models are converted at their first use."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import ollama
import openai
import pytest
from e2e.gpu.models import int4_decoder
from support.faults import injected
from support.libraries import fingerprint, hub_snapshot, ollama_model, put
from support.llama import small_gguf
from support.models import run_ovswap, scratch_folder
from support.random_gguf import write_random_gguf
from support.server import (
    FREQUENT_KEEP_ALIVES,
    ONLY_ON_REQUEST,
    ask,
    eventually,
    is_gone,
    needs_parking,
)

from ovswap.bench.ports import free_port

pytestmark = pytest.mark.starts_first
needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama")

HELD_CONVERSIONS = """
import os, sys, time
if "ovswap.programs.gguf" in sys.orig_argv:
    while os.path.exists(f"{os.environ['OVSWAP_HOME']}/hold"):
        time.sleep(0.02)
"""
COMMITS = "a" * 40, "b" * 40, "c" * 40


@pytest.fixture(scope="module")
def weights():
    """The bytes of two GGUF files that answer differently."""
    with scratch_folder() as folder:
        yield [write_random_gguf(folder / kind, kind).read_bytes() for kind in ("llama", "qwen2")]


def converted(server):
    return {name for name, model in server.models().items() if model["converted"]}


def conversions(home):
    return list(home.glob("cache/libraries/converted/*"))


def listed(server):
    return {model.id for model in server.openai.models.list()}


def converters(server):
    return [each for each in server.descendants() if "ovswap.programs.gguf" in each.cmdline()]


def ask_and_leave(server, model):
    """The stream begins with a keep-alive, once the conversion has been asked for."""
    server.openai.completions.create(model=model, prompt="a", stream=True).close()


def test_lm_studios_folder_is_listed_at_once_and_only_a_use_converts(serve, home, weights):
    library = home / "LM Studio"
    good = put(library / "acme/Good-GGUF/Good-Q8_0.gguf", weights[0])
    put(library / "acme/Other-GGUF/Other-Q8_0.gguf", weights[1])
    put(library / "acme/Page-GGUF/Page-Q8_0.gguf", "<html>Sign in</html>")
    put(library / "acme/Split-GGUF/Split-Q8_0-00001-of-00002.gguf", weights[0])
    before = fingerprint(library)
    server = serve("serve", library)
    assert listed(server) == {"good", "other", "page", "split"}

    client = ollama.Client(server.url)
    assert client.list().models[0].size == len(weights[0])
    assert client.show("good").modelinfo["llama.context_length"] == 2048
    assert client.generate("good", keep_alive=0).done_reason == "unload"
    for path in (
        *("/metrics", "/running", "/v1/config", "/v1/models/good", "/props?model=good", "/ui/"),
        *("/v2/health/ready", "/v2/models/good", "/v2/models/good/ready", "/api/ps"),
    ):
        assert server.http.get(path).status_code == 200, path
    with pytest.raises(openai.BadRequestError):
        server.say("good", temperature=9)
    with pytest.raises(ollama.ResponseError, match="only reads"):
        client.delete("good")
    for name, cause in ("page", "not a GGUF file"), ("split", "00002-of-00002.gguf is missing"):
        with pytest.raises(openai.InternalServerError, match=cause):
            server.say(name)
    assert server.states() == {"good": "cold", "other": "cold", "page": "failed", "split": "failed"}
    assert not converted(server) and "Converting" not in server.log

    settings = server.http.get("/props?model=good").json()["default_generation_settings"]
    said = server.say("acme/Good-GGUF/Good-Q8_0")
    assert server.http.get("/props?model=good").json()["default_generation_settings"] == settings
    assert said == server.say("good@q8_0") and converted(server) == {"good"}
    assert server.http.get("/api/models").json()["disk_bytes"] > len(weights[0]) * 0.9
    assert run_ovswap(home, "rm", "good").returncode and fingerprint(library) == before

    good.write_bytes(weights[1])
    assert server.say("good") != said and len(conversions(home)) == 1
    good.rename(put(library / "acme/New-GGUF/New-Q8_0.gguf").with_suffix(".gguf.part"))
    with pytest.raises(openai.NotFoundError):
        server.say("good")
    assert server.http.get("/v1/models/new").status_code == 200
    shutil.rmtree(library / "acme/Page-GGUF")
    eventually(lambda: listed(server) == {"new", "other", "split"})


def test_all_who_ask_wait_for_one_conversion(serve, home, weights, tiny_chat):
    hold = put(home / "hold")
    slow = {"path": put(home / "slow.gguf", weights[0]), "sendLoadingState": True}
    config = {"models": {"slow": slow, "ready": {"path": tiny_chat}}}
    environment = injected(home, HELD_CONVERSIONS + FREQUENT_KEEP_ALIVES)
    server = serve(config=config, environment=environment)
    ask_and_leave(server, "slow")
    eventually(lambda: converters(server))
    assert server.models()["slow"]["state"] == "loading"
    # The step comes through a pipe, which a busy server may read after this request.
    eventually(lambda: "slow.gguf" in server.models()["slow"]["conversion"]["step"])

    # Each of these returns once its stream has begun.
    question = {"model": "slow", "messages": ask("Say hello."), "max_tokens": 8}
    greedy = {"extra_body": {"temperature": 0}, "stream": True}
    chat = server.chat("slow", stream=True)
    response = server.openai.responses.create(
        model="slow", input="Say hello.", max_output_tokens=8, **greedy
    )
    message = anthropic.Anthropic(base_url=server.url, api_key="unused").messages.create(
        **question, **greedy
    )
    options = {"temperature": 0, "num_predict": 8}
    lines = ollama.Client(server.url).chat("slow", ask("Say hello."), options=options, stream=True)
    assert not next(lines).done
    with ThreadPoolExecutor() as clients:
        whole = clients.submit(server.say, "slow")
        assert server.chat("ready").usage.completion_tokens and not whole.done()
        assert "conversion" in {each["phase"] for each in server.activity()}
        hold.unlink()
    deltas = [chunk.choices[0].delta for chunk in chat]
    assert deltas[0].reasoning_content == "Converting slow "
    assert "".join(each.content or "" for each in deltas) == (said := whole.result()) != ""
    assert "".join(each.message.content for each in lines) == said
    assert "".join(e.delta.text for e in message if e.type == "content_block_delta") == said
    events = list(response)
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert [each.type for each in events].count("response.created") == 1
    assert events[-1].response.output_text == said
    assert server.log.count("slow: Converting") == 1


HELD_SAVING = """
import sys
if "pull" in sys.orig_argv:
    from ovswap.store import converter_process
    converter_process._PROGRESS_SECONDS = 0.1
if "ovswap.programs.gguf" in sys.orig_argv:
    import time, openvino
    openvino.save_model = lambda *_, **__: time.sleep(600)
"""


@pytest.mark.long
def test_the_status_says_how_much_has_been_converted(serve, home, weights):
    models = {"a": {"path": put(home / "a.gguf", weights[0]), "preload": True}}
    server = serve(config={"models": models}, environment=injected(home, HELD_SAVING))
    eventually(lambda: (server.models()["a"]["conversion"] or {}).get("percent") == 99)
    assert "99% done" in run_ovswap(home, "ps", "--server", server.url).stdout


@pytest.mark.parametrize(
    "end", ["stop", *(pytest.param(each, marks=pytest.mark.long) for each in ("kill", "timeout"))]
)
def test_an_interrupted_conversion_leaves_nothing(serve, home, weights, end):
    put(home / "hold"), put(home / "library/a.gguf", weights[0])
    config = {"loadTimeout": 10 if end == "timeout" else 600}
    environment = injected(home, HELD_CONVERSIONS + FREQUENT_KEEP_ALIVES)
    server = serve(home / "library", config=config, environment=environment)
    ask_and_leave(server, "a")
    (converter,) = eventually(lambda: converters(server))

    def is_clean():
        return not any(each.is_dir() for each in home.glob("cache/libraries/.unfinished/*"))

    assert not is_clean()
    if end == "timeout":
        with pytest.raises(openai.InternalServerError, match="raise loadTimeout"):
            server.say("a")
    elif end == "stop":
        server.stop()
    else:
        server.process.kill()
        eventually(lambda: is_gone(converter))
        serve("serve", home / "library")
        eventually(is_clean)
    eventually(lambda: is_gone(converter))
    assert is_clean() and not conversions(home)


def test_conversions_keep_within_the_budget_and_spare_the_users_own(serve, home, weights):
    for name in "a", "b", "c", "own":
        put(home / f"library/{name}.gguf", weights[0])
    own = run_ovswap(home, "pull", home / "library/own.gguf").stdout.strip()
    budget = len(weights[0]) * 27 // 10
    config = {"diskBudget": f"{budget}B", "conversationTTL": 0, "parking": False}
    server = serve(home / "library", config=config)
    assert converted(server) == {"own"}
    said = server.say("a")
    assert server.say("b") == said == server.say("a")
    with pytest.raises(openai.InternalServerError, match="unload one or raise --disk-budget"):
        server.say("c")
    assert "c: Converting" not in server.log
    server.change("unload", "a"), server.change("unload", "b")
    assert server.say("c") == said and converted(server) == {"a", "c", "own"}
    assert len(conversions(home)) == 2 and os.path.isdir(own)
    assert server.http.get("/api/models").json()["disk_bytes"] <= budget

    server.write_config(config | {"diskBudget": "1MiB"})
    server.change("unload", "c"), server.change("unload", "a")
    server.http.post("/v1/config/reload").raise_for_status()
    eventually(lambda: converted(server) == {"own"})
    with pytest.raises(openai.InternalServerError, match=r"needs about .* budget is 1"):
        server.say("a")
    assert server.say("own") == said


@pytest.mark.long
def test_a_kept_conversion_goes_once_its_file_has_been_replaced(serve, home, weights):
    kept = run_ovswap(home, "pull", put(home / "library/a.gguf", weights[0])).stdout.strip()
    server = serve("serve", home / "library")
    said = server.say("a")
    assert os.path.isdir(kept) and not conversions(home)
    put(home / "library/a.gguf", weights[1])
    assert server.say("a") != said and not os.path.exists(kept)


def test_a_client_without_a_key_converts_nothing(serve, home, weights):
    put(home / "library/a.gguf", weights[0])
    server = serve("serve", home / "library", "--api-key-file", put(home / "keys", "secret-key"))
    for path in "/v1/config", "/v2/health/ready", "/v2/models/a/ready", "/v3/models/a", "/metrics":
        assert server.http.get(path).status_code == 200, path
    for path in "/props?model=a", "/upstream/a/health", "/v3/models/a/metadata":
        assert server.http.get(path).status_code == 401, path
    server.http.headers["Authorization"] = "Bearer secret-key"
    assert server.states() == {"a": "cold"} and not converted(server)


@pytest.mark.long
@needs_parking
def test_a_parked_models_conversion_makes_room(serve, home):
    for name in "ab":
        put(home / f"library/{name}.gguf", small_gguf().read_bytes())
    budget = f"{small_gguf().stat().st_size * 19 // 10}B"
    server = serve("serve", home / "library", "--disk-budget", budget, "--max-resident", "1")
    said = server.say("a")
    server.change("park", "a")
    assert server.say("b") == said and converted(server) == {"b"}
    assert server.models()["a"]["pid"] is None and len(conversions(home)) == 1


@pytest.mark.long
def test_a_pinned_file_and_a_draft_are_converted_after_the_port_opens(serve, home, weights):
    hold, file = put(home / "hold"), put(home / "a.gguf", weights[0])
    entry = {"path": file, "draftModel": put(home / "draft.gguf", weights[0]), "pin": True}
    config = {"models": {"a": entry}, "diskBudget": "1MiB"}
    server = serve(config=config, environment=injected(home, HELD_CONVERSIONS))
    eventually(lambda: server.models()["a"]["conversion"])
    hold.unlink()
    eventually(lambda: server.states()["a"] == "resident", 180)
    said = server.say("a")
    assert len(list(home.glob("cache/gguf/converted/*"))) == 2

    server.write_config(config | {"models": {"a": entry | {"path": put(home / "bad.gguf", "?")}}})
    assert "not a GGUF file" in server.http.post("/v1/config/reload").text
    assert server.say("a") == said


def test_one_file_that_cannot_be_served_stops_the_start(home):
    result = run_ovswap(home, "serve", put(home / "a.gguf", "?"), "--listen", str(free_port()))
    assert result.returncode == 1 and "not a GGUF file" in result.stderr


def test_hugging_faces_cache_is_served_at_its_main_commit(serve, home, tiny_chat, other_tiny_chat):
    cache = home / "huggingface/hub"
    for commit in COMMITS:
        is_main = commit == COMMITS[1]
        files = tiny_chat if is_main else other_tiny_chat
        hub_snapshot(cache, "acme/tiny-ov", commit, files, is_main=is_main)
    before = fingerprint(cache)
    server = serve("serve", cache)
    assert set(server.models()) == {"acme/tiny-ov"}
    said = [server.say(f"models--acme--tiny-ov/snapshots/{commit}") for commit in COMMITS[:2]]
    assert server.say("acme/tiny-ov") == said[1] != said[0]
    assert listed(server) == {"acme/tiny-ov"} and fingerprint(cache) == before
    put(cache / "models--acme--tiny-ov/refs/main", COMMITS[2])
    assert server.say("acme/tiny-ov") == said[0]


@pytest.mark.long
def test_hugging_faces_weights_and_gguf_files_are_converted_on_demand(serve, home, weights):
    cache = home / "huggingface/hub"
    hub_snapshot(cache, "acme/original", COMMITS[0], int4_decoder().parent / "source")
    hub_snapshot(cache, "acme/X-GGUF", COMMITS[0], {"X-Q8_0.gguf": weights[0]})
    before = fingerprint(cache.parent)
    server = serve("serve", cache.parent)
    assert listed(server) == {"acme/original", "acme/X-GGUF:Q8_0"} and not converted(server)
    for name in "acme/X-GGUF", "acme/original":
        assert server.chat(name).usage.completion_tokens
    assert len(conversions(home)) == 2 and fingerprint(cache.parent) == before
    assert json.loads(run_ovswap(home, "list", "--json").stdout)["models"] == []


def test_ollamas_folder_answers_with_each_manifests_settings(serve, home, weights):
    folder = home / ".ollama/models"
    ollama_model(folder, "smol/latest", model=weights[0])
    parameters = {"temperature": 0, "num_predict": 5, "num_ctx": 512, "num_gpu": 1}
    ollama_model(folder, "smol/135m", model=weights[0], params=parameters, system="Be brief.")
    ollama_model(folder, "odd/latest", model=weights[0], params={"mirostat": 2})
    ollama_model(folder, "far/cloud", {"remote_host": "https://example.invalid"})
    server = serve("serve", folder)
    client = ollama.Client(server.url)
    names = {"smol:latest", "smol:135m", "odd:latest", "far:cloud"}
    assert {each.model for each in client.list().models} == names
    reply = client.chat("smol:135m", ask("Hi"))
    by_hand = [{"role": "system", "content": "Be brief."}, *ask("Hi")]
    expected = client.chat("smol", by_hand, options={"temperature": 0, "num_predict": 5})
    assert (reply.message, reply.eval_count) == (expected.message, 5)
    assert reply.prompt_eval_count == expected.prompt_eval_count
    assert server.models()["smol:135m"]["context_length"] == 512
    assert len({each["pid"] for each in server.models().values()} - {None}) == 1

    ollama_model(folder, "smol/135m", model=weights[0], params=parameters | {"num_predict": 2})
    assert client.chat("smol:135m", ask("Hi")).eval_count == 2
    ollama_model(folder, "smol/135m", model=weights[0], adapter=b"lora")
    bare = weights[0].replace(b"tokenizer.chat_template", b"tokenizer.unknown_thing")
    ollama_model(folder, "bare/latest", model=bare, template="{{ range .Messages }}{{ end }}")
    with pytest.raises(ollama.ResponseError, match="only Ollama can run its template"):
        client.generate("bare", "Hi")
    ollama_model(folder, "mended/latest", model=bare, template="Question: {{ .Prompt }}")
    assert client.generate("mended", "Hi", options={"num_predict": 1}).done
    for name, cause in ("smol:135m", "adapter layer"), ("far:cloud", "cloud"), ("odd", "mirostat"):
        with pytest.raises(ollama.ResponseError, match=cause):
            client.chat(name, ask("Hi"))


CHATML = """{{- if .System }}<|im_start|>system
{{ .System }}<|im_end|>
{{ end }}<|im_start|>user
{{ .Prompt }}<|im_end|>
<|im_start|>assistant
{{ .Response }}<|im_end|>
"""
MODELFILES = {
    "own": "",
    "chatml": f'TEMPLATE """{CHATML}"""\nSYSTEM Be brief.',
    "plain": 'TEMPLATE """Question: {{ .Prompt }}\nAnswer:"""',
}


@pytest.mark.long
@needs_ollama
def test_what_ollama_itself_created_answers_its_command(serve, home):
    settings = {"OLLAMA_HOST": f"127.0.0.1:{free_port()}", "OLLAMA_NO_CLOUD": "1"}
    settings |= {"HOME": str(home), "OLLAMA_MODELS": str(folder := home / ".ollama/models")}

    def command(*arguments):
        environment = os.environ | settings
        return subprocess.run(
            ["ollama", *arguments], env=environment, input="", capture_output=True, text=True
        )

    def names():
        return {line.split()[0] for line in command("list").stdout.splitlines()[1:]}

    with subprocess.Popen(["ollama", "serve"], env=os.environ | settings) as process:
        try:
            eventually(lambda: command("list").returncode == 0)
            for name, lines in MODELFILES.items():
                lines += "\nPARAMETER temperature 0\nPARAMETER num_predict 12"
                file = put(home / "Modelfile", f"FROM {small_gguf()}\n{lines}")
                assert not command("create", name, "-f", file).returncode
            assert not command("cp", "own", "me/copy:v1").returncode
            theirs = names()
        finally:
            process.terminate()
    server = serve("serve", folder, "--ollama-listen", "{grpc_port}")
    settings["OLLAMA_HOST"] = f"127.0.0.1:{server.grpc_port}"
    assert names() == theirs and len(theirs) == 4
    for name in "chatml", "plain", "me/copy:v1":
        assert "Paris" in command("run", name, "What is the capital of France?").stdout

    def prompt(name):
        question = {"model": name, "messages": ask("Hi")}
        return server.http.post("/apply-template", json=question).json()["prompt"]

    assert prompt("plain") == "Question: Hi\nAnswer:"
    assert prompt("chatml").startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user")
    assert "SmolLM" in prompt("own") and "use the chat template in their GGUF file" in server.log


@pytest.mark.long
def test_two_servers_share_a_conversion_and_neither_deletes_it(serve, home, weights):
    put(home / "library/a.gguf", weights[0]), put(home / "library/b.gguf", weights[1])
    arguments = "serve", home / "library", "--disk-budget", f"{len(weights[0]) * 17 // 10}B"
    servers = serve(*arguments), serve(*arguments)
    with ThreadPoolExecutor() as clients:
        first, second = clients.map(lambda server: server.say("a"), servers)
    assert first == second and len(conversions(home)) == 1
    servers[0].change("unload", "a")
    with pytest.raises(openai.InternalServerError, match="raise --disk-budget"):
        servers[0].say("b")
    servers[1].stop()
    assert servers[0].chat("b").usage.completion_tokens and converted(servers[0]) == {"b"}


def test_an_unconverted_models_task_is_known(serve, home, weights):
    put(home / "library/chat.gguf", weights[0])
    put(home / "library/embedder/config.json", '{"architectures": ["BertModel"]}')
    put(home / "library/embedder/model.safetensors")
    server = serve("serve", home / "library")
    with pytest.raises(openai.BadRequestError, match="cannot answer"):
        server.openai.embeddings.create(model="chat", input="a")
    with pytest.raises(openai.BadRequestError, match="cannot answer"):
        server.chat("embedder", stream=True)
    assert "Converting" not in server.log
    assert [each.task for each in server.openai.models.list()] == ["text", "embeddings"]
    tags = server.http.get("/api/tags").json()["models"]
    assert [each["capabilities"] for each in tags] == [["completion"], ["embedding"]]
    unnamed = server.http.post("/completion", json={"prompt": "a", "n_predict": 1})
    assert unnamed.json()["model"] == "chat"


def test_a_model_is_not_described_by_its_unconverted_draft(serve, home, weights, tiny_chat):
    draft = put(home / "draft.gguf", weights[1])
    models = {"a": {"path": tiny_chat, "draftModel": draft}, "alone": {"path": tiny_chat}}
    server = serve(config={"models": models, **ONLY_ON_REQUEST})
    shown, expected = map(ollama.Client(server.url).show, models)
    assert (shown.template, shown.details.family) == (expected.template, expected.details.family)


def test_a_name_that_moves_to_a_broken_model_is_not_answered_by_the_old(serve, home, tiny_chat):
    hub_snapshot(home / "hub", "acme/a", COMMITS[0], tiny_chat)
    server = serve("serve", home / "hub")
    server.say("acme/a")
    (hub_snapshot(home / "hub", "acme/a", COMMITS[1], tiny_chat) / "openvino_model.bin").unlink()
    with pytest.raises(openai.InternalServerError, match=r"openvino_model\.bin"):
        server.say("acme/a")


FAULTY_PREVIEW = """
import sys
if "serve" in sys.orig_argv:
    import logging
    from ovswap.store import unconverted
    logging.getLogger("ovswap").addFilter(lambda line: not line.exc_info)
    unconverted.check_model = lambda parts: int("a fault")
"""
"""Its traceback is kept out of the log, where it would fail any test."""


@pytest.mark.long
def test_an_unforeseen_fault_is_given_as_the_cause(serve, home, weights):
    put(home / "library/a.gguf", weights[0])
    server = serve("serve", home / "library", environment=injected(home, FAULTY_PREVIEW))
    with pytest.raises(openai.InternalServerError, match="a fault"):
        server.say("a")


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="uses names of any bytes")
def test_files_with_odd_names_are_converted(serve, home, weights):
    names = {"caf?": os.fsdecode(b"caf\xe9"), "-é =b\\c": "-é =b\\c"}
    for file in names.values():
        put(home / f"library/{file}.gguf", weights[0])
    server = serve("serve", home / "library")
    assert len(set(map(server.say, names))) == 1


def test_what_an_earlier_release_pulled_through_a_library_is_still_served(serve, home):
    put(home / "library/a.gguf"), put(home / "library/acme/B-GGUF/B-Q8_0.gguf")
    put(home / "models/acme/pulled/openvino_model.xml")
    pulls = {"version": 1, "servers": {"a acme/B-GGUF/B-Q8_0": ["acme/pulled"]}}
    put(home / "models/.pulled-through.json", json.dumps(pulls))
    server = serve("serve", home / "library")
    assert listed(server) == {"a", "b", "acme/pulled"}
    server.stop()
    (home / "library/a.gguf").unlink()
    assert listed(serve("serve", home / "library")) == {"b", "acme/pulled"}
