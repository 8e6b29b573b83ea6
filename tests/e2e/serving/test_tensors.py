import asyncio
import base64
import gzip
import io
import json
import queue
import shutil

import ml_dtypes
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
import tokenizers
from PIL import Image
from support import models, tensor_models
from support.clients import kserve, triton_grpc, triton_http
from support.precision import IN_F32
from support.server import Server
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

T = ov.Type
DATATYPES = {
    "BOOL": (T.boolean, np.bool_),
    **{f"UINT{n}": (getattr(T, f"u{n}"), f"uint{n}") for n in (8, 16, 32, 64)},
    **{f"INT{n}": (getattr(T, f"i{n}"), f"int{n}") for n in (8, 16, 32, 64)},
    **{f"FP{n}": (getattr(T, f"f{n}"), f"float{n}") for n in (16, 32, 64)},
    "BF16": (T.bf16, ml_dtypes.bfloat16),
    "BYTES": (T.string, object),
}
IMAGE = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)


@pytest.fixture(scope="module")
def server():
    with models.scratch_folder() as home:
        a, b = (ops.parameter([-1, 2], np.int32, name=name) for name in "ab")
        tensor_models.save(home / "pair/1", [a, b], {"sum": a + b, "difference": a - b})
        tensor_models.copier(home / "copy/1", {name: row[0] for name, row in DATATYPES.items()})
        shutil.copytree(home / "pair", home / "renamed")
        mapping = {"inputs": {"a": "left"}, "outputs": {"sum": "total"}}
        (home / "renamed/1/mapping_config.json").write_text(json.dumps(mapping), "utf-8-sig")
        tensor_models.adder(home / "fixed/1", 1, (1, 2))
        tensor_models.counter(home / "counter/1")
        resnet = str(tensor_models.resnet())
        photos = {"layout": "NHWC:NCHW", "color_format": "RGB:BGR", "mean": "[120,115,100]"}
        # A CPU with bf16 would round pixels one way inside a graph, and another way before it.
        photos["plugin_config"] = IN_F32
        entries = {
            "resnet": {"base_path": resnet, "nireq": 2, "plugin_config": {"NUM_STREAMS": 1}},
            "photos": {"base_path": resnet, **photos, "scale": 58, "batch_size": "1:4"},
            "minilm": {"base_path": str(tensor_models.minilm_onnx())},
            **{name: {"base_path": name} for name in ("pair", "copy", "renamed", "counter")},
            "ranged": {"base_path": "fixed", "shape": {"x": "(1,2:4)"}},
            "any/shape": {"base_path": "fixed", "shape": "auto"},
            "any batch": {"base_path": "fixed", "batch_size": "auto"},
            "misnamed": {"base_path": "fixed", "shape": {"z": "(1,2)"}},
        }
        listing = [{"config": {"name": name, **entry}} for name, entry in entries.items()]
        (home / "config.json").write_text(json.dumps({"model_config_list": listing}))
        flags = "--rest_port {port} --rest_bind_address 127.0.0.1 --port {grpc_port} "
        flags += "--grpc_bind_address 127.0.0.1 --config_path config.json"
        with Server(home, *flags.split(), cwd=home) as server:
            yield server


@pytest.fixture(scope="module")
def direct():
    model = ov.compile_model(tensor_models.resnet() / "1/model.xml", "CPU")
    return lambda image: model(image)[0]


@pytest.fixture(params=["http", "grpc"])
def triton(request, server):
    library = triton_http if request.param == "http" else triton_grpc
    port = server.port if request.param == "http" else server.grpc_port
    with library.InferenceServerClient(f"127.0.0.1:{port}") as client:

        def infer(model, outputs=None, **arrays):
            inputs = [
                library.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(
                    a
                )
                for name, a in arrays.items()
            ]
            wanted = outputs and [library.InferRequestedOutput(name) for name in outputs]
            return client.infer(model, inputs, outputs=wanted, request_id="7")

        client.ask, client.library = infer, library
        yield client


def infer_json(server, model, **inputs):
    tensors = [
        {"name": name, "datatype": datatype, "shape": shape, "data": data}
        for name, (datatype, shape, data) in inputs.items()
    ]
    return server.http.post(f"/v2/models/{model}/infer", json={"inputs": tensors})


def test_triton_clients_get_what_openvino_gives(triton, direct):
    assert triton.is_server_live() and triton.is_server_ready()
    assert triton.is_model_ready("resnet", "1") and not triton.is_model_ready("resnet", "2")
    assert np.allclose(
        triton.ask("resnet", image=IMAGE).as_numpy("logits"), direct(IMAGE), atol=1e-4
    )

    folder = tensor_models.minilm_onnx()
    encoded = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode("A red fox.")
    ids = np.array([encoded.ids[:6]], np.int64)
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    expected = ov.compile_model(folder / "onnx/model.onnx", "CPU")(inputs)[0]
    answer = triton.ask("minilm", **inputs).as_numpy("last_hidden_state")
    assert np.allclose(answer, expected, atol=1e-4)
    with pytest.raises(InferenceServerException, match=r"cannot take \[1, 6\], \[1, 3\]"):
        triton.ask("minilm", **{**inputs, "attention_mask": ids[:, :3] * 0 + 1})
    assert np.array_equal(triton.ask("minilm", **inputs).as_numpy("last_hidden_state"), answer)


def test_metadata_and_the_repository(triton, server):
    as_json = {"as_json": True} if triton.library is triton_grpc else {}
    assert "binary_tensor_data" in triton.get_server_metadata(**as_json)["extensions"]
    triton.unload_model("renamed")
    metadata = triton.get_model_metadata("renamed", **as_json)
    assert server.states()["renamed"] == "cold" and triton.is_model_ready("renamed")
    assert [(t["name"], t["datatype"], list(map(int, t["shape"]))) for t in metadata["inputs"]] == [
        (name, "INT32", [-1, 2]) for name in ("left", "b")
    ]
    assert metadata["versions"] == ["1"] and metadata["outputs"][0]["name"] == "total"
    triton.load_model("renamed")
    assert server.states()["renamed"] == "resident"
    with pytest.raises(InferenceServerException, match="its shape names 'z', but the inputs are x"):
        triton.load_model("misnamed")
    index = triton.get_model_repository_index(**as_json)
    states = {entry["name"]: entry["state"] for entry in (index["models"] if as_json else index)}
    assert (states["pair"], states["misnamed"]) == ("READY", "UNAVAILABLE")
    one = np.ones((1, 2), np.int32)
    reply = triton.ask("renamed", ["total"], left=one, b=one)
    assert reply.as_numpy("total").tolist() == [[2, 2]] and reply.as_numpy("difference") is None
    assert reply.get_response(**as_json)["id"] == "7"


def test_every_datatype_in_binary(triton):
    arrays = {name: np.array([[0, 1, 100]]).astype(row[1]) for name, row in DATATYPES.items()}
    arrays["BYTES"] = np.array([[b"", b"\xff\x00a", "é".encode()]], object)
    reply = triton.ask("copy", **{f"in_{name}": array for name, array in arrays.items()})
    for name, array in arrays.items():
        assert reply.as_numpy(f"out_{name}").tolist() == array.tolist(), name


def test_every_datatype_in_json(server):
    data = {name: [0, 100] for name in DATATYPES}
    data |= {"BOOL": [True, False], "BYTES": ["é", ""], "BF16": [0.5, -3], "FP16": [0.25, 8]}
    inputs = {f"in_{name}": (name, [1, 2], values) for name, values in data.items()}
    outputs = infer_json(server, "copy", **inputs).json()["outputs"]
    assert {each["datatype"]: each["data"] for each in outputs} == data


def test_bytes_keep_their_trailing_nuls(triton, server):
    strings = [b"a\0\0", b"\0", b"", b"\0b"]
    arrays = {f"in_{name}": np.zeros((1, 1), row[1]) for name, row in DATATYPES.items()}
    arrays["in_BYTES"] = np.array(strings, object).reshape(2, 2)
    assert triton.ask("copy", **arrays).as_numpy("out_BYTES").ravel().tolist() == strings
    texts = [each.decode() for each in strings]
    assert copied_as_json(server, BYTES=texts).json()["outputs"][-1]["data"] == texts


def copied_as_json(server, **data):
    data = {name: ["" if name == "BYTES" else 0] for name in DATATYPES} | data
    inputs = {f"in_{name}": (name, [1, len(values)], values) for name, values in data.items()}
    return infer_json(server, "copy", **inputs)


def test_nan_and_infinity_survive_json(server):
    reply = server.http.post("/v1/models/ranged:predict", json={"instances": [[1e39, -1e39, 1]]})
    assert reply.json() == {"predictions": [["Infinity", "-Infinity", 2]]}
    floats = dict.fromkeys(("FP16", "BF16", "FP32"), ("NaN", "Infinity", "-Infinity", 0.5))
    floats["FP64"] = ("NaN", 0.5)  # OpenVINO narrows these to f32, and some CPUs' kernels clamp.
    outputs = copied_as_json(server, **floats).json()["outputs"]
    assert {each["datatype"]: tuple(each["data"]) for each in outputs}.items() >= floats.items()
    for wrong in {"INT32": ["NaN"]}, {"FP32": ["NaN", "1"]}, {"FP32": ["NaN", None]}:
        assert "other than numbers" in copied_as_json(server, **wrong).json()["error"]


def test_a_load_refuses_an_override(triton):
    with pytest.raises(InferenceServerException, match="cannot override a model's config"):
        triton.load_model("pair", config='{"max_batch_size": 1}')


def test_a_load_over_grpc_refuses_files(server):
    with (
        triton_grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client,
        pytest.raises(InferenceServerException, match="config or files"),
    ):
        client.load_model("pair", files={"file:1/model.xml": b"<net/>"})


def test_a_streamed_inference_is_marked_final(server):
    tensor = triton_grpc.InferInput("x", [1, 2], "FP32")
    tensor.set_data_from_numpy(np.zeros((1, 2), np.float32))
    results = queue.SimpleQueue()
    with triton_grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
        client.start_stream(lambda result, error: results.put(error or result))
        client.async_stream_infer("ranged", [tensor], enable_empty_final_response=True)
        result = results.get(timeout=60)
    assert result.as_numpy("y").tolist() == [[1, 1]]
    assert result.get_response().parameters["triton_final_response"].bool_param


def test_state_is_reset_and_a_sequence_cannot_be_continued(server):
    def infer(model, **parameters):
        tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
        body = {"inputs": [tensor], "parameters": parameters}
        return server.http.post(f"/v2/models/{model}/infer", json=body).json()

    assert infer("counter")["outputs"][0]["data"] == [1, 2]
    assert infer("counter", sequence_id=5, sequence_start=True)["outputs"][0]["data"] == [1, 2]
    assert "sequence_id is not supported" in infer("counter", sequence_id=5).get("error", "")
    assert infer("ranged", sequence_id=5)["outputs"][0]["data"] == [2, 3]


def test_kserve_clients(server, direct):
    def request(*, binary):
        tensor = kserve.InferInput("image", list(IMAGE.shape), "FP32")
        tensor.set_data_from_numpy(IMAGE, binary_data=binary)
        return kserve.InferRequest("resnet", [tensor], request_id="mine")

    async def use():
        async with (
            kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v1")) as v1,
            kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as v2,
            kserve.InferenceGRPCClient(f"127.0.0.1:{server.grpc_port}") as grpc,
        ):
            for rest in v1, v2:
                assert await rest.is_server_live(server.url)
                assert await rest.is_model_ready(server.url, "resnet")
            assert await grpc.is_server_ready() and await grpc.is_model_ready("resnet")
            rows = await v1.infer(server.url, {"instances": IMAGE.tolist()}, "resnet")
            assert np.allclose(rows["predictions"], direct(IMAGE), atol=1e-4)
            for binary in True, False:
                for reply in (
                    await v2.infer(server.url, request(binary=binary), "resnet"),
                    await grpc.infer(request(binary=binary)),
                ):
                    assert reply.id == "mine"
                    assert np.allclose(reply.outputs[0].as_numpy(), direct(IMAGE), atol=1e-4)

    asyncio.run(use())


def test_rows_and_columns(server):
    def predict(model, **body):
        return server.http.post(f"/v1/models/{model}:predict", json=body).json()

    rows = [{"a": [5, 6], "b": [1, 2]}, {"a": [0, 0], "b": [1, 1]}]
    assert predict("pair/versions/1", instances=rows)["predictions"] == [
        {"sum": [6, 8], "difference": [4, 4]},
        {"sum": [1, 1], "difference": [-1, -1]},
    ]
    assert predict("pair", inputs={"a": [[5, 6]], "b": [[1, 2]]}) == {
        "outputs": {"sum": [[6, 8]], "difference": [[4, 4]]}
    }
    assert predict("ranged", inputs=[[1, 2, 3]]) == {"outputs": [[2, 3, 4]]}
    assert (
        "instance 1: b is missing" in predict("pair", instances=[rows[0], {"a": [1, 2]}])["error"]
    )
    signature = server.http.get("/v1/models/pair/metadata").json()["metadata"]["signature_def"]
    assert signature["signatureDef"]["serving_default"]["inputs"]["a"]["dtype"] == "DT_INT32"
    packed = gzip.compress(json.dumps({"inputs": [[1, 2]]}).encode())
    reply = server.http.post(
        "/v1/models/ranged:predict", content=packed, headers={"Content-Encoding": "gzip"}
    )
    assert reply.json() == {"outputs": [[2, 3]]}


@pytest.mark.parametrize(
    ("model", "shape", "accepted"),
    [
        ("ranged", [1, 4], True),
        ("ranged", [1, 5], False),
        ("any/shape", [3, 7], True),
        ("any/shape", [1, 2], True),
        ("any/shape", [2], False),
        ("any batch", [5, 2], True),
        ("any batch", [5, 3], False),
    ],
)
def test_shapes_and_batch_sizes(server, model, shape, accepted):
    reply = infer_json(server, model, x=("FP32", shape, np.zeros(shape).tolist()))
    if accepted:
        (output,) = reply.json()["outputs"]
        assert (output["shape"], set(output["data"])) == (shape, {1})
    else:
        assert reply.status_code == 400 and f"got shape {shape}" in reply.json()["error"]


def test_encoded_images_are_resized_laid_out_and_normalised(server, triton):
    pixels = np.random.default_rng(1).integers(0, 256, (300, 260, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    resized = np.asarray(Image.fromarray(pixels).resize((224, 224), Image.Resampling.BILINEAR))
    normalised = ((resized - np.array([120, 115, 100])) / 58).astype(np.float32)
    direct = ov.compile_model(tensor_models.resnet() / "1/model.xml", "CPU", IN_F32)
    expected = direct(normalised.transpose(2, 0, 1)[None])[0]
    logits = triton.ask("photos", image=np.array([file.getvalue()] * 2, object)).as_numpy("logits")
    assert logits.shape == (2, 1000) and np.allclose(logits, expected, atol=1e-3)
    body = {"instances": [{"b64": base64.b64encode(file.getvalue()).decode()}]}
    predictions = server.http.post("/v1/models/photos:predict", json=body).json()["predictions"]
    assert np.allclose(predictions, expected, atol=1e-3)
    with pytest.raises(InferenceServerException, match="image 0 is not usable"):
        triton.ask("photos", image=np.array([file.getvalue()[:500]], object))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (
            {"c": ("INT32", [1, 2], [1, 2])},
            "there is no input 'c'; expected a (INT32, shape [-1,2])",
        ),
        ({"a": ("FP32", [1, 2], [1, 2])}, "expected a (INT32, shape [-1,2]): got FP32"),
        ({"a": ("INT32", [2, 1], [1, 2])}, "got shape [2, 1]"),
        ({"a": ("INT32", [1, 2], [1])}, "has 2 elements, but got 1"),
        ({"a": ("INT32", [1, 2], [1, 2.5])}, "a fraction"),
        ({"a": ("INT32", [1, 2], [1, 2**31])}, "outside -2147483648 to 2147483647"),
        ({"a": ("INT32", [1, 2], [1, "2"])}, "other than numbers"),
        ({"a": ("INT32", [1, 2], [[1], [2, 3]])}, "differ in length"),
        ({"a": ("FLOAT", [1, 2], [1, 2])}, "'FLOAT' is not one of BOOL"),
        ({"a": ("INT32", [-1, 2], [1, 2])}, "none negative"),
        ({"a": ("INT32", [1, 2], None)}, "a has no data"),
    ],
)
def test_a_wrong_tensor_is_told_what_was_expected(server, inputs, message):
    reply = infer_json(server, "pair", **inputs, b=("INT32", [1, 2], [1, 2]))
    assert reply.status_code == 400 and message in reply.json()["error"]
