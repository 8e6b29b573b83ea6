"""LoRA adapters as inputs of the model, so that changing one needs no compiling."""

import re
from pathlib import Path
from typing import Any

import cachetools
import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovswap.model_files.adapter_files import (
    PROJECTION,
    WEIGHTS_FILE,
    read_adapter,
    stamp_of,
)
from ovswap.protocol.loading import ADAPTER_CACHE_BYTES
from ovswap.protocol.text import Adapter
from ovswap.system.writers import refuse_unfinished
from ovswap.worker.engines.base import BadJob
from ovswap.worker.stored_matrices import read_matrix
from ovswap.worker.text.decoding.compiling import named_input

_DOWN, _UP = "lora_down.", "lora_up."

Tensors = dict[str, ov.Tensor]


def add_adapter_inputs(model: ov.Model) -> None:
    """Every projection gets them, so an adapter that is added later needs no other model."""
    for node in model.get_ordered_ops():
        if match := re.fullmatch(PROJECTION, node.get_friendly_name()):
            source, output = node.input_value(0), node.output(0)
            widths = [each.get_partial_shape()[-1].get_length() for each in (source, output)]
            down = named_input(_DOWN + match[1], [-1, widths[0]], np.float32)
            up = named_input(_UP + match[1], [widths[1], -1], np.float32)
            readers = output.get_target_inputs()
            low = ops.matmul(ops.convert(source, np.float32), down, False, True)
            update = ops.convert(ops.matmul(low, up, False, True), output.get_element_type())
            total = ops.add(output, update).output(0)
            for reader in readers:
                reader.replace_source_output(total)
            model.add_parameters([down, up])


class Adapters:
    """Binds one adapter at a time to an infer request."""

    def __init__(self, request: Any, ports: list[Any], *, on_cpu: bool) -> None:
        self._request = request
        self._ports = {p.any_name: p for p in ports if p.any_name.startswith((_DOWN, _UP))}
        # The CPU plugin skips the work for a rank of 0, which the GPU plugin cannot take.
        rank = 0 if on_cpu else 1
        self._none = {
            name: ov.Tensor(np.zeros([d.get_min_length() or rank for d in port.partial_shape], "f"))
            for name, port in self._ports.items()
        }
        self._loaded = cachetools.LRUCache[Adapter, Tensors](ADAPTER_CACHE_BYTES, _cached_size)
        self._bound: Tensors = {}
        self._current: Adapter | None = None
        self._bind(self._none)

    def use(self, adapter: Adapter | None) -> None:
        """Raises BadJob."""
        if adapter != self._current:
            self._bind(self._none | self._tensors_of(adapter) if adapter else self._none)
            self._current = adapter

    def _bind(self, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            if self._bound.get(name) is not tensor:
                self._request.set_tensor(self._ports[name], tensor)
        self._bound = tensors

    def _tensors_of(self, adapter: Adapter) -> Tensors:
        if adapter not in self._loaded:
            self._loaded[adapter] = self._read(adapter)
        return self._loaded[adapter]

    def _read(self, adapter: Adapter) -> Tensors:
        """Copies, not a mapping, since training goes on writing to these files."""
        if not self._ports:
            raise BadJob("its base is still running with the settings from before its adapters")
        folder, tensors = Path(adapter.folder), {}
        try:
            refuse_unfinished([folder / WEIGHTS_FILE])
            for module, update in read_adapter(folder).updates.items():
                down, up = (read_matrix(folder / WEIGHTS_FILE, each) for each in update[:2])
                up *= update.scale
                tensors[_DOWN + module] = ov.Tensor(down, shared_memory=True)
                tensors[_UP + module] = ov.Tensor(up, shared_memory=True)
            if not adapter.stamp.startswith(stamp_of(folder)):
                raise ValueError("they have changed since the request began")
        except (OSError, ValueError) as error:
            raise BadJob(f"the adapter's files cannot be read: {error}") from None
        return tensors


def _cached_size(tensors: Tensors) -> int:
    """At most the whole cache, so that the latest adapter is always kept."""
    return min(ADAPTER_CACHE_BYTES, sum(int(each.byte_size) for each in tensors.values()))
