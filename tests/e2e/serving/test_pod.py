"""The container's own command line and environment, on a chat model and an embedder."""

import copy
import functools
import json
import operator
import queue
import re
import signal
from pathlib import Path

import jsonschema
import kubernetes
import numpy as np
import openvino_genai
import pytest
from ruamel.yaml import YAML
from support import models
from support.clients import kserve, triton_grpc, triton_http
from support.precision import EXACT
from support.server import Server, ask, eventually, needs_signals

from ovswap.app.server import DRAIN_SECONDS

ROOT = Path(__file__).parents[3]
RUNTIME, SERVICE = (
    YAML(typ="safe").load(ROOT / f"deploy/{name}.yaml")
    for name in ("serving-runtime", "inference-service")
)
(CONTAINER,) = RUNTIME["spec"]["containers"]
PROMPTS = ["The capital of France is", "One, two, three,", "def add(a, b):"]


def without_tokenizer_ir(folder, target):
    models.linked_copy(folder, target)
    for file in target.glob("openvino_*tokenizer.*"):
        file.unlink()
    return target


@pytest.fixture(scope="module")
def pod(small):
    with models.scratch_folder() as home:
        folder = without_tokenizer_ir(small, home / "mnt/models/1")
        before = sorted(folder.iterdir())
        folder.chmod(0o555)
        dockerfile = (ROOT / "Dockerfile").read_text()
        entry, command = map(json.loads, re.findall(r"(?m)^(?:ENTRYPOINT|CMD) (.*)", dockerfile))
        assert entry == ["tini", "--", "ovswap"] and command == CONTAINER["args"]
        environment = dict(re.findall(r"(?m)^ENV (OVSWAP_\w*LISTEN)=(.*)", dockerfile))
        assert environment == {"OVSWAP_LISTEN": ":8080", "OVSWAP_GRPC_LISTEN": ":8081"}
        environment = {"OVSWAP_GRPC_LISTEN": "127.0.0.1:{grpc_port}"}  # Free ports, and loopback.
        for each in CONTAINER["env"]:
            environment[each["name"]] = each["value"].replace("{{.Name}}", "chat")
        arguments = [re.sub("^/", lambda _: f"{home}/", each) for each in command]
        with Server(home, *arguments, environment=environment) as server:
            yield server
        assert sorted(folder.iterdir()) == before
        folder.chmod(0o755)


@pytest.fixture(scope="module")
def expected(small):
    # With the plugin's rounding, the first prompt's near tie falls as the CPU has it.
    pipeline = openvino_genai.LLMPipeline(str(small), "CPU", **EXACT)
    return [pipeline.generate(p, max_new_tokens=6, apply_chat_template=False) for p in PROMPTS]


def predict(pod, instances, model="chat", **parameters):
    body = {"instances": instances, "parameters": parameters}
    return pod.http.post(f"/v1/models/{model}:predict", json=body)


def test_probes_and_listings_satisfy_both_kinds_of_client(pod):
    for probe in "startupProbe", "livenessProbe", "readinessProbe":
        assert pod.http.get(CONTAINER[probe]["httpGet"]["path"]).status_code == 200
    assert pod.http.get("/").json() == {"status": "alive"}
    assert pod.http.get("/v1/models").json()["models"] == ["chat"]
    assert pod.http.get("/v1/models/chat").json().items() >= {"name": "chat", "ready": True}.items()
    assert pod.http.get("/v2/models/chat").json()["inputs"][0]["name"] == "text_input"
    client = pod.openai.with_options(base_url=f"{pod.url}/openai/v1")
    assert [model.id for model in client.models.list()] == ["chat"]
    reply = client.chat.completions.create(
        model="chat",
        messages=ask("Yes or no?"),
        max_tokens=20,
        temperature=0,
        response_format={"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}},
    )
    assert json.loads(reply.choices[0].message.content) in (True, False)


def test_predict_continues_every_instance_in_order(pod, expected):
    instances = [*({"text": prompt} for prompt in PROMPTS), {"messages": ask("Say hello.")}]
    predictions = predict(pod, instances, max_new_tokens=6).json()["predictions"]
    assert predictions == [{"text": text} for text in (*expected, pod.say("chat", max_tokens=6))]
    (endless,) = predict(pod, [{"text": "1, 2, 3, 4,"}]).json()["predictions"]
    reply = pod.openai.completions.create(
        model="chat", prompt="1, 2, 3, 4,", max_tokens=128, temperature=0
    )
    assert (endless["text"], "length") == (reply.choices[0].text, reply.choices[0].finish_reason)
    sampled = predict(pod, [PROMPTS[0]] * 4, temperature=2, max_tokens=6).json()["predictions"]
    assert len({each["text"] for each in sampled}) > 1
    refusal = predict(pod, [{"text": "Hi"}, {"txet": "Hi"}])
    assert refusal.status_code == 400 and "instance 1: 'text' is missing" in refusal.json()["error"]


def test_text_input_gives_text_output(pod, expected):
    body = {"text_input": PROMPTS[0], "parameters": {"max_tokens": 6}, "id": "x"}
    assert pod.http.post("/v2/models/chat/generate", json=body).json() == {
        "model_name": "chat",
        "model_version": "1",
        "id": "x",
        "text_output": expected[0],
    }
    lines = pod.http.post("/v2/models/chat/versions/1/generate_stream", json=body).text.split(
        "\n\n"
    )
    pieces = [json.loads(line.removeprefix("data: "))["text_output"] for line in lines if line]
    # Speculation can put every token after the first into one piece.
    assert len(pieces) > 1 and "".join(pieces) == expected[0]

    for library, port in (triton_http, pod.port), (triton_grpc, pod.grpc_port):
        tensor = library.InferInput("text_input", [3], "BYTES")
        tensor.set_data_from_numpy(np.array(PROMPTS, object))
        with library.InferenceServerClient(f"127.0.0.1:{port}") as client:
            reply = client.infer("chat", [tensor], parameters={"max_tokens": 6})
            assert [each.decode() for each in reply.as_numpy("text_output")] == expected
    with triton_grpc.InferenceServerClient(f"127.0.0.1:{pod.grpc_port}") as client:
        results = queue.SimpleQueue()
        client.start_stream(lambda result, error: results.put(error or result))
        client.async_stream_infer("absent", [tensor])
        assert "there is no model 'absent'" in str(results.get(timeout=60))
        client.async_stream_infer("chat", [tensor], parameters={"max_tokens": 6})
        client.stop_stream()
        rows = [results.get().as_numpy("text_output") for _ in range(results.qsize())]
    assert [b"".join(column).decode() for column in zip(*rows, strict=True)] == expected


@needs_signals
def test_sigterm_drains_http_and_grpc(pod):
    tensor = triton_grpc.InferInput("text_input", [1], "BYTES")
    tensor.set_data_from_numpy(np.array(["1, 2, 3,"], object))
    results = queue.SimpleQueue()
    with triton_grpc.InferenceServerClient(f"127.0.0.1:{pod.grpc_port}") as client:
        client.async_infer(
            "chat",
            [tensor],
            lambda result, error: results.put(error or result),
            parameters={"max_tokens": 120, "ignore_eos": True},
        )
        stream = pod.long_stream("chat", 60)
        eventually(lambda: pod.models()["chat"]["running"] == 2)
        pod.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert results.get(timeout=60).as_numpy("text_output")[0].startswith(b" 4, 5")
    assert pod.process.wait(30) == 0


def test_an_embedder_with_no_tokenizer_ir_answers_predict_and_infer(serve, home):
    embedder = models.pulled(models.EMBEDDER)
    without_tokenizer_ir(embedder, home / "models/bare/3")
    models.linked_copy(embedder, home / "models/whole")
    server = serve("serve", home / "models")
    expected = [
        e.embedding for e in server.openai.embeddings.create(model="whole", input=PROMPTS).data
    ]
    predictions = predict(server, [{"text": text} for text in PROMPTS], "bare").json()[
        "predictions"
    ]
    assert np.allclose(predictions, expected, atol=1e-5)
    server.change("unload", "bare")
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [3], "data": PROMPTS}
    (output,) = server.http.post("/v2/models/bare/infer", json={"inputs": [tensor]}).json()[
        "outputs"
    ]
    assert np.allclose(np.reshape(output["data"], output["shape"]), expected, atol=1e-5)
    assert not list(home.rglob("compiled/*/*/openvino_tokenizer.xml"))  # It reads tokenizer.json.


def test_the_grace_period_is_set_as_knative_allows_and_outlasts_the_drain():
    predictor = SERVICE["spec"]["predictor"]
    assert "terminationGracePeriodSeconds" not in predictor
    assert predictor["timeout"] > DRAIN_SECONDS


@functools.cache
def schema_of(type_name):
    """From the classes that KServe generates from its definitions, with no unknown keys."""
    if match := re.fullmatch(r"list\[(.+)\]", type_name, re.IGNORECASE):
        return {"type": "array", "items": schema_of(match[1])}
    if match := re.fullmatch(r"dict[(\[]str, (.+)[)\]]", type_name, re.IGNORECASE):
        return {"type": "object", "additionalProperties": schema_of(match[1])}
    if type_name in (plain := {"str": "string", "int": "integer", "bool": "boolean"}):
        return {"type": plain[type_name]}
    model = getattr(kserve.models, type_name, None) or getattr(kubernetes.client, type_name, None)
    if not hasattr(model, "openapi_types") or type_name.endswith("Status"):
        return {}
    fields = {model.attribute_map[key]: schema_of(t) for key, t in model.openapi_types.items()}
    return {"type": "object", "properties": fields, "additionalProperties": False}


@pytest.mark.parametrize(
    ("manifest", "kind", "path"),
    [
        (RUNTIME, "V1alpha1ClusterServingRuntime", ("containers", 0, "readinessProbe")),
        (SERVICE, "V1beta1InferenceService", ("predictor", "model")),
    ],
)
def test_the_manifests_fit_kserves_schemas(manifest, kind, path):
    validator = jsonschema.Draft202012Validator(schema_of(kind))
    validator.validate(manifest)
    misspelt = copy.deepcopy(manifest)
    functools.reduce(operator.getitem, path, misspelt["spec"])["timeoutSecond"] = 1
    with pytest.raises(jsonschema.ValidationError):
        validator.validate(misspelt)
