"""The Open Inference Protocol's datatypes, as OpenVINO and NumPy know them.

OpenVINO's Python binding passes strings through NumPy's fixed-width type, which drops trailing NUL
bytes. So two tiny models move them instead, with the operations that pack and unpack strings.
"""

import functools
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as ops
from numpy.typing import NDArray

from ovswap.worker.devices import core

Array = NDArray[Any]

_TYPES: dict[str, tuple[Any, str]] = {
    "BOOL": (ov.Type.boolean, "?"),
    "UINT8": (ov.Type.u8, "u1"),
    "UINT16": (ov.Type.u16, "<u2"),
    "UINT32": (ov.Type.u32, "<u4"),
    "UINT64": (ov.Type.u64, "<u8"),
    "INT8": (ov.Type.i8, "i1"),
    "INT16": (ov.Type.i16, "<i2"),
    "INT32": (ov.Type.i32, "<i4"),
    "INT64": (ov.Type.i64, "<i8"),
    "FP16": (ov.Type.f16, "<f2"),
    "BF16": (ov.Type.bf16, "<u2"),  # NumPy has none, so arrays hold its bits.
    "FP32": (ov.Type.f32, "<f4"),
    "FP64": (ov.Type.f64, "<f8"),
    "BYTES": (ov.Type.string, "O"),
}


def datatype_of(element_type: Any) -> str:
    for name, (known, _) in _TYPES.items():
        if element_type == known:
            return name
    raise RuntimeError(f"the protocol has no datatype for {element_type.get_type_name()}")


def element_type_of(datatype: str) -> Any:
    return _TYPES[datatype][0]


def dtype_of(datatype: str) -> np.dtype[Any]:
    return np.dtype(_TYPES[datatype][1])


def from_numbers(numbers: Array, datatype: str) -> Array:
    """Rounds to nearest; the caller has checked that whole numbers fit."""
    with np.errstate(over="ignore"):
        if datatype != "BF16":
            return np.asarray(numbers, dtype_of(datatype), order="C")
        bits = numbers.astype(np.float32).view(np.uint32)
        return np.asarray((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, np.uint16, order="C")


def to_numbers(array: Array, datatype: str) -> Array:
    if datatype != "BF16":
        return array
    return np.asarray(array.astype(np.uint32) << 16, np.uint32).view(np.float32)


def as_tensor(array: Array, datatype: str) -> ov.Tensor:
    """A tensor that shares the array's memory, so the array must outlive the inference."""
    shape = ov.Shape(array.shape)
    if not array.size:
        return ov.Tensor(element_type_of(datatype), shape)
    if datatype == "BYTES":
        return _pack_strings(list(array.ravel()), shape)
    if not array.ndim:
        tensor = ov.Tensor(element_type_of(datatype), shape)
        tensor.data.view(array.dtype)[...] = array
        return tensor
    return ov.Tensor(array, shape, element_type_of(datatype))


def as_array(tensor: ov.Tensor, datatype: str) -> Array:
    if not tensor.size:  # OpenVINO divides by zero when it reads an empty tensor of strings.
        return np.empty(tuple(tensor.shape), dtype_of(datatype))
    if datatype == "BYTES":
        return np.array(_unpack_strings(tensor), object).reshape(tuple(tensor.shape))
    array: Array = tensor.data.view(dtype_of(datatype))
    return array.reshape(tuple(tensor.shape))


def _pack_strings(strings: list[bytes], shape: ov.Shape) -> ov.Tensor:
    offsets = np.cumsum([0, *map(len, strings)], dtype=np.int32)
    request = _packer().create_infer_request()
    request.start_async([offsets[:-1], offsets[1:], np.frombuffer(b"".join(strings), np.uint8)])
    request.wait()
    return _reshaped(request.get_output_tensor(), shape)


def _unpack_strings(tensor: ov.Tensor) -> list[bytes]:
    request = _unpacker().create_infer_request()
    begins, ends, content = request.infer([_reshaped(tensor, ov.Shape([tensor.size]))]).to_tuple()
    return [content[begin:end].tobytes() for begin, end in zip(begins, ends, strict=True)]


def _reshaped(tensor: ov.Tensor, shape: ov.Shape) -> ov.Tensor:
    copy = ov.Tensor(ov.Type.string, tensor.shape)
    tensor.copy_to(copy)
    copy.shape = shape
    return copy


@functools.cache
def _packer() -> ov.CompiledModel:
    inputs = [ops.parameter([-1], kind) for kind in (ov.Type.i32, ov.Type.i32, ov.Type.u8)]
    return core().compile_model(ov.Model([ops.string_tensor_pack(*inputs)], inputs), "CPU")


@functools.cache
def _unpacker() -> ov.CompiledModel:
    strings = ops.parameter([-1], ov.Type.string)
    model = ov.Model(ops.string_tensor_unpack(strings).outputs(), [strings])
    return core().compile_model(model, "CPU")
