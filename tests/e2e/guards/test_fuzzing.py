"""No input gives a 500 or a hang, and well-formed input is answered."""

import json
import math
import os
import re
import subprocess
import sys
from collections import defaultdict

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models
from support.fuzzing import SCALE
from support.server import Server
from support.tensor_models import adder, copier

from ovswap.api.kserve.grpc_schema import message_class
from ovswap.protocol.byte_strings import join_strings
from ovswap.worker.tensors.datatypes import element_type_of

KINDS = ("FP32", "INT8", "BOOL", "BF16", "BYTES")
MODEL_FOR = {
    "chat": r"/v1/(chat/completions|completions|responses|messages.*|tokenize)|.*/generate.*"
    r"|/api/(chat|show)|/(completion|infill|tokenize|detokenize)",
    "embed": r".*/embed(dings?)?",
    "rerank": r"/v1/rerank.*",
    "sums": r".*\{name\}.*",
}
HOOKS = """
import re, schemathesis
@schemathesis.hook
def before_call(context, case, kwargs):
    # Or almost every case would end at the model's name.
    name = next((n for n, paths in {models!r}.items() if re.fullmatch(paths, case.path)), None)
    if name and isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body["model"] = name
    if name and len(str((case.path_parameters or {{}}).get("name", "1234"))) != 4:
        case.path_parameters["name"] = name
"""

pytestmark = pytest.mark.starts_first


@pytest.fixture(scope="module")
def server(tiny_chat):
    with models.scratch_folder() as home:
        entries = {
            "chat": {"path": tiny_chat, "maxTokens": 2},
            "embed": {"path": models.pulled(models.EMBEDDER)},
            "rerank": {"path": models.pulled(models.RERANKER)},
            "sums": {"path": adder(home / "sums", 1)},
            "FP32 image": {"path": adder(home / "image", 1, (-1, 3, 4, 4))},
            **{k: {"path": copier(home / k, {k: element_type_of(k)})} for k in KINDS},
        }
        options = {"config": {"models": entries}, "environment": {"HF_HUB_OFFLINE": "1"}}
        with Server(home, "--grpc-listen", "{grpc_port}", **options) as server:
            yield server


@pytest.mark.timeout(600 * SCALE)
def test_schemathesis_finds_the_openapi_document_true(server, tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS.format(models=MODEL_FOR))
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += ["--checks", f"{checks},response_schema_conformance", "--seed", "1"]
    command += ["--max-examples", str(3 * SCALE), "--request-timeout", "120"]
    command += ["--phases", "fuzzing" if SCALE == 1 else "coverage,fuzzing"]
    command += ["--suppress-health-check", "all"]
    # The first never ends, by design. The second would only make the run wait for loads.
    command += ["--exclude-path-regex", "^/logs/stream|^(/api)?(/models)?/unload$"]
    environment = {**os.environ, "SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-12000:] + result.stderr[-2000:]
    assert re.search(r"chat: \S+ 200", server.log) and re.search(r"embed: \S+ 200", server.log)


@pytest.fixture
def successes():
    """By route, whether each example was answered. A server that refuses them all must not pass."""
    by_route = defaultdict(list)
    yield by_route
    shares = {route: sum(each) / len(each) for route, each in by_route.items()}
    assert min(shares.values()) >= 1 / 4, shares


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=4)
    | st.builds(dict, b64=st.text("QUJD=é", max_size=8)),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["x", "in_FP32"]), inner)
    ),
    max_leaves=8,
)
SHAPES = st.lists(st.sampled_from([0, 1, 1, 2, 2, 3, -1, 2**31, 2**63 - 1]), max_size=4)
CONTENTS = st.binary(max_size=20) | st.lists(st.binary(max_size=3), max_size=4).map(join_strings)


ELEMENTS = {
    "FP32": st.floats(-1e6, 1e6, width=32),
    "INT8": st.integers(-128, 127),
    "BOOL": st.booleans(),
    "BF16": st.integers(-8, 8),
    "BYTES": st.text("aé", max_size=3),
}
WIDTHS = {"FP32": 4, "INT8": 1, "BOOL": 1, "BF16": 2}
TENSOR_MISTAKES = {"datatype": st.sampled_from(["BYTES", "FP16", ""]), "shape": SHAPES}


def spoil(draw, valid, mistakes):
    """`valid` with none, one or several of its fields replaced."""
    names = st.sampled_from(sorted(mistakes))
    spoilt = draw(st.sampled_from([0, 0, 0, 1, 1, len(mistakes) - 1]))
    chosen = draw(st.lists(names, min_size=spoilt, max_size=spoilt, unique=True))
    return valid | {name: draw(mistakes[name]) for name in chosen}


def valid_tensor(draw):
    """A model, its input's description, and that input as nested lists and as bytes."""
    model = draw(st.sampled_from([*KINDS, "FP32 image"]))
    kind, is_image = model.split()[0], " " in model
    sides = st.integers(1, 3)
    shape = [draw(sides), 3, 4, 4] if is_image else [draw(sides), draw(sides)]
    data = draw(ELEMENTS[kind])
    for side in reversed(shape):
        data = [data] * side
    count = math.prod(shape)
    content = join_strings([b"a"] * count) if kind == "BYTES" else bytes(count * WIDTHS[kind])
    tensor = {"name": "x" if is_image else f"in_{kind}", "datatype": kind, "shape": shape}
    return model, tensor, data, content


@st.composite
def rest_requests(draw):
    model, tensor, data, content = valid_tensor(draw)
    is_binary = draw(st.booleans())
    valid = tensor | {"data": data, "content": content, "size": None, "slip": 0}
    mistakes = {"data": st.none() | VALUES, "content": CONTENTS, "size": st.none() | VALUES}
    mistakes |= TENSOR_MISTAKES | {"slip": st.sampled_from([-1, 1])}
    fields = spoil(draw, valid | ({"size": len(content)} if is_binary else {}), mistakes)
    data, content, size, slip = map(fields.pop, ("data", "content", "size", "slip"))
    fields |= {"data": None if is_binary else data, "parameters": {"binary_data_size": size}}
    head = json.dumps({"inputs": [fields]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head) + slip)}
    content = head + (content if fields["data"] is None else b"")
    return {
        "infer": {"url": f"/v2/models/{model}/infer", "content": content, "headers": headers},
        **{
            form: {"url": f"/v1/models/{model}:predict", "json": {form: data}}
            for form in ("instances", "inputs")
        },
    }


@settings(max_examples=200 * SCALE)
@given(requests=rest_requests())
def test_tensors_over_rest(server, successes, requests):
    for route, request in requests.items():
        reply = server.http.post(**request)
        assert reply.status_code in (200, 400), reply.text
        successes[route].append(reply.is_success)


@pytest.mark.parametrize("kind", KINDS)
def test_empty_tensors_come_back_empty(server, kind):
    for shape in [0, 0], [1, 0], [0, 2]:
        inputs = [{"name": f"in_{kind}", "datatype": kind, "shape": shape, "data": []}]
        reply = server.http.post(f"/v2/models/{kind}/infer", json={"inputs": inputs})
        (output,) = reply.json()["outputs"]
        assert (output["shape"], output["data"]) == (shape, [])


@st.composite
def grpc_requests(draw):
    model, tensor, _, content = valid_tensor(draw)
    mistakes = {"contents": st.lists(CONTENTS, max_size=2), "cut": st.integers(0, 60)}
    fields = spoil(draw, tensor | {"contents": [content], "cut": None}, TENSOR_MISTAKES | mistakes)
    contents, cut = fields.pop("contents"), fields.pop("cut")
    request = message_class("InferRequest")(model_name=model, inputs=[fields], raw_inputs=contents)
    return request.SerializeToString()[:cut]


@settings(max_examples=400 * SCALE)
@given(message=grpc_requests())
def test_tensors_over_grpc(server, successes, message):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        outcome = infer.future(message, timeout=60)
        assert outcome.code().name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND"), outcome.details()
        successes["ModelInfer"].append(outcome.code().name == "OK")


FORM_PIECES = st.lists(
    st.sampled_from(
        [
            *(b"--b", b"\r\n", b"--", b"\xff", b"embed", b"Content-Type: x; charset=y"),
            *(
                b"Content-Disposition: form-data",
                b'; name="model"',
                b'; filename=""',
                b"; name=a[]",
            ),
        ]
    ),
    max_size=14,
).map(b"".join)


@st.composite
def forms(draw):
    valid = {
        "parameters": "; boundary=b",
        "model": b'Content-Disposition: form-data; name="model"\r\n\r\nembed\r\n--b\r\n',
        "head": b'Content-Disposition: form-data; name="input"\r\n\r\n',
        "text": draw(st.text("aé -", min_size=1, max_size=8)).encode(),
        "end": b"\r\n--b--\r\n",
    }
    mistakes = dict.fromkeys(valid, FORM_PIECES)
    mistakes["parameters"] = st.sampled_from(["; boundary=b; charset=nope", "", "; boundary="])
    parameters, *parts = spoil(draw, valid, mistakes).values()
    headers = {"Content-Type": f"multipart/form-data{parameters}"}
    return {"content": b"--b\r\n" + b"".join(parts), "headers": headers}


@settings(max_examples=100 * SCALE)
@given(form=forms())
def test_forms(server, successes, form):
    reply = server.http.post("/v1/embeddings", **form)
    assert reply.status_code < 500, reply.text
    successes["embeddings"].append(reply.is_success)
