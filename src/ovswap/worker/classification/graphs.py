"""Run a tensor model by the names that transformers gives its inputs and its output."""

from collections.abc import Mapping

import numpy as np

from ovswap.worker.engines.base import BadJob
from ovswap.worker.tensors.datatypes import Array, from_numbers
from ovswap.worker.tensors.model import TensorModel


def fixed_size(model: TensorModel, axis: int) -> int | None:
    """The size that the first input must have there, if it must have one."""
    shape = model.graph.inputs[0].spec.shape
    return shape[axis] if axis < len(shape) and shape[axis] > 0 else None


def logits_of(model: TensorModel, inputs: Mapping[str, Array]) -> Array:
    """A graph's only input may have any name. A fixed batch size is filled with copies."""
    graph, first = model.graph, next(iter(inputs.values()))
    arrays = []
    for port, own in zip(graph.inputs, graph.model.inputs, strict=True):
        array = next((inputs[name] for name in own.get_names() if name in inputs), None)
        if array is None and len(graph.inputs) > 1:
            raise BadJob(f"the model also needs {port.name}, so it takes only its own tensors")
        array = first if array is None else array
        rows = fixed_size(model, axis=0) or len(array)
        arrays.append(from_numbers(np.resize(array, (rows, *array.shape[1:])), port.datatype))
    named = (at for at, output in enumerate(graph.model.outputs) if "logits" in output.get_names())
    return model.output_for(arrays, next(named, 0))[: len(first)].astype(np.float64)
