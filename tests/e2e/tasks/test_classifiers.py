"""Real classifiers of texts, tokens and images, beside transformers' pipelines."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
import torch
import tritonclient.grpc
import tritonclient.http
from PIL import Image
from support.classifier_inputs import NEWS, OPINIONS, encoded, photograph, pictures
from support.models import (
    ENTITY_FINDER,
    PICTURE_CLASSIFIER,
    SENTIMENT,
    linked_copy,
    pulled,
    scratch_folder,
    transformers,
)
from support.server import ONLY_ON_REQUEST, Server, needs_parking

pytestmark = pytest.mark.starts_first

TOLERANCE = 0.02
LONG = "A fine day. " * 200
SOME = [pytest.param(5, id="some"), pytest.param(1, id="all", marks=pytest.mark.long)]
PALACE = encoded(photograph("china"), "JPEG")


def edited(source, folder, **changes):
    file = linked_copy(pulled(source), folder) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes), encoding="utf-8")
    return folder


def regraphed(folder, change):
    """The sentiment model with another graph, under a name that no export of optimum's has."""
    linked_copy(pulled(SENTIMENT), folder)
    for file in folder.glob("openvino*"):
        file.unlink()
    change(graph := ov.Core().read_model(pulled(SENTIMENT) / "openvino_model.xml"))
    ov.save_model(graph, folder / "model.xml")
    return folder


def drop_mask(graph):
    mask = graph.input("attention_mask").get_node()
    ones = ops.broadcast(np.array(1, np.int64), ops.shape_of(graph.input("input_ids")))
    mask.output(0).replace(ones.output(0))
    graph.remove_parameter(mask)


@pytest.fixture(scope="module", autouse=True)
def one_thread_for_torch():
    """Its threads spin while they wait for each other, which is slow beside another test."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def server():
    with scratch_folder() as home:
        paths = {
            "sentiment": pulled(SENTIMENT),
            "entities": pulled(ENTITY_FINDER),
            "pictures": pulled(PICTURE_CLASSIFIER),
            "multi": edited(SENTIMENT, home / "multi", problem_type="multi_label_classification"),
            "mislabelled": edited(SENTIMENT, home / "three", id2label=dict(enumerate("abc"))),
            "fixed": regraphed(
                home / "fixed",
                lambda graph: graph.reshape(dict.fromkeys(graph.inputs, ov.PartialShape([2, 16]))),
            ),
            "maskless": regraphed(home / "maskless", drop_mask),
        }
        models = {name: {"path": path} for name, path in paths.items()}
        models["shaped"] = {"path": paths["pictures"], "shape": "(1,3,224,224)"}
        models["every"] = {"base": "sentiment", "defaults": {"top_k": None}}
        models["logits"] = {"base": "sentiment", "defaults": {"top_k": 1, "softmax": False}}
        config = {"models": models, **ONLY_ON_REQUEST}
        with Server(home, "--grpc-listen", "127.0.0.1:{grpc_port}", config=config) as server:
            yield server


def b64(content):
    return {"b64": base64.b64encode(content).decode()}


def post(server, model, instances, **parameters):
    body = {"instances": instances, "parameters": parameters}
    return server.http.post(f"/v1/models/{model}:predict", json=body)


def predict(server, model, instances, **parameters):
    reply = post(server, model, instances, **parameters)
    assert reply.status_code == 200, reply.text
    return reply.json()["predictions"]


def refusal(server, model, instances, **parameters):
    reply = post(server, model, instances, **parameters)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]


def assert_agree(ours, theirs):
    """`theirs` has each input's labels, best first. A near tie may go either way."""
    for own, ranked in zip(ours, theirs, strict=True):
        scores = {each["label"]: each["score"] for each in ranked}
        assert own["score"] == pytest.approx(scores[own["label"]], abs=TOLERANCE)
        assert ranked[0]["score"] - scores[own["label"]] < TOLERANCE / 10


@pytest.fixture(scope="module")
def sentiment():
    return transformers().pipeline("text-classification", SENTIMENT, top_k=None)


def test_texts_get_the_pipelines_labels(server, sentiment):
    assert_agree(predict(server, "sentiment", OPINIONS), sentiment(OPINIONS))
    pair = {"text": "The start is dull.", "text_pair": "The end is superb."}
    assert_agree(predict(server, "sentiment", [pair, list(pair.values())]), sentiment([pair] * 2))


def test_a_long_text_is_cut_only_if_that_is_asked_for(server, sentiment):
    assert "input 1 has 802 tokens, but sentiment reads 512" in refusal(
        server, "sentiment", ["Good.", LONG]
    )
    inputs = [LONG + "Awful. " * 300, {"text": LONG, "text_pair": "It is awful. " * 40}]
    ours = predict(server, "sentiment", inputs, truncation=True)
    assert_agree(ours, sentiment(inputs, truncation=True))
    text = "Lovely, but in the end a dreadful bore."
    ours = predict(server, "sentiment", [text], truncate_prompt_tokens=3)
    assert_agree(ours, sentiment([text], truncation=True, max_length=3))
    assert predict(server, "sentiment", [text], truncation=True, max_length=3) == ours
    from_the_left = {"truncate_prompt_tokens": 5, "truncation_side": "left"}
    assert_agree(
        predict(server, "sentiment", [text], **from_the_left), sentiment(["dreadful bore."])
    )
    (found,) = predict(server, "entities", ["From Oslo we went to Lima."], **from_the_left)
    assert [(each["word"], each["start"]) for each in found] == [("Lima", 21)]


def test_a_multi_label_model_gets_a_sigmoid(server, sentiment):
    theirs = sentiment(OPINIONS[:5], function_to_apply="sigmoid")
    ours = predict(server, "multi", OPINIONS[:5], top_k=None)
    for own, expected in zip(ours, theirs, strict=True):
        assert own["labels"] == [pytest.approx(each, abs=1e-3) for each in expected]
    assert any(abs(sum(each["score"] for each in own["labels"]) - 1) > 0.005 for own in ours)


def test_defaults_apply_unless_the_request_overrules_them(server, sentiment):
    def labels(model, **parameters):
        return predict(server, model, ["So-so."], **parameters)[0]["labels"]

    def expected(**parameters):
        return [pytest.approx(each, abs=1e-3) for each in sentiment(["So-so."], **parameters)[0]]

    assert labels("every") == expected()
    assert labels("every", top_k=1) == expected()[:1]
    assert labels("logits") == expected(function_to_apply="none")[:1]
    assert labels("logits", top_k=None, function_to_apply="softmax") == expected()


@pytest.mark.parametrize("step", SOME)
def test_entities_are_the_pipelines(server, step):
    pipeline, texts = transformers().pipeline("token-classification", ENTITY_FINDER), NEWS[::step]
    for strategy in "simple", "none", "first", "max":
        asked = {} if strategy == "simple" else {"aggregation_strategy": strategy}
        ours = predict(server, "entities", texts, **asked)
        theirs = pipeline(texts, aggregation_strategy=strategy)
        for text, own, expected in zip(texts, ours, theirs, strict=True):
            assert [(each["label"], each["start"], each["end"]) for each in own] == [
                (each.get("entity_group") or each["entity"], each["start"], each["end"])
                for each in expected
            ], (strategy, text)
            scores = [each["score"] for each in expected]
            assert [each["score"] for each in own] == pytest.approx(scores, abs=TOLERANCE)
            assert all(text[each["start"] : each["end"]] == each["word"] for each in own)


@pytest.mark.parametrize("step", SOME)
def test_images_get_the_pipelines_labels(server, step):
    files = pictures()[1 % step :: step]
    pipeline = transformers().pipeline("image-classification", PICTURE_CLASSIFIER)
    theirs = pipeline([Image.open(io.BytesIO(each)) for each in files])
    assert_agree(predict(server, "pictures", list(map(b64, files))), theirs)


def test_an_image_can_come_in_any_usual_form(server):
    text = b64(PALACE)["b64"]
    forms = [{"b64": text}, text, {"image_bytes": {"b64": text}}, f"data:image/jpeg;base64,{text}"]
    forms += [base64.encodebytes(PALACE).decode(), base64.urlsafe_b64encode(PALACE).decode()]
    first, *others = predict(server, "pictures", forms)
    assert first["label"] == "palace"
    assert all(each == pytest.approx(first, abs=1e-4) for each in others)
    columns = {"inputs": {"pixel_values": [{"b64": text}] * 2}}
    reply = server.http.post("/v1/models/shaped:predict", json=columns).json()
    assert reply == {"outputs": [pytest.approx(first, abs=1e-4)] * 2}


@pytest.mark.parametrize("path", ["/classify", "/v1/classify"])
def test_classify_has_vllms_form(server, path):
    def classify(model, given):
        return server.http.post(path, json={"model": model, "input": given}).json()

    reply = classify("sentiment", ["I love it.", "I hate it."])
    assert [(each["index"], each["label"], each["num_classes"]) for each in reply["data"]] == [
        (0, "POSITIVE", 2),
        (1, "NEGATIVE", 2),
    ]
    assert reply["data"][0]["probs"] == pytest.approx([0, 1], abs=0.01)
    assert reply["usage"]["prompt_tokens"] == 12 and reply["id"].startswith("classify-")
    (picture,) = classify("pictures", b64(PALACE))["data"]
    assert (picture["label"], picture["num_classes"]) == ("palace", 1000)
    (found,) = classify("entities", "She lives in Lisbon.")["data"]
    assert [(each["label"], each["word"]) for each in found["entities"]] == [("LOC", "Lisbon")]
    assert "input 0 is empty" in classify("sentiment", "")["error"]["message"]


@pytest.mark.parametrize("library", [tritonclient.http, tritonclient.grpc])
def test_v2_takes_texts_images_and_raw_tensors(server, library):
    port = server.port if library is tritonclient.http else server.grpc_port
    client = library.InferenceServerClient(f"127.0.0.1:{port}")

    def infer(model, **arrays):
        inputs = []
        for name, array in arrays.items():
            datatype = "BYTES" if array.dtype == object else "INT64"
            inputs.append(library.InferInput(name, list(array.shape), datatype))
            inputs[-1].set_data_from_numpy(array)
        return client.infer(model, inputs)

    result = infer("sentiment", text_input=np.array(["Superb", "Dreadful"], object))
    assert result.as_numpy("label").tolist() == [b"POSITIVE", b"NEGATIVE"]
    assert result.as_numpy("score").tolist() == result.as_numpy("probs").max(1).tolist()
    ids = np.array([transformers().AutoTokenizer.from_pretrained(SENTIMENT).encode("Superb")])
    (logits,) = infer("sentiment", input_ids=ids, attention_mask=ids * 0 + 1).as_numpy("logits")
    assert np.exp(logits) / np.exp(logits).sum() == pytest.approx(
        result.as_numpy("probs")[0], abs=1e-4
    )
    assert infer("pictures", image=np.array([PALACE], object)).as_numpy("label") == [b"palace"]
    (found,) = infer("entities", text=np.array(["In Oslo"], object)).as_numpy("entities")
    assert json.loads(found)[0]["word"] == "Oslo"
    client.close()


def test_raw_tensors_and_their_metadata_are_as_for_any_tensor_model(server):
    metadata = server.http.get("/v2/models/fixed").json()
    assert [each["name"] for each in metadata["inputs"]] == ["input_ids", "attention_mask"]
    (logits,) = predict(server, "sentiment", [{"input_ids": [101, 102], "attention_mask": [1, 1]}])
    assert np.shape(logits) == (2,)
    assert np.shape(predict(server, "pictures", np.zeros((1, 3, 224, 224)).tolist())) == (1, 1000)


@pytest.mark.parametrize("model", ["fixed", "maskless"])
def test_a_graph_that_cannot_take_any_batch_gives_the_same_scores(server, model):
    texts = ["meh", "It is neither good nor bad, I suppose.", "So-so."]
    expected = predict(server, "sentiment", texts)
    assert predict(server, model, texts) == [pytest.approx(each, abs=1e-3) for each in expected]


def test_only_a_classifier_of_texts_has_tokens(server):
    def tokenize(model):
        return server.http.post("/v1/tokenize", json={"model": model, "text": "Good"})

    assert tokenize("sentiment").json()["tokens"] == [101, 2204, 102]
    assert tokenize("pictures").status_code == 400 and "no text" in tokenize("pictures").text


def test_bad_input_is_refused_without_a_load(server):
    for model in "sentiment", "entities", "pictures":
        server.change("unload", model)
    for model, instances, cause in [
        ("sentiment", ["Fine.", " \n"], "input 1 is empty"),
        ("sentiment", ["\0"], "input 0 has nothing that sentiment can read"),
        ("sentiment", [b64(PALACE)], "the model reads texts"),
        ("sentiment", [{"text": ["Good.", "Bad."]}], "input 0 should be a string"),
        ("sentiment", [], "there are 0 inputs"),
        ("sentiment", ["a"] * 10_001, "send from 1 to 10000"),
        ("entities", [LONG], "reads 512"),
        ("entities", [["a", "b"]], "not in a pair"),
        ("pictures", ["A cat, please"], "the model reads images"),
        ("pictures", [b64(PALACE), b64(b"no image")], "input 1: an image is not one of"),
        ("pictures", [b64(encoded(Image.new("1", (60_000, 2))))], "at most 100 times"),
    ]:
        assert cause in refusal(server, model, instances)
    assert "aggregation_strategy" in refusal(server, "entities", ["a"], aggregation_strategy="?")
    assert "candidate_labels" in refusal(server, "sentiment", ["a"], candidate_labels=["b", "c"])
    reply = server.http.post("/v1/rerank", json={"model": "sentiment", "query": "a"})
    assert reply.status_code == 400 and "it can classify, at /v1/classify" in reply.text
    assert {server.states()[model] for model in ("sentiment", "entities", "pictures")} == {"cold"}


def test_what_only_the_worker_can_find_fails_only_its_own_request(server):
    requests = [[b64(PALACE)], [b64(PALACE), b64(PALACE[:3000])]] * 3
    with ThreadPoolExecutor(len(requests)) as clients:
        replies = list(clients.map(lambda each: post(server, "pictures", each), requests))
    assert all(each.json()["predictions"][0]["label"] == "palace" for each in replies[::2])
    for each in replies[1::2]:
        assert each.status_code == 400 and "input 1: an image is damaged" in each.text
    assert "the model's graph takes 16" in refusal(server, "fixed", ["Good. " * 20])
    assert "3 labels in its config.json" in post(server, "mislabelled", ["Good."]).text


def test_clients_that_share_a_batch_get_their_own_answers(server):
    alone = [predict(server, "sentiment", [text])[0] for text in OPINIONS[:24]]
    with ThreadPoolExecutor(8) as clients:
        together = clients.map(lambda text: predict(server, "sentiment", [text])[0], OPINIONS[:24])
        assert list(together) == [pytest.approx(each, abs=1e-4) for each in alone]


@needs_parking
def test_they_park_and_wake(server):
    """A long text makes the plugin copy the weights again, which the spill must have room for."""
    inputs = {"sentiment": "Lovely. " * 250, "entities": "In Lima.", "pictures": b64(PALACE)}
    for model, instance in inputs.items():
        server.change("unload", model)
        before = predict(server, model, [instance])
        assert server.change("park", model)["state"] == "parked"
        assert predict(server, model, [instance]) == before
