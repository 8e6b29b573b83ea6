"""Turn a request's tensors into arrays, or say what was expected instead."""

import base64
import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import openvino as ov

from ovswap.protocol.byte_strings import split_strings
from ovswap.protocol.tensors import NON_FINITE, Infer, TensorData
from ovswap.worker.engines.base import BadJob
from ovswap.worker.handlers.script import HandlerFailed
from ovswap.worker.tensors.datatypes import Array, dtype_of, from_numbers
from ovswap.worker.tensors.images import decode_images, takes_images
from ovswap.worker.tensors.reading import Port

_INT32_RANGE = -(1 << 31), (1 << 31) - 1
_MAX_F32 = float(np.finfo(np.float32).max)
_RANGES = {"INT64": _INT32_RANGE, "UINT64": _INT32_RANGE, "FP64": (-_MAX_F32, _MAX_F32)}


def read_inputs(job: Infer, ports: list[Port], *, bgr: bool) -> list[Array]:
    """One checked array for each port, in their order."""
    if job.form == "tensors":
        given = {t.name: (t, content) for t, content in zip(job.inputs, job.buffers, strict=True)}
        if len(given) < len(job.inputs):
            raise BadJob("an input is given twice")
    else:
        given = _columns(_parse(job.buffers[0]), ports, from_rows=job.form == "rows")
    _check_names(list(given), ports)
    arrays = []
    for port in ports:
        try:
            if job.form == "tensors":
                array = _from_tensor(*given[port.name], port)
            else:
                array = _from_json(given[port.name], port.datatype, allow_b64=takes_images(port))
            if array.dtype == object and port.datatype != "BYTES":
                array = decode_images(list(array.ravel()), port, bgr=bgr)
            if not port.shape.compatible(ov.PartialShape(list(array.shape))):
                raise ValueError(f"got shape {list(array.shape)}")
        except (ValueError, OverflowError, RecursionError) as error:
            raise BadJob(f"expected {port}: {error}") from None
        arrays.append(array)
    return arrays


def convert_handler_inputs(given: Mapping[str, Any], ports: list[Port]) -> list[Array]:
    """What a handler gave, in the model's own datatypes."""
    arrays = []
    try:
        _check_names(list(map(str, given)), ports)
        for port in ports:
            value = given[port.name]
            has_dtype = isinstance(value, np.ndarray) and value.dtype == dtype_of(port.datatype)
            if not has_dtype or port.datatype == "BYTES":
                value = _from_json(value, port.datatype)
            if not port.shape.compatible(ov.PartialShape(list(value.shape))):
                raise ValueError(f"expected {port}, and got shape {list(value.shape)}")
            arrays.append(np.array(value, order="C"))
    except (BadJob, ValueError, TypeError, OverflowError) as error:
        raise HandlerFailed(f"preprocess gave what the model cannot take: {error}") from None
    return arrays


def check_32_bit_range(arrays: list[Array], ports: list[Port], model: ov.Model) -> None:
    """Refuse 64-bit values that OpenVINO, which computes in 32 bits, would wrap or clamp."""
    for at, (array, port) in enumerate(zip(arrays, ports, strict=True)):
        if port.datatype in _RANGES:
            lowest, highest = _RANGES[port.datatype]
            if ((array < lowest) | (array > highest)).any() and _is_narrowed(model.input(at)):
                raise BadJob(
                    f"{port.name} has a value outside {lowest:.10g} to {highest:.10g}, and "
                    f"OpenVINO computes {port.datatype} in 32 bits"
                )


def _is_narrowed(source: Any) -> bool:
    """False for an input that is only passed through, or an integer that first becomes a float."""
    is_integer = source.get_element_type().is_integral()
    for node in (target.get_node() for target in source.get_target_inputs()):
        kind = node.get_type_name()
        becomes_float = kind == "Convert" and node.get_output_element_type(0).is_real()
        if kind not in ("Result", "ShapeOf") and not (is_integer and becomes_float):
            return True
    return False


def _check_names(names: list[str], ports: list[Port]) -> None:
    expected = [port.name for port in ports]
    problems = [f"there is no input {name[:100]!r}" for name in names if name not in expected]
    problems += [f"{name} is missing" for name in expected if name not in names]
    if problems:
        raise BadJob(f"{problems[0]}; expected {', '.join(map(str, ports))}")


def _parse(content: Any) -> Any:
    try:
        return msgspec.json.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadJob(f"the data is not valid JSON: {error}") from None


def _columns(document: Any, ports: list[Port], *, from_rows: bool) -> dict[str, Any]:
    """Each input's values, from TensorFlow Serving's forms. A lone input needs no name."""
    unnamed = {ports[0].name: document} if ports else {}
    if not from_rows:
        return document if _has_names(document) else unnamed
    if not isinstance(document, list) or not document:
        raise BadJob("instances should be a list with at least one instance")
    if not any(map(_has_names, document)):
        return unnamed
    for at, row in enumerate(document):
        try:
            _check_names(list(row) if _has_names(row) else [], ports)
        except BadJob as error:
            raise BadJob(f"instance {at}: {error}") from None
    return {port.name: [row[port.name] for row in document] for port in ports}


def _has_names(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() != {"b64"}


def _from_tensor(tensor: TensorData, content: Any, port: Port) -> Array:
    datatype, count = tensor.datatype, math.prod(tensor.shape)
    are_images = datatype == "BYTES" != port.datatype and takes_images(port)
    if datatype != port.datatype and not are_images:
        raise ValueError(f"got {datatype}")
    if tensor.is_json:
        array = _from_json(_parse(content), datatype, are_images=are_images)
    elif datatype == "BYTES":
        array = np.array(split_strings(content, count), object)
    elif len(content) != (size := count * dtype_of(datatype).itemsize):
        raise ValueError(f"shape {tensor.shape} takes {size} bytes, but got {len(content)}")
    else:
        array = np.frombuffer(content, dtype_of(datatype))
    if array.size != count:
        raise ValueError(f"shape {tensor.shape} has {count} elements, but got {array.size}")
    return array.reshape(tensor.shape)


def _from_json(
    values: Any, datatype: str, *, allow_b64: bool = False, are_images: bool = False
) -> Array:
    """`are_images`: strings are base64. `allow_b64`: {"b64": ...} may replace numbers."""
    # As objects first: left to guess, NumPy would widen every element to the longest string.
    objects = np.array(values, object)
    kinds = set(map(type, objects.ravel()))
    if list in kinds:
        raise ValueError("its lists differ in length")
    if datatype == "BYTES" or (allow_b64 and kinds == {dict}):
        strings = [_as_bytes(each, is_image=are_images) for each in objects.ravel()]
        return np.array(strings, object).reshape(objects.shape)
    dtype = dtype_of(datatype)
    is_float = dtype.kind == "f" or datatype == "BF16"
    if is_float and str in kinds:
        kinds = {type(each) for each in objects.ravel() if each not in NON_FINITE.values()}
    kinds = {type(kind().item()) if issubclass(kind, np.generic) else kind for kind in kinds}
    if not kinds <= {int, float, bool}:
        raise ValueError("got something other than numbers")
    if is_float:
        return from_numbers(objects.astype(np.float64), datatype)
    lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if objects.size and not (lowest <= objects.min() and objects.max() <= highest):
        raise ValueError(f"got a value outside {lowest} to {highest}")
    if float in kinds and np.any(objects % 1):
        raise ValueError("got a fraction")
    return objects.astype(dtype)


def _as_bytes(value: Any, *, is_image: bool) -> bytes:
    if isinstance(value, dict) and isinstance(value.get("b64"), str):
        return base64.urlsafe_b64decode(value["b64"] + "==")
    if not isinstance(value, str):
        raise ValueError('got something other than strings or {"b64": ...}')
    return base64.urlsafe_b64decode(value + "==") if is_image else value.encode()
