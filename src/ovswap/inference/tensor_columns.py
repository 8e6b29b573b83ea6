"""Read texts or files from a tensor of strings, and write lists of results as tensors."""

import math
import struct
from typing import Any

import msgspec

from ovswap.errors import BadRequest
from ovswap.protocol.byte_strings import join_strings, split_strings
from ovswap.protocol.tensors import Infer, Inferred, TensorData

_TEXTS = str | list[str | list[str]]
_FILES = str | list[str | dict[str, str] | list[str | dict[str, str]]]


def elements_of(job: Infer, *, as_text: bool) -> list[Any]:
    """Those of the only input. A file is bytes, or in JSON a string or an object."""
    (tensor,), (content,) = job.inputs, job.buffers
    name, count = tensor.name[:100], math.prod(tensor.shape)
    try:
        if not tensor.is_json:
            return [each.decode() if as_text else each for each in split_strings(content, count)]
        given = msgspec.json.decode(content, type=_TEXTS if as_text else _FILES)
    except ValueError as error:
        expected = "texts in UTF-8" if as_text else "files"
        raise BadRequest(
            f"expected {name} (BYTES, shape [-1]) to hold {expected}: {error}"
        ) from None
    rows = given if isinstance(given, list) else [given]
    elements = [each for row in rows for each in (row if isinstance(row, list) else [row])]
    if len(elements) != count:
        raise BadRequest(f"{name}'s shape has {count} elements, but its data has {len(elements)}")
    return elements


def columns_as_tensors(job: Infer, columns: dict[str, list[Any]]) -> Inferred:
    """Each column has a string, a float or a list of floats for each input."""
    if unknown := job.outputs.keys() - columns:
        raise BadRequest(
            f"there is no output {min(unknown)[:100]!r}; expected {', '.join(columns)}"
        )
    outputs, buffers = [], []
    for name in job.outputs or columns:
        values, is_json = columns[name], job.wants_json(name)
        shape, is_text = [len(values)], isinstance(values[0], str)
        if isinstance(values[0], list):
            shape, values = [*shape, len(values[0])], [value for row in values for value in row]
        outputs.append(TensorData(name, "BYTES" if is_text else "FP32", shape, is_json))
        if is_json:
            buffers.append(msgspec.json.encode(values))
        elif is_text:
            buffers.append(join_strings(map(str.encode, values)))
        else:
            buffers.append(struct.pack(f"<{len(values)}f", *values))
    return Inferred(job=0, outputs=outputs, buffers=buffers)
