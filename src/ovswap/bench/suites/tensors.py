"""ResNet-18 over gRPC and binary REST, beside OpenVINO in process and a KServe wrapper."""

import array
import contextlib
import http.client
import json
import random
import time
from collections.abc import Callable, Iterator

from ovswap.api.kserve.grpc_schema import message_class
from ovswap.api.kserve.tensor_bodies import JSON_LENGTH
from ovswap.bench.baselines import baseline
from ovswap.bench.figures import Figure
from ovswap.bench.ports import free_port
from ovswap.bench.samples import build_samples
from ovswap.bench.server import serving
from ovswap.bench.setting import Setting, announce
from ovswap.bench.throughput import SECONDS, Client, kserve_wrapper, throughput
from ovswap.errors import OvswapError

_CLIENTS = 4
_SHAPE = [1, 3, 224, 224]


def tensors(setting: Setting) -> Iterator[Figure]:
    announce("ResNet-18")
    build_samples("resnet18", setting.scratch / "resnet")
    file, grpc_port = setting.scratch / "resnet/1/model.xml", free_port()
    model = {"path": file.parents[1], "properties": {"PERFORMANCE_HINT": "THROUGHPUT"}}
    with contextlib.ExitStack() as stack:
        environment = {"OVSWAP_GRPC_LISTEN": f"127.0.0.1:{grpc_port}"}
        config = {"models": {"resnet": model}}
        server = stack.enter_context(serving(config, setting.scratch, environment))
        server.change("load", "resnet")
        bare = stack.enter_context(baseline("tensors", setting.scratch))
        bare.run("load", file=file)
        wrapper = stack.enter_context(kserve_wrapper("kserve_wrapper", file, setting.scratch))
        time.sleep(3)  # The spare worker starts.
        for name, connect, at in ("binary REST", _rest_client, 0), ("gRPC", _grpc_client, 1):
            ours, possible, wrapped = [], [], []
            for _ in range(setting.rounds):
                rate, share_left = _throughput(connect, (server.port, grpc_port)[at])
                ours.append(rate)
                possible.append(bare.run("rate", seconds=SECONDS) * share_left)
                wrapped += [_throughput(connect, wrapper[at])[0]] if wrapper else []
            measure = f"ResNet-18, {name}"
            yield Figure(measure, "a second", ours, "rate", 0.85, "in process", possible)
            yield Figure(measure, "a second", ours, "rate", 1, "kserve.Model", wrapped)


def _throughput(connect: Callable[[int, bytes], Client], port: int) -> tuple[float, float]:
    image = array.array("f", (random.random() for _ in range(3 * 224 * 224))).tobytes()
    return throughput([connect(port, image) for _ in range(_CLIENTS)])


def _rest_client(port: int, image: bytes) -> Client:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    tensor = {"name": "image", "datatype": "FP32", "shape": _SHAPE}
    inputs = [{**tensor, "parameters": {"binary_data_size": len(image)}}]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    headers = {JSON_LENGTH: str(len(head)), "Content-Type": "application/octet-stream"}

    def infer() -> None:
        connection.request("POST", "/v2/models/resnet/infer", head + image, headers)
        reply = connection.getresponse()
        if len(content := reply.read()) < 4000 or reply.status != 200:
            raise OvswapError(f"an inference failed: {content[:300]!r}")

    return infer


def _grpc_client(port: int, image: bytes) -> Client:
    import grpc

    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    tensor = {"name": "image", "datatype": "FP32", "shape": _SHAPE}
    request = message_class("InferRequest")(
        model_name="resnet", inputs=[tensor], raw_inputs=[image]
    )

    def infer() -> None:
        method = "/inference.GRPCInferenceService/ModelInfer"
        reply: bytes = channel.unary_unary(method)(request.SerializeToString())
        if len(reply) < 4000:
            raise OvswapError(f"an inference failed: {reply[:300]!r}")

    return infer
