"""Jobs for models that take and give tensors."""

from typing import Any, Literal

import msgspec

from ovswap.protocol.base import Job, Outcome

EVERY_INPUT = ""
OWN_MODEL = -1
"""The `model_id` of a model that has its worker to itself."""
NON_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
"""JSON has no such numbers, so they are these strings, as in protobuf's JSON. Keyed by `str`."""


class TensorOptions(msgspec.Struct, frozen=True, kw_only=True):
    """How a config adapts a model's inputs to its clients.

    Shapes and sizes are in OpenVINO's notation, or "auto". Pairs are (client's, model's).
    """

    shapes: dict[str, str] = {}
    """By input name, or for `EVERY_INPUT`."""
    batch: str | None = None
    layouts: dict[str, str] = {}
    requests: int = 0
    mean: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    colours: tuple[str, str] | None = None
    datatypes: tuple[str, str] | None = None

    @property
    def prepares_inputs(self) -> bool:
        """Whether they change what a client's values mean, and not only their shape."""
        return bool(self.layouts or self.mean or self.scale or self.colours or self.datatypes)


class TensorSpec(msgspec.Struct, frozen=True):
    name: str
    datatype: str
    shape: list[int]


class Signature(msgspec.Struct, frozen=True):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]


class TensorData(TensorSpec, frozen=True):
    """A tensor in a message. Its content is the buffer at the same position in that message."""

    is_json: bool = False


class Infer(Job, frozen=True, kw_only=True):
    """Run a tensor model once. Answered by `Inferred`."""

    form: Literal["tensors", "rows", "columns"] = "tensors"
    """In TensorFlow Serving's two forms, the only buffer each way is JSON."""
    inputs: list[TensorData] = []
    buffers: list[Any]
    outputs: dict[str, bool] = {}
    """Those wanted, if not all, and whether each should be binary."""
    binary: bool = False
    continues_sequence: bool = False
    """The client expects the state that its last request left in the model."""
    model_id: int = OWN_MODEL
    body: bytes = b""
    """The request's JSON, for the model's handler."""

    def wants_json(self, output: str) -> bool:
        return not self.outputs.get(output, self.binary)


class Inferred(Outcome, frozen=True, kw_only=True):
    outputs: list[TensorData]
    buffers: list[bytes]
    seconds: float = 0
    reply: bytes | None = None
    """The JSON that the model's handler made of the outputs."""
