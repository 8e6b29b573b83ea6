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
from ovswap.worker.handler import HandlerFailed
from ovswap.worker.tensors.datatypes import Array, dtype_of, from_numbers
from ovswap.worker.tensors.images import decode_images, takes_images
from ovswap.worker.tensors.reading import Port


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
                array = _from_json(given[port.name], port.datatype, or_files=takes_images(port))
            if array.dtype == object and port.datatype != "BYTES":
                array = decode_images(list(array.ravel()), port, bgr=bgr)
            if not port.shape.compatible(ov.PartialShape(list(array.shape))):
                raise ValueError(f"got shape {list(array.shape)}")
        except (ValueError, OverflowError, RecursionError) as error:
            raise BadJob(f"expected {port}: {error}") from None
        arrays.append(array)
    return arrays


def handled_inputs(given: Mapping[str, Any], ports: list[Port]) -> list[Array]:
    """What a handler gave, in the model's own datatypes."""
    arrays = []
    try:
        _check_names(list(map(str, given)), ports)
        for port in ports:
            value = given[port.name]
            if not (
                isinstance(value, np.ndarray) and value.dtype == dtype_of(port.datatype) != "O"
            ):
                value = _from_json(value, port.datatype)
            if not port.shape.compatible(ov.PartialShape(list(value.shape))):
                raise ValueError(f"expected {port}, and got shape {list(value.shape)}")
            arrays.append(np.array(value, order="C"))
    except (BadJob, ValueError, TypeError, OverflowError) as error:
        raise HandlerFailed(f"preprocess gave what the model cannot take: {error}") from None
    return arrays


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
    """TensorFlow Serving's forms. A model with one input needs no names."""
    if not from_rows:
        return document if _has_names(document) else {ports[0].name: document} if ports else {}
    if not isinstance(document, list) or not document:
        raise BadJob("instances should be a list with at least one instance")
    if not any(map(_has_names, document)):
        return {ports[0].name: document} if ports else {}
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
        array = _from_json(_parse(content), datatype, are_files=are_images)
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
    values: Any, datatype: str, *, or_files: bool = False, are_files: bool = False
) -> Array:
    """`are_files`: strings are images in base64. `or_files`: {"b64": ...} may replace numbers."""
    # As objects first: left to guess, NumPy would widen every element to the longest string.
    loose = np.array(values, object)
    kinds = set(map(type, loose.ravel()))
    if list in kinds:
        raise ValueError("its lists differ in length")
    if datatype == "BYTES" or (or_files and kinds == {dict}):
        strings = [_as_bytes(each, is_file=are_files) for each in loose.ravel()]
        return np.array(strings, object).reshape(loose.shape)
    dtype = dtype_of(datatype)
    is_float = dtype.kind == "f" or datatype == "BF16"
    if is_float and str in kinds:
        kinds = {type(each) for each in loose.ravel() if each not in NON_FINITE.values()}
    kinds = {type(kind().item()) if issubclass(kind, np.generic) else kind for kind in kinds}
    if not kinds <= {int, float, bool}:
        raise ValueError("got something other than numbers")
    if is_float:
        return from_numbers(loose.astype(np.float64), datatype)
    lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if loose.size and not (lowest <= loose.min() and loose.max() <= highest):
        raise ValueError(f"got a value outside {lowest} to {highest}")
    if float in kinds and np.any(loose % 1):
        raise ValueError("got a fraction")
    return loose.astype(dtype)


def _as_bytes(value: Any, *, is_file: bool) -> bytes:
    if isinstance(value, dict) and isinstance(value.get("b64"), str):
        return base64.urlsafe_b64decode(value["b64"] + "==")
    if not isinstance(value, str):
        raise ValueError('got something other than strings or {"b64": ...}')
    return base64.urlsafe_b64decode(value + "==") if is_file else value.encode()
