"""A model that reads a batch of texts in one pass."""

from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from ovswap.protocol.base import Property
from ovswap.protocol.loading import Load
from ovswap.worker.devices import core
from ovswap.worker.mapped.weights_file import KERNEL_PROPERTIES, WeightsFile

Tokens = NDArray[np.int64]


class EncoderModel:
    """Change `graph` as needed, then call `compile`."""

    def __init__(self, order: Load) -> None:
        file = Path(order.path, "openvino_model.xml")
        self._device = order.device
        self._weights = WeightsFile(file.with_suffix(".bin")) if order.maps_weights else None
        self.graph: ov.Model = (
            self._weights.read_model(file.read_bytes())
            if self._weights
            else core().read_model(file)
        )
        self.inputs = [each.get_any_name() for each in self.graph.inputs]

    def compile(self, properties: dict[str, Property]) -> None:
        if self._weights:
            self._weights.take_over(self.graph)
            compiled = core().compile_model(self.graph, "CPU", KERNEL_PROPERTIES | properties)
            self._request = self._weights.new_request(compiled)
        else:
            compiled = core().compile_model(self.graph, self._device, properties)
            self._request = compiled.create_infer_request()
        del self.graph

    def infer(self, ids: Tokens, mask: Tokens, token_types: Tokens) -> NDArray[Any]:
        values = {
            "input_ids": ids,
            "attention_mask": mask,
            "token_type_ids": token_types,
            "position_ids": mask.cumsum(1) - mask,
            "beam_idx": np.zeros(len(mask), np.int32),
        }
        output: NDArray[Any] = self._request.infer({name: values[name] for name in self.inputs})[0]
        if "beam_idx" in self.inputs:
            self._request.reset_state()
        return output
