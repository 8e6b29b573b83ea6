"""Between gRPC's inference messages and jobs."""

import array
from typing import Any

from ovswap.api.kserve.tensor_bodies import check_tensors
from ovswap.errors import BadRequest
from ovswap.inference.request_context import RequestContext
from ovswap.protocol.byte_strings import join_strings
from ovswap.protocol.tensors import Infer, Inferred, TensorData

# For each datatype, the field that holds its values, and its type code for `array`.
_CONTENTS = {
    "BOOL": ("bools", "B"),
    "INT8": ("ints", "b"),
    "INT16": ("ints", "h"),
    "INT32": ("ints", "i"),
    "INT64": ("longs", "q"),
    "UINT8": ("uints", "B"),
    "UINT16": ("uints", "H"),
    "UINT32": ("uints", "I"),
    "UINT64": ("ulongs", "Q"),
    "FP32": ("floats", "f"),
    "FP64": ("doubles", "d"),
}


def parameters_of(message: Any) -> dict[str, Any]:
    """The value is None where its type is not one of ours, as with a load's files."""
    chosen = ((each, each.value.WhichOneof("choice")) for each in message.parameters)
    return {each.key: choice and getattr(each.value, choice) for each, choice in chosen}


def job_of(request: Any) -> Infer:
    check_tensors(request.inputs, request.outputs, parameters_of)
    inputs = [TensorData(each.name, each.datatype, list(each.shape)) for each in request.inputs]
    raw = list(request.raw_inputs)
    buffers = [
        raw.pop(0) if raw and not each.contents.ListFields() else _packed(each)
        for each in request.inputs
    ]
    if raw:
        raise BadRequest(f"{len(raw)} of raw_input_contents belong to no input")
    outputs = {each.name: True for each in request.outputs}
    return Infer(inputs=inputs, buffers=buffers, outputs=outputs, binary=True)


def _packed(tensor: Any) -> bytes:
    if tensor.datatype == "BYTES":
        return join_strings(tensor.contents.strings)
    if tensor.datatype not in _CONTENTS:
        raise BadRequest(f"{tensor.name[:100]}: {tensor.datatype} goes in raw_input_contents")
    field, code = _CONTENTS[tensor.datatype]
    try:
        return array.array(code, getattr(tensor.contents, field)).tobytes()
    except OverflowError:
        raise BadRequest(f"{tensor.name[:100]}: a value does not fit {tensor.datatype}") from None


def response_of(ctx: RequestContext, identifier: str, result: Inferred) -> dict[str, Any]:
    outputs = [{"name": t.name, "datatype": t.datatype, "shape": t.shape} for t in result.outputs]
    head = {"model_name": ctx.model_name, "model_version": str(ctx.model.version)}
    return {**head, "id": identifier, "outputs": outputs, "raw_outputs": result.buffers}
