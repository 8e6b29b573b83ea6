"""Read a model, and give its inputs the names, layouts and shapes that its config asks for."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import openvino as ov
from openvino.preprocess import ColorFormat, PrePostProcessor

from ovswap.config.text_files import read_text
from ovswap.protocol.loading import Load
from ovswap.protocol.tensors import EVERY_INPUT, Signature, TensorOptions, TensorSpec
from ovswap.worker.devices import core
from ovswap.worker.tensors.datatypes import datatype_of, element_type_of

AUTO = "auto"


@dataclass(frozen=True)
class Port:
    """An input or an output, as clients see it."""

    name: str
    datatype: str
    shape: Any
    """What a request may send, as a PartialShape."""
    layout: str | None = None

    @property
    def spec(self) -> TensorSpec:
        sizes = self.shape if self.shape.rank.is_static else [ov.Dimension()]
        shape = [size.get_length() if size.is_static else -1 for size in sizes]
        return TensorSpec(self.name, self.datatype, shape)

    def __str__(self) -> str:
        return f"{self.name} ({self.datatype}, shape {str(self.shape).replace('?', '-1')})"


@dataclass(frozen=True)
class Graph:
    """A model that is ready to compile, with its ports in the model's order."""

    model: ov.Model
    inputs: list[Port]
    outputs: list[Port]

    @property
    def signature(self) -> Signature:
        return Signature([p.spec for p in self.inputs], [p.spec for p in self.outputs])


class _Renames(msgspec.Struct):
    inputs: dict[str, str] = {}
    outputs: dict[str, str] = {}


def read_graph(order: Load) -> Graph:
    file, options = Path(order.path), order.tensors or TensorOptions()
    model, renames = _read_model(file), _read_renames(file.with_name("mapping_config.json"))
    inputs = _names(model.inputs, renames.inputs, "input")
    outputs = _names(model.outputs, renames.outputs, "output")
    layouts = _by_position("layout", options.layouts, model.inputs, inputs, outputs)
    output_layouts = {
        at: options.layouts[n] for at, n in enumerate(outputs) if n in options.layouts
    }
    shapes = _by_position("shape", options.shapes, model.inputs, inputs, [])
    model = _preprocessed(model, options, layouts, output_layouts)
    if fixed := {at: ov.PartialShape(s) for at, s in shapes.items() if s != AUTO}:
        model.reshape(fixed)
    batch = None if shapes else options.batch
    if batch and batch != AUTO:
        model.reshape(_with_batch(model, ov.Dimension(batch)))
    accepted = {at: each.get_partial_shape() for at, each in enumerate(model.inputs)}
    if batch == AUTO:
        accepted |= _with_batch(model, ov.Dimension())
    accepted |= {at: ov.PartialShape.dynamic(accepted[at].rank) for at in shapes.keys() - fixed}
    is_auto = batch == AUTO or len(fixed) < len(shapes)
    client_layouts = {at: layout.partition(":")[0] for at, layout in layouts.items()}
    input_ports = [
        Port(name, datatype_of(each.get_element_type()), accepted[at], client_layouts.get(at))
        for at, (name, each) in enumerate(zip(inputs, model.inputs, strict=True))
    ]
    output_ports = [
        Port(name, datatype_of(each.get_element_type()), _output_shape(each, batch, is_auto))
        for name, each in zip(outputs, model.outputs, strict=True)
    ]
    return Graph(model, input_ports, output_ports)


def _read_model(file: Path) -> ov.Model:
    source = file.parent if file.name == "saved_model.pb" else file
    try:
        return core().read_model(source)
    except RuntimeError:
        importlib.import_module("openvino_tokenizers")  # Gives new cores the string operations.
        return ov.Core().read_model(source)


def _read_renames(file: Path) -> _Renames:
    try:
        return msgspec.json.decode(read_text(file), type=_Renames) if file.exists() else _Renames()
    except msgspec.DecodeError as error:
        raise RuntimeError(f"{file}: {error}") from None


def _names(ports: list[Any], renames: dict[str, str], kind: str) -> list[str]:
    names = []
    for at, port in enumerate(ports):
        renamed = [renames[name] for name in sorted(port.get_names()) if name in renames]
        names.append(next(iter(renamed), port.get_any_name() if port.names else f"{kind}_{at}"))
    return names


def _by_position(
    option: str, values: dict[str, str], ports: list[Any], names: list[str], outputs: list[str]
) -> dict[int, str]:
    """An option's values by input position. Its keys may be the model's names or the client's."""
    positions = {name: at for at, port in enumerate(ports) for name in port.get_names()}
    positions |= {name: at for at, name in enumerate(names)}
    if unknown := values.keys() - {*positions, *outputs, EVERY_INPUT}:
        inputs = ", ".join(names)
        raise RuntimeError(f"its {option} names {min(unknown)!r}, but the inputs are {inputs}")
    every = dict.fromkeys(range(len(ports)), values[EVERY_INPUT]) if EVERY_INPUT in values else {}
    return every | {positions[name]: text for name, text in values.items() if name in positions}


def _preprocessed(
    model: ov.Model, options: TensorOptions, inputs: dict[int, str], outputs: dict[int, str]
) -> ov.Model:
    steps = PrePostProcessor(model)
    for side, layouts in (steps.input, inputs), (steps.output, outputs):
        for at, layout in layouts.items():
            client, _, own = layout.partition(":")
            side(at).tensor().set_layout(ov.Layout(client))
            side(at).model().set_layout(ov.Layout(own or client))
    if options.colours:
        steps.input().tensor().set_color_format(getattr(ColorFormat, options.colours[0]))
        steps.input().preprocess().convert_color(getattr(ColorFormat, options.colours[1]))
    if options.datatypes:
        steps.input().tensor().set_element_type(element_type_of(options.datatypes[0]))
        steps.input().preprocess().convert_element_type(element_type_of(options.datatypes[1]))
    for step, values in ("mean", options.mean), ("scale", options.scale):
        if values:
            getattr(steps.input().preprocess(), step)(list(values) if values[1:] else values[0])
    return steps.build()


def _with_batch(model: ov.Model, size: Any) -> dict[int, Any]:
    shapes = {}
    for at, port in enumerate(model.inputs):
        shape = port.get_partial_shape()
        if shape.rank.is_static and len(shape):
            sizes, layout = list(shape), port.get_node().get_layout()
            sizes[layout.get_index_by_name("N") if layout.has_name("N") else 0] = size
            shapes[at] = ov.PartialShape(sizes)
    return shapes


def _output_shape(port: Any, batch: str | None, is_auto: bool) -> Any:
    shape = port.get_partial_shape()
    if batch == AUTO and shape.rank.is_static and len(shape):
        return ov.PartialShape([ov.Dimension(), *list(shape)[1:]])
    return ov.PartialShape.dynamic(shape.rank) if is_auto else shape
