"""A pull says what it will serve or refuses before the weights, and a failed one leaves little."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
from e2e.gpu.models import int4_decoder
from e2e.store.pulling import listed, pull_through, start_pull
from support.faults import injected
from support.hub import local_hub
from support.models import linked_copy, run_ovswap, transformers
from support.retrieval_models import modules
from support.server import eventually

from ovswap.bench.ports import free_port
from ovswap.store.files import folder_bytes

MODEL = "Example/model"
T5 = {"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
WEIGHTS = (".safetensors", ".bin", ".onnx", ".xml")
NO_CONVERTER = """
from ovswap.store import conversion
conversion.converter_environment = None
"""
FAULTY_CONVERTER = """
import os, signal, sys
if "ovswap.programs.convert" in sys.orig_argv:
    if "--check" not in sys.orig_argv:
        os.mkdir(sys.orig_argv[-1])
        with open(f"{sys.orig_argv[-1]}/openvino_model.bin", "wb") as made:
            made.write(bytes(2 << 20))
        FAULT
    os._exit(0)
"""


@pytest.fixture
def hub(home):
    with local_hub({MODEL: home / "origin"}, home / "hf") as hub:

        def publish(files):
            for name, content in files.items():
                (file := home / "origin" / name).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(json.dumps(content).encode() if content else bytes(2 << 20))

        def refusal(*arguments, **environment):
            result = run_ovswap(home, *arguments, **hub.environment, **environment)
            assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
            return result.stderr.splitlines()[-1]

        hub.publish, hub.refusal = publish, refusal
        yield hub


def assert_nothing_is_left(home):
    assert listed(home) == [] and folder_bytes(home / "models") < 300 << 10


def assert_no_weights_came(hub):
    assert not [path for _, path, _ in hub.requests if path.endswith(WEIGHTS)]


@pytest.mark.parametrize(
    "command",
    [
        ["pull", MODEL],
        ["pull", MODEL, "--task", "text"],
        ["serve", MODEL],
        ["run", MODEL, "Hello"],
        ["--pull", "--source_model", MODEL, "--task", "text_generation"],
    ],
    ids=" ".join,
)
def test_each_command_refuses_before_the_weights_and_the_converter(hub, home, command):
    hub.publish({"config.json": T5, "model.safetensors": None})
    places = {"OVSWAP_LISTEN": f"127.0.0.1:{free_port()}"}
    places["OVMS_MODEL_REPOSITORY_PATH"] = str(home / "models")
    said = hub.refusal(*command, **places, **injected(home, NO_CONVERTER))
    assert said.startswith(f"ovswap: {MODEL} is an encoder-decoder") and "chat model" in said
    assert_no_weights_came(hub), assert_nothing_is_left(home)


def test_a_server_gives_the_cause_to_whoever_pulls_or_asks(hub, home, serve):
    hub.publish({"config.json": T5, "model.safetensors": None})
    server = serve(config={"models": {"a": {"source": MODEL}}}, environment=hub.environment)
    asked = server.http.post("/v1/completions", json={"model": "a", "prompt": "Hi"})
    as_ollama = server.http.post("/api/pull", json={"model": MODEL, "stream": False})
    for said in asked.text, as_ollama.text, pull_through(server, model=MODEL)["step"]:
        assert f"{MODEL} is an encoder-decoder" in said
    assert_no_weights_came(hub)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a/model.xml": None, "b/model.xml": None}, "holds 2 models (a/model.xml, b/model.xml)"),
        ({"a/one.onnx": None, "b/two.onnx": None}, "holds 2 models (a/one.onnx, b/two.onnx)"),
        ({"config.json": LLAMA, "tf_model.h5": None}, "no safetensors or PyTorch weights"),
        ({"model.safetensors": None}, "no config.json"),
        ({"adapter_config.json": {"peft_type": "IA3"}, "adapter_model.safetensors": None}, "IA3"),
        ({"config.json": [1], "model.safetensors": None}, "config.json should hold a JSON object"),
        (
            {"config.json": T5, "openvino_encoder_model.xml": None},
            "is an encoder-decoder",
        ),
        (
            {"config.json": LLAMA, "openvino_model.xml": None, "openvino_model.bin": None},
            "has no tokenizer.json",
        ),
    ],
)
def test_a_repository_is_refused_from_its_list_of_files(hub, home, files, cause):
    hub.publish(files)
    said = hub.refusal("pull", MODEL)
    assert cause in said and ".unfinished" not in said
    assert_no_weights_came(hub), assert_nothing_is_left(home)


def test_the_line_about_size_names_the_task_and_its_route(hub, home, tiny_chat):
    linked_copy(tiny_chat, home / "origin")
    first = run_ovswap(home, "pull", MODEL, **hub.environment).stderr.splitlines()[0]
    assert "to download" in first and first.endswith("the text task, at /v1/chat/completions")
    fetched = [path for method, path, _ in hub.requests if method == "GET"]
    assert len(fetched) == len(set(fetched))


def test_a_draft_needs_no_tokenizer_but_must_generate_text(hub, home, serve, tiny_chat):
    hub.publish({"config.json": {"architectures": ["BertForMaskedLM"]}, "model.safetensors": None})
    hub.folders["Example/bare"] = linked_copy(tiny_chat, home / "bare")
    (home / "bare/tokenizer.json").unlink()
    drafts = {"good": "Example/bare", "bad": MODEL}
    models = {name: {"path": tiny_chat, "draftModel": draft} for name, draft in drafts.items()}
    server = serve(config={"models": models}, environment=hub.environment)
    assert listed(home) == ["Example/bare"] and "cannot serve the text task" in server.log


def test_one_names_task_does_not_bind_another_with_the_same_source(hub, home, serve, tiny_chat):
    (linked_copy(tiny_chat, home / "origin") / "ovswap.json").unlink()
    models = {"raw": {"source": MODEL, "task": "tensors"}, "chat": {"source": MODEL}}
    served = serve(config={"models": models}, environment=hub.environment).models()
    assert (served["raw"]["task"], served["chat"]["task"]) == ("tensors", "text")


def test_a_weight_format_that_an_embedder_cannot_have_is_refused_before_the_weights(hub, home):
    t5 = {"architectures": ["T5EncoderModel"], "model_type": "t5"}
    files = {"config.json": t5, "modules.json": modules("Transformer", "Pooling", "Dense")}
    hub.publish(files | {"model.safetensors": None, "2_Dense/model.safetensors": None})
    assert "use the weight format fp16" in hub.refusal("pull", MODEL, "--weight-format", "int8")
    assert_no_weights_came(hub), assert_nothing_is_left(home)


def test_a_voice_keeps_its_download_after_a_fault_and_a_mistake(hub, home):
    voice = {"solo.onnx": None, "solo.onnx.json": {"audio": {}}, "MODEL_CARD": None}
    hub.publish(voice)
    hub.sizes["solo.onnx"] = (home / "origin/solo.onnx").stat().st_size
    (home / "origin/solo.onnx").unlink()
    for task in "tensors", "text":
        assert "2 MiB is kept for the next pull" in hub.refusal("pull", MODEL, "--task", task)


def test_a_type_with_no_exporter_is_refused_before_the_weights(hub, home):
    hub.publish({"config.json": LLAMA | {"model_type": "novel"}, "model.safetensors": None})
    assert "no exporter for the model type novel" in hub.refusal("pull", MODEL)
    assert_no_weights_came(hub), assert_nothing_is_left(home)


@pytest.mark.long
def test_a_failed_conversion_gives_its_exception_and_keeps_only_a_log(hub, home):
    source = shutil.copytree(int4_decoder().parent / "source", home / "origin")
    (source / "model.safetensors").write_bytes(b"\xff" * (2 << 20))
    cause, _, log = hub.refusal("pull", MODEL).partition(" (log: ")
    assert cause.startswith(f"ovswap: {MODEL} cannot be converted: SafetensorError")
    with open(log.removesuffix(")"), encoding="utf-8") as content:
        assert "Traceback" in content.read() and len(cause) < 200
    assert_nothing_is_left(home)


@pytest.mark.long
def test_a_head_that_the_weights_lack_is_not_made_up(home):
    library = transformers()
    config = library.BertConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    library.BertModel(config).save_pretrained(home / "bert")
    assert "no trained head" in run_ovswap(home, "pull", home / "bert", "--task", "rerank").stderr


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL; it probably ran out of memory"),
        ("pass", f"{MODEL} has no openvino_model.xml"),
    ],
    ids=["killed", "unusable"],
)
def test_a_conversion_that_ends_badly_leaves_nothing(hub, home, fault, cause):
    hub.publish({"config.json": LLAMA, "model.safetensors": None})
    environment = injected(home, FAULTY_CONVERTER.replace("FAULT", fault))
    assert cause in hub.refusal("pull", MODEL, **environment)
    assert_nothing_is_left(home)


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files as POSIX does")
def test_a_download_that_finds_no_room_leaves_nothing(hub, home):
    hub.publish({"model.onnx": None})
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 19, 3 << 19))"
    assert "File too large" in hub.refusal("pull", MODEL, **injected(home, limit))
    assert_nothing_is_left(home)


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_an_interrupted_download_is_kept_and_says_so(hub, home, small):
    hub.folders[MODEL] = small  # Large enough for the hub to pause in its weights.
    hub.flowing.clear()
    # A test run that a shell put in the background ignores SIGINT, and so would its children.
    heeding = injected(home, "from signal import *; signal(SIGINT, default_int_handler)")
    with start_pull(home, MODEL, stderr=subprocess.PIPE, **heeding, **hub.environment) as pull:
        eventually(lambda: folder_bytes(home / "models") > 30 << 20)
        pull.send_signal(signal.SIGINT)
        interrupted = pull.communicate()[1].decode()
    mistyped = hub.refusal("pull", MODEL, "--task", "speech")
    hub.outages["HEAD"] = [403]
    for said in interrupted, mistyped, hub.refusal("pull", MODEL):
        assert "MiB is kept for the next pull" in said and f"ovswap rm {MODEL}" in said
    assert folder_bytes(home / "models") > 30 << 20
    run_ovswap(home, "rm", MODEL)
    assert_nothing_is_left(home)
