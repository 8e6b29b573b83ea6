"""What KServe's routes do with a text model's settings, and with a request's."""

import grpc
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import models
from support.clients import triton_grpc
from support.precision import EXACT
from support.server import Server, ask, eventually

PROMPT = "1, 2, 3, 4,"
MAX_TOKENS = 140


@pytest.fixture(scope="module")
def server(tiny_chat):
    with models.scratch_folder() as home:
        version = models.linked_copy(tiny_chat, home / "beside/1")
        for file in *version.glob("*token*"), *version.glob("chat_template.*"):
            file.rename(version.with_name(file.name))
        entries = {
            "chat": {"path": tiny_chat, "maxTokens": MAX_TOKENS, "properties": EXACT},
            "beside": {"path": "beside", "properties": EXACT},
        }
        flags = "--grpc-listen", "127.0.0.1:{grpc_port}"
        with Server(home, *flags, config={"models": entries}) as server:
            yield server


def post(server, instances, model="chat", **body):
    return server.http.post(f"/v1/models/{model}:predict", json={"instances": instances, **body})


def predict(server, instances, model="chat", **body):
    reply = post(server, instances, model, **body)
    assert reply.status_code == 200, reply.text
    return [each["text"] for each in reply.json()["predictions"]]


def test_a_tokenizer_beside_the_version_folder_is_used(server):
    instances, parameters = [PROMPT, {"messages": ask("Say hello.")}], {"max_tokens": 6}
    expected = predict(server, instances, parameters=parameters)
    assert predict(server, instances, "beside", parameters=parameters) == expected


def complete(server, tokens, **options):
    options = {"max_tokens": tokens, "temperature": 0, **options}
    return server.openai.completions.create(model="chat", prompt=PROMPT, **options)


def test_max_tokens_in_the_config_is_the_default(server):
    predict(server, [PROMPT], parameters={"ignore_eos": True})

    def newest():
        return server.activity()[0]

    eventually(lambda: newest()["stage"] == "done")
    assert newest()["completion_tokens"] == MAX_TOKENS


@pytest.mark.parametrize("form", ["instance", "nested", "max_length", "full", "stop"])
def test_an_instance_overrides_the_requests_parameters(server, form):
    short, usual = complete(server, 3), complete(server, 6).choices[0].text
    text, length = short.choices[0].text, short.usage.total_tokens
    own, shared, expected = {
        "instance": ({"max_new_tokens": 3}, {"max_tokens": 6}, text),
        "nested": ({"parameters": {"max_new_tokens": 3}}, {"max_tokens": 6}, text),
        "max_length": ({"max_length": length}, {"max_length": length + 3}, text),
        "full": ({"return_full_text": True}, {"max_tokens": 6}, PROMPT + usual),
        "stop": ({"stop_sequences": [usual.removeprefix(text)]}, {"max_tokens": 6}, text),
    }[form]
    assert expected != usual
    assert predict(server, [{"text": PROMPT, **own}, PROMPT], parameters=shared) == [
        expected,
        usual,
    ]


def test_every_route_takes_the_same_parameters(server):
    expected = PROMPT + complete(server, 3).choices[0].text
    parameters = {"max_new_tokens": 3, "max_length": 1, "return_full_text": True}
    assert predict(server, [PROMPT], parameters=parameters) == [expected]
    assert predict(server, [PROMPT], **parameters) == [expected]
    body = {"text_input": PROMPT, "parameters": parameters}
    assert server.http.post("/v2/models/chat/generate", json=body).json()["text_output"] == expected


@pytest.mark.parametrize(
    ("instance", "message"),
    [
        ({"text": PROMPT, "max_length": 2}, "max_length is 2, but the prompt has"),
        ({"text": PROMPT, "max_new_tokens": 0}, "max_new_tokens: Input should be greater"),
        ({"text": PROMPT, "max_new_tokens": 141}, "this model's limit is 140"),
        ({"text": PROMPT, "num_return_sequences": 2}, "num_return_sequences: Input should be"),
        ({"text": PROMPT, "no_repeat_ngram_size": 2}, "no_repeat_ngram_size is not supported"),
        ({"messages": ask("Hi"), "return_full_text": True}, "return_full_text needs a text"),
    ],
)
def test_a_parameter_that_cannot_be_honoured_is_refused(server, instance, message):
    reply = post(server, [PROMPT, instance], parameters={"stop": ","})
    assert reply.status_code == 400
    assert reply.json()["error"].startswith("instance 1: ") and message in reply.json()["error"]


def test_only_the_last_message_for_a_request_is_final(server):
    def request(model):
        message = triton_grpc.service_pb2.ModelInferRequest(model_name=model, id=model)
        message.parameters["max_tokens"].int64_param = 4
        message.parameters["return_full_text"].bool_param = True
        message.inputs.add(name="text_input", datatype="BYTES", shape=[2])
        message.inputs[0].contents.bytes_contents.extend([PROMPT.encode()] * 2)
        return message

    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        stub = triton_grpc.service_pb2_grpc.GRPCInferenceServiceStub(channel)
        failure, *pieces = stub.ModelStreamInfer(map(request, ["absent", "chat"]), timeout=120)
    finals = [m.infer_response.parameters["triton_final_response"] for m in (failure, *pieces)]
    assert [each.bool_param for each in finals] == [True, *[False] * (len(pieces) - 1), True]
    assert failure.error_message and failure.infer_response.id == "absent"
    rows = [triton_grpc.InferResult(m.infer_response).as_numpy("text_output") for m in pieces]
    expected = PROMPT + complete(server, 4).choices[0].text
    assert [b"".join(column).decode() for column in np.transpose(rows)] == [expected] * 2


def test_only_failures_count_as_rejected(server):
    def counts():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        names = "ovms_requests_accepted", "ovms_responses", "ovms_requests_rejected"
        return np.array([sum(s.value for s in samples if s.name == name) for name in names])

    before, body = counts(), {"model": "chat", "messages": ask("Hi"), "max_tokens": 1}
    assert server.http.post("/v1/messages/count_tokens", json=body).status_code == 200
    assert server.http.post("/v1/tokenize", json={"model": "chat", "text": "Hi"}).status_code == 200
    assert server.http.post("/v1/messages/count_tokens", json={"model": "chat"}).status_code == 400
    assert (counts() - before).tolist() == [2, 2, 1]
