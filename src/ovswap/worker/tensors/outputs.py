"""Write a model's outputs in the form that the request asked for."""

import base64
from typing import Any

import msgspec
import numpy as np

from ovswap.protocol.byte_strings import join_strings
from ovswap.protocol.tensors import NON_FINITE, Infer, Inferred, TensorData
from ovswap.worker.engines.base import BadJob
from ovswap.worker.tensors.datatypes import Array, to_numbers
from ovswap.worker.tensors.reading import Port

Results = list[tuple[Port, Array]]


def wanted_outputs(job: Infer, ports: list[Port]) -> list[int]:
    positions = {port.name: at for at, port in enumerate(ports)}
    if unknown := [name for name in job.outputs if name not in positions]:
        raise BadJob(f"there is no output {unknown[0][:100]!r}; expected {', '.join(positions)}")
    return [positions[name] for name in job.outputs or positions]


def write_outputs(job: Infer, results: Results, rows: int, seconds: float) -> Inferred:
    outputs, buffers = [], []
    if job.form == "tensors":
        for port, array in results:
            is_json = job.wants_json(port.name)
            outputs.append(TensorData(port.name, port.datatype, list(array.shape), is_json))
            if is_json:
                buffers.append(msgspec.json.encode(_values(port, array.ravel())))
            else:
                is_text = port.datatype == "BYTES"
                buffers.append(join_strings(array.ravel()) if is_text else array.tobytes())
    else:
        buffers.append(msgspec.json.encode(_predictions(results, rows, job.form)))
    return Inferred(job=job.job, outputs=outputs, buffers=buffers, seconds=seconds)


def _predictions(results: Results, rows: int, form: str) -> Any:
    """The outputs in TensorFlow Serving's forms. A lone output has no name."""
    columns = {port.name: _values(port, array) for port, array in results}
    if len(columns) == 1:
        return columns.popitem()[1]
    if form == "columns":
        return columns
    for port, array in results:
        if array.shape[:1] != (rows,):
            raise BadJob(f"{port.name} has no row for each instance; send 'inputs' instead")
    return [{name: column[at] for name, column in columns.items()} for at in range(rows)]


def _values(port: Port, array: Array) -> Any:
    array = to_numbers(array, port.datatype)
    is_plain = port.datatype != "BYTES" and np.isfinite(array).all()
    return array.tolist() if is_plain else _for_json(array.tolist())


def _for_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_for_json, value))
    if isinstance(value, float):
        return NON_FINITE.get(str(value), value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(value).decode()}
