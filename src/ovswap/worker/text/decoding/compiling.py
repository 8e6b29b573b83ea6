"""Compile a language model, or import it from the compile cache."""

import contextlib
import io
import os
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovswap.protocol.loading import Load
from ovswap.protocol.zero_copy import ZeroCopyStatus
from ovswap.system.private_files import make_private_folder
from ovswap.worker.cache_files.disk_budget import DISK_BUDGET
from ovswap.worker.cache_files.writing import atomic_write, discard
from ovswap.worker.devices import core
from ovswap.worker.failures import is_crowded_out
from ovswap.worker.mapped.blob_notes import read_notes, write_notes
from ovswap.worker.mapped.rewriting import carries_head_sizes
from ovswap.worker.mapped.weights_file import KERNEL_PROPERTIES, WeightsFile
from ovswap.worker.parking.spans import size_of
from ovswap.worker.text.attention.check import AttentionCheck
from ovswap.worker.text.decoding.long_rope import with_precise_angles
from ovswap.worker.text.decoding.rope_tables import repeat_rope_tables
from ovswap.worker.text.decoding.zero_points import separate_uniform_zero_points
from ovswap.worker.text.defaults import device_properties
from ovswap.worker.text.zero_copy.importer import DeviceImporter
from ovswap.worker.text.zero_copy.plugin import pad_to_page, supports_zero_copy

SCORED = "scored"
"""The input that says which tokens get logits."""


class CachedModel:
    """A compiled language model. With mapped weights, its blob holds little more than the graph."""

    def __init__(
        self,
        order: Load,
        properties: dict[str, Any],
        check: AttentionCheck,
        prepare: Callable[[ov.Model], None],
        blob_name: str,
        added_inputs: Collection[str] = (SCORED,),
    ) -> None:
        """`prepare` applies the check to the model, and makes any other changes to it and to the
        properties before it is compiled. A blob that lacks its `added_inputs` is not used."""
        self._added_inputs = added_inputs
        self._order = order
        self._check = check
        self._prepare = prepare
        self._widens_angles = bool(order.short_rope_length) and order.device != "CPU"
        self._mappings: list[ov.Tensor] = []
        self._importer = DeviceImporter(order)
        self._file = order.language_model
        self._weights = WeightsFile(self._file.with_suffix(".bin")) if order.maps_weights else None
        self._properties = properties
        self._blob_name = f"precise-{blob_name}" if self._widens_angles else blob_name
        if self._weights:
            properties |= KERNEL_PROPERTIES
        began = time.perf_counter()
        self.compiled: Any = self._import(properties) if check.result else None
        self.was_imported = self.compiled is not None
        self.is_unsaved = self.compiled is None and self._blob is not None
        self._exported: io.BytesIO | None = None
        if self.compiled is None:
            self.compiled = self._compile()
            if self._blob:  # Only now is it sure that the blob was at fault, and not the device.
                discard(self._blob)
                self._importer.forget_verdict(self._blob)
        self.seconds = time.perf_counter() - began
        """OpenVINO's time to import or compile it."""

    @property
    def _blob(self) -> Path | None:
        if not (self._order.storage and self._order.uses_compile_cache):
            return None
        return Path(self._order.storage.compiled, self._check.marked(self._blob_name))

    @property
    def zero_copy(self) -> ZeroCopyStatus:
        blob = self._blob
        return self._importer.status(blob, self._properties) if blob else ZeroCopyStatus()

    def new_request(self) -> Any:
        if self._weights:
            return self._weights.new_request(self.compiled)
        return self.compiled.create_infer_request()

    def read(self) -> ov.Model:
        file = self._file
        if self._weights:
            model = self._weights.read_model(file.read_bytes())
        elif self._widens_angles:
            model = core().read_model(
                with_precise_angles(file), self._map(file.with_suffix(".bin"))
            )
        else:
            model = core().read_model(file)
        self._prepare(model)
        return model

    def save(self) -> None:
        self.is_unsaved = False
        exported, self._exported = self._exported, None
        assert self._blob is not None
        mapped = self._weights.multiplied if self._weights else []
        with contextlib.suppress(OSError, RuntimeError):  # Without a cache, loads are only slower.
            size = self._file.with_suffix(".bin").stat().st_size * 21 // 20 - size_of(mapped)
            # Any blob under the plain name is an earlier release's, perhaps of a wrong graph.
            discard(self._blob.with_name(self._blob_name))
            with DISK_BUDGET.reserve(size) as is_granted:
                if not is_granted:
                    return
                make_private_folder(self._blob.parent)
                if self._weights:
                    given = self._order.properties
                    chosen = {k: v for k, v in self._properties.items() if k not in given}
                    write_notes(self._blob, mapped, chosen)
                with atomic_write(self._blob) as unfinished, unfinished.open("wb") as file:
                    if exported:
                        file.write(exported.getbuffer())
                    else:
                        self.compiled.export_model(_FileStream(file))
                    if supports_zero_copy(self._order.device):
                        pad_to_page(file)
                    file.flush()
                    os.fsync(file.fileno())

    def _compile(self) -> Any:
        model = self.read()
        if self._order.device == "CPU":
            repeat_rope_tables(model)
        else:
            separate_uniform_zero_points(model)
        if self._weights:
            self._weights.use_native_kernels(model)
        compiled = core().compile_model(model, self._order.device, self._properties)
        if not carries_head_sizes(model):
            return compiled
        # An import drops what carries them, which would add a few percent to every step.
        self._exported = compiled.export_model()
        try:
            return core().import_model(self._exported, self._order.device, self._properties)
        except RuntimeError:  # The plugin cannot import experts that it has fused itself.
            self._exported, self.is_unsaved = None, False
            return compiled

    def _map(self, file: Path) -> ov.Tensor:
        # The model's constants alias this mapping. OpenVINO refuses one that is read-only.
        self._mappings.append(ov.Tensor(np.memmap(file, np.uint8, "c"), shared_memory=True))
        return self._mappings[-1]

    def _import(self, properties: dict[str, Any]) -> Any:
        if self._blob is None or not self._blob.exists():
            return None
        try:
            os.utime(self._blob)
            if self._weights:
                notes = read_notes(self._blob)
                self._weights.multiplied = notes.multiplied
                for name, default in notes.default_properties.items():
                    properties.setdefault(name, default)
            if self._order.device == "CPU":
                compiled = core().import_model(self._map(self._blob), "CPU", properties)
            else:
                compiled = self._importer.import_model(self._blob, properties)
            if input_names(compiled).issuperset(self._added_inputs):
                return compiled
            del compiled  # An earlier release made it.
        except (OSError, RuntimeError, ValueError) as error:
            if is_crowded_out(self._order, error):
                raise
            print(f"The compile cache was not usable: {error}", file=sys.stderr, flush=True)
        self._mappings.clear()
        self._importer.release()
        return None


class _FileStream(io.BytesIO):
    """OpenVINO exports only to a BytesIO, which would keep a second copy of the weights."""

    def __init__(self, file: io.BufferedWriter) -> None:
        super().__init__()
        self._file = file

    def write(self, content: Any) -> int:
        return self._file.write(content)

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(position, whence)

    def tell(self) -> int:
        return self._file.tell()


def own_properties(order: Load) -> dict[str, Any]:
    """Without `CACHE_DIR`, whose place `CachedModel` takes."""
    return {name: each for name, each in device_properties(order).items() if name != "CACHE_DIR"}


def input_names(model: Any) -> set[str]:
    """Of a model or a compiled one. An input can have several."""
    return {name for port in model.inputs for name in port.get_names()}


def named_input(name: str, shape: list[int], dtype: type) -> ov.Node:
    parameter = ops.parameter(shape, dtype, name=name)
    parameter.output(0).set_names({name})
    return parameter


def score_only(
    model: ov.Model, shape: list[int], choose: Callable[[ov.Output, ov.Node], ov.Node]
) -> None:
    """Add the input `SCORED`, which `choose` applies to the tokens' last hidden states.

    Scoring every token of a prompt would cost time, and a vocabulary's worth of memory for each.
    """
    consumer = node = model.output(0).get_node()
    for _ in range(5):  # A bias, a scale or a soft cap can follow the projection.
        if node.get_type_name() == "MatMul" and len(node.input(0).get_partial_shape()) == 3:
            consumer = node
            break
        if node.get_input_size():
            node = node.input_value(0).get_node()
    scored = named_input(SCORED, shape, np.int64)
    consumer.input(0).replace_source_output(choose(consumer.input_value(0), scored).output(0))
    model.add_parameters([scored])
    model.validate_nodes_and_infer_types()
