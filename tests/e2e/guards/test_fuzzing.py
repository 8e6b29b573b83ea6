"""No input gives a 500 or a hang."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models
from support.server import Server
from support.tensor_models import adder, copier

from ovswap.api.kserve.grpc_schema import message_class
from ovswap.protocol.byte_strings import join_strings
from ovswap.worker.tensors.datatypes import element_type_of

SCALE = int(os.environ.get("OVSWAP_FUZZ_SCALE", "1"))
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


@pytest.fixture(scope="module")
def server(small):
    with models.scratch_folder() as home:
        entries = {
            "chat": {"path": small, "maxTokens": 2},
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
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--checks", f"{checks},response_schema_conformance", "--seed", "1"]
    command += ["--max-examples", str(8 * SCALE), "--request-timeout", "120"]
    command += ["--phases", "fuzzing" if SCALE == 1 else "coverage,fuzzing"]
    command += ["--suppress-health-check", "all"]
    # The first never ends, by design. The second would only make the run wait for loads.
    command += ["--exclude-path-regex", "^/logs/stream|^(/api)?(/models)?/unload$"]
    environment = {**os.environ, "SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-12000:] + result.stderr[-2000:]
    assert re.search(r"chat: \S+ 200", server.log) and re.search(r"embed: \S+ 200", server.log)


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


@st.composite
def tensors(draw):
    model = draw(st.sampled_from([*KINDS, "FP32 image"]))
    datatype = draw(st.sampled_from([model.split()[0]] * 3 + ["BYTES", "FP16", ""]))
    name = "x" if " " in model else f"in_{model}"
    return model, {"name": name, "datatype": datatype, "shape": draw(SHAPES)}


@settings(max_examples=400 * SCALE)
@given(tensors(), st.none() | VALUES, CONTENTS, st.none() | VALUES, st.integers(-2, 2))
def test_tensors_over_rest(server, target, data, content, size, slip):
    model, tensor = target
    tensor |= {"data": data, "parameters": {"binary_data_size": size}}
    head = json.dumps({"inputs": [tensor]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head) + slip // 2)}
    content = head + (content if data is None else b"")
    replies = [server.http.post(f"/v2/models/{model}/infer", content=content, headers=headers)]
    for form in "instances", "inputs":
        replies.append(server.http.post(f"/v1/models/{model}:predict", json={form: data}))
    assert not [(r.request.content, r.text) for r in replies if r.status_code not in (200, 400)]


@pytest.mark.parametrize("kind", KINDS)
def test_empty_tensors_come_back_empty(server, kind):
    for shape in [0, 0], [1, 0], [0, 2]:
        inputs = [{"name": f"in_{kind}", "datatype": kind, "shape": shape, "data": []}]
        reply = server.http.post(f"/v2/models/{kind}/infer", json={"inputs": inputs})
        (output,) = reply.json()["outputs"]
        assert (output["shape"], output["data"]) == (shape, [])


@settings(max_examples=400 * SCALE)
@given(tensors(), st.lists(CONTENTS, max_size=2), st.integers(0, 200))
def test_tensors_over_grpc(server, target, contents, cut):
    model, tensor = target
    request = message_class("InferRequest")(model_name=model, inputs=[tensor], raw_inputs=contents)
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        outcome = infer.future(request.SerializeToString()[:cut], timeout=60)
        assert outcome.code().name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND"), outcome.details()


@settings(max_examples=100 * SCALE)
@given(
    st.lists(
        st.sampled_from(
            [
                b"--b",
                b"\r\n",
                b"--",
                b"\xff",
                b"embed",
                b"Content-Type: x; charset=y",
                b"Content-Disposition: form-data",
                b'; name="model"',
                b'; filename=""',
                b"; name=a[]",
            ]
        ),
        max_size=14,
    ),
    st.sampled_from(["; boundary=b", "; boundary=b; charset=nope", "", "; boundary="]),
)
def test_forms(server, pieces, parameters):
    headers = {"Content-Type": f"multipart/form-data{parameters}"}
    content = b"--b\r\n" + b"".join(pieces)
    assert server.http.post("/v1/embeddings", content=content, headers=headers).status_code < 500
