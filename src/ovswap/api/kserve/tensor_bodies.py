"""The bodies of a REST inference, with the binary tensor extension.

Tensor data is never parsed here. It goes to the worker as a view of the body.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from starlette.responses import Response

from ovswap.api.http.bodies import decode_json, parse_json
from ovswap.api.http.replies import json_reply
from ovswap.errors import BadRequest, TooLarge
from ovswap.protocol.tensors import Infer, Inferred, TensorData

JSON_LENGTH = "Inference-Header-Content-Length"
ELEMENT_BYTES = {
    **dict.fromkeys(("BOOL", "UINT8", "INT8"), 1),
    **dict.fromkeys(("UINT16", "INT16", "FP16", "BF16"), 2),
    **dict.fromkeys(("UINT32", "INT32", "FP32"), 4),
    **dict.fromkeys(("UINT64", "INT64", "FP64"), 8),
}
MAX_TENSORS = 1024
MAX_VALUES = 10_000_000
_MAX_DIMENSIONS = 32
_MAX_ELEMENTS, _MAX_STRINGS = 1 << 40, 1 << 20
_NULL = msgspec.Raw(b"null")


class _Tensor(msgspec.Struct, kw_only=True):
    name: str
    parameters: msgspec.Raw = _NULL


class _Input(_Tensor):
    datatype: str
    shape: Annotated[list[int], msgspec.Meta(max_length=64)]
    data: msgspec.Raw = _NULL


class InferenceRequest(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Tensor] | None = None
    parameters: msgspec.Raw = _NULL
    id: str | None = None


def read_inference(content: bytes, json_length: str | None) -> tuple[InferenceRequest, Infer]:
    length = len(content)
    if json_length is not None:
        is_number = json_length.isascii() and json_length.isdecimal() and len(json_length) < 19
        if not is_number or (length := int(json_length)) > len(content):
            raise BadRequest(f"{JSON_LENGTH} should be a number up to the body's {len(content)}")
    view = memoryview(content)
    check_tensor_json(content, length)
    request, rest = decode_json(view[:length], InferenceRequest), view[length:]
    wanted = request.outputs or []
    check_tensors(request.inputs, wanted, lambda tensor: read_parameters(tensor.parameters))
    inputs, buffers = [], []
    for each in request.inputs:
        is_json = each.data != _NULL
        size = 0 if is_json else _binary_size(each, len(rest))
        inputs.append(TensorData(each.name, each.datatype, each.shape, is_json))
        buffers.append(memoryview(each.data) if is_json else rest[:size])
        rest = rest[size:]
    if rest:
        raise BadRequest(f"{len(rest)} bytes after the JSON belong to no input")
    binary = bool(read_parameters(request.parameters).get("binary_data_output"))
    outputs = {
        o.name: bool(read_parameters(o.parameters).get("binary_data", binary)) for o in wanted
    }
    return request, Infer(inputs=inputs, buffers=buffers, outputs=outputs, binary=binary)


def check_tensors(inputs: Any, outputs: Any, parameters_of: Callable[[Any], Any]) -> None:
    """Check what a request says about its tensors. gRPC's messages have the same fields."""
    if len(inputs) + len(outputs) > MAX_TENSORS:
        raise BadRequest(f"a request can name at most {MAX_TENSORS} tensors")
    for tensor in *inputs, *outputs:
        # Ignoring Triton's extensions would give a wrong answer.
        if keys := parameters_of(tensor).keys() & {"classification", "shared_memory_region"}:
            raise BadRequest(f"{tensor.name[:100]}: the {min(keys)} parameter is not supported")
    for tensor in inputs:
        name, datatype, shape = tensor.name[:100], tensor.datatype, tensor.shape
        if datatype not in (known := [*ELEMENT_BYTES, "BYTES"]):
            raise BadRequest(
                f"{name}: the datatype {datatype[:20]!r} is not one of {', '.join(known)}"
            )
        if len(shape) > _MAX_DIMENSIONS or min(shape, default=0) < 0:
            raise BadRequest(f"{name}: a shape has up to {_MAX_DIMENSIONS} sizes, none negative")
        limit = _MAX_STRINGS if datatype == "BYTES" else _MAX_ELEMENTS
        if math.prod(filter(None, shape)) > limit:
            raise BadRequest(f"{name}: the shape {shape} is too large")


def check_tensor_json(content: bytes, length: int) -> None:
    if sum(content.count(mark, 0, length) for mark in (b",", b"[", b"{")) > MAX_VALUES:
        raise TooLarge(f"the JSON has more than {MAX_VALUES:,} values; send binary tensors")


def read_parameters(raw: msgspec.Raw) -> dict[str, Any]:
    return {} if raw == _NULL else _as_object(parse_json(bytes(raw)))


def parameters_in(fields: dict[str, Any]) -> dict[str, Any]:
    """Clients put parameters under `parameters`, or beside it."""
    return fields | _as_object(fields.get("parameters"))


def _as_object(parameters: Any) -> dict[str, Any]:
    if not isinstance(parameters, dict | None):
        raise BadRequest("parameters should be an object", "parameters")
    return parameters or {}


def _binary_size(tensor: _Input, left: int) -> int:
    size = read_parameters(tensor.parameters).get("binary_data_size")
    if size is None:
        count = math.prod(tensor.shape)
        if count and not left:
            raise BadRequest(f"{tensor.name[:100]} has no data")
        size = left if tensor.datatype == "BYTES" else count * ELEMENT_BYTES[tensor.datatype]
    if not isinstance(size, int) or not 0 <= size <= left:
        raise BadRequest(
            f"{tensor.name[:100]} needs {str(size)[:30]} bytes after the JSON, but {left} are left"
        )
    return size


def inference_reply(head: dict[str, Any], result: Inferred) -> Response:
    if result.reply:  # KServe's clients need the head, which a handler need not know of.
        own = msgspec.json.decode(result.reply)
        return json_reply({**head, **own} if isinstance(own, dict) else own)
    outputs, tails = list[dict[str, Any]](), []
    for tensor, content in zip(result.outputs, result.buffers, strict=True):
        outputs.append({"name": tensor.name, "shape": tensor.shape, "datatype": tensor.datatype})
        if tensor.is_json:
            outputs[-1]["data"] = msgspec.Raw(content)
        else:
            outputs[-1]["parameters"] = {"binary_data_size": len(content)}
            tails.append(content)
    document = msgspec.json.encode({**head, "outputs": outputs})
    if not tails:
        return Response(document, media_type="application/json")
    headers = {JSON_LENGTH: str(len(document))}
    return Response(b"".join([document, *tails]), 200, headers, "application/octet-stream")
