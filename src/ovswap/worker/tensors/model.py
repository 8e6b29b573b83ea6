"""A compiled model and its infer requests."""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import openvino as ov

from ovswap.protocol.loading import Load
from ovswap.protocol.tensors import Infer, Inferred, TensorOptions
from ovswap.worker.devices import core
from ovswap.worker.engines.base import BadJob
from ovswap.worker.failures import plain_message
from ovswap.worker.handlers.script import Handler, decode_body
from ovswap.worker.tensors.datatypes import Array, as_array, as_tensor, dtype_of, to_numbers
from ovswap.worker.tensors.inputs import check_32_bit_range, convert_handler_inputs, read_inputs
from ovswap.worker.tensors.outputs import wanted_outputs, write_outputs
from ovswap.worker.tensors.reading import read_graph

_TOKENS = ov.Dimension(8)
"""In a warm-up's text. For a single token, the CPU plugin would copy the weights once more."""


class TensorModel:
    """Runs one tensor model, compiling it again when an `auto` shape changes.

    `infer` is meant to be called on its `threads`, which limit how many requests run at once.
    """

    def __init__(self, order: Load) -> None:
        options = order.tensors or TensorOptions()
        self.handler = Handler(order.handler) if order.handler else None
        self.graph = read_graph(order)
        self._order = order
        self._bgr = not options.colours or options.colours[0] == "BGR"
        self._lock = threading.Lock()
        self.takes_made_up_inputs = True
        self._compile(self.graph.model)
        optimal = self._compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        if self.handler:
            self.threads = self.handler.thread
        else:  # One more than the device can run, so that the next request is decoded meanwhile.
            self.threads = ThreadPoolExecutor(options.requests or optimal + 1)

    def warm_up(self) -> None:
        arrays: list[Array] = []
        for port, own in zip(self.graph.inputs, self._shapes, strict=True):
            shape = [max(1, size.get_min_length()) for size in own] if own.rank.is_static else [1]
            if port.datatype.startswith("INT") and len(shape) == 2 and own[1].compatible(_TOKENS):
                shape[1] = _TOKENS.get_length()
            value = b"a" if port.datatype == "BYTES" else 1
            arrays.append(np.full(shape, value, dtype_of(port.datatype)))
        # Made-up values and the smallest shape need not suit the model.
        if self.takes_made_up_inputs:  # A failure costs a compilation, so once is enough.
            self.takes_made_up_inputs = False
            with contextlib.suppress(BadJob), self._inference(arrays):
                self.takes_made_up_inputs = True

    def infer(self, job: Infer) -> Inferred:
        if job.continues_sequence and self.graph.model.get_sinks():
            raise BadJob("sequence_id is not supported: the state is reset after each request")
        ports = self.graph.outputs
        script = self.handler.script() if self.handler else None
        body = decode_body(job.body) if script else None
        if script and script.has("preprocess"):
            arrays = convert_handler_inputs(script.preprocess(body), self.graph.inputs)
        else:
            arrays = read_inputs(job, self.graph.inputs, bgr=self._bgr)
        check_32_bit_range(arrays, self.graph.inputs, self.graph.model)
        postprocess = script.postprocess if script and script.has("postprocess") else None
        wanted = range(len(ports)) if postprocess else wanted_outputs(job, ports)
        with self._inference(arrays) as (request, seconds):
            results = [
                (ports[at], as_array(request.get_output_tensor(at), ports[at].datatype))
                for at in wanted
            ]
            if not postprocess:
                rows = len(arrays[0]) if arrays and arrays[0].ndim else 0
                return write_outputs(job, results, rows, seconds)
            # Copies, since the handler may keep them.
            outputs = {p.name: np.array(to_numbers(array, p.datatype)) for p, array in results}
        reply = postprocess(outputs, body)
        return Inferred(job=job.job, outputs=[], buffers=[], seconds=seconds, reply=reply)

    def output_for(self, arrays: list[Array], position: int) -> Array:
        """A copy of one output, for inputs that have the ports' datatypes."""
        datatype = self.graph.outputs[position].datatype
        with self._inference(arrays) as (request, _):
            output = as_array(request.get_output_tensor(position), datatype)
            return np.array(to_numbers(output, datatype))

    @contextlib.contextmanager
    def _inference(self, arrays: list[Array]) -> Iterator[tuple[Any, float]]:
        """Run the model. Yields the request, valid until the `with` ends, and its seconds."""
        with self._lock:
            request, idle = self._request_for(arrays), self._idle
        try:
            seconds = self._run(request, arrays)
        except BadJob:
            # A failure breaks the CPU plugin's graph for every request that shares it, so the
            # cause may be another request. This one is tried again alone, on a fresh graph.
            with self._lock:
                self._compile(self._current_model)
                request, idle = self._request_for(arrays), self._idle
                try:
                    seconds = self._run(request, arrays)
                except BadJob:
                    self._compile(self._current_model)
                    raise
        yield request, seconds
        if self._current_model.get_sinks():  # One caller must not see the state that another left.
            request.reset_state()
        idle.append(request)

    def _run(self, request: Any, arrays: list[Array]) -> float:
        began = time.perf_counter()
        try:
            for at, (port, array) in enumerate(zip(self.graph.inputs, arrays, strict=True)):
                request.set_input_tensor(at, as_tensor(array, port.datatype))
            request.start_async()
            request.wait()
        except RuntimeError as error:
            # On a GPU or an NPU the device itself may have failed, which must end the worker.
            if self._order.device != "CPU" and "shape" not in str(error).lower():
                raise
            shapes = ", ".join(str(list(array.shape)) for array in arrays)
            raise BadJob(f"the model cannot take {shapes}: {plain_message(error)}") from None
        return time.perf_counter() - began

    def _request_for(self, arrays: list[Array]) -> Any:
        shapes = [ov.PartialShape(list(array.shape)) for array in arrays]
        if not all(own.compatible(s) for own, s in zip(self._shapes, shapes, strict=True)):
            self._reshape(shapes)
        return self._idle.pop() if self._idle else self._compiled.create_infer_request()

    def _reshape(self, shapes: list[Any]) -> None:
        model = self.graph.model.clone()
        try:
            model.reshape(dict(enumerate(shapes)))
            self._compile(model)
        except RuntimeError as error:
            asked = ", ".join(map(str, shapes))
            raise BadJob(f"the model cannot take {asked}: {plain_message(error)}") from None

    def _compile(self, model: ov.Model) -> None:
        properties = dict(self._order.properties)
        if self._order.device == "CPU":
            properties.setdefault("CPU_RUNTIME_CACHE_CAPACITY", 500)
        self._compiled = core().compile_model(model, self._order.device, properties)
        self._shapes = [each.get_partial_shape() for each in model.inputs]
        self._current_model = model
        self._idle: list[Any] = []
