"""The embedder and the reranker. Each runs a batch of token rows in one forward pass."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from numpy.typing import NDArray

from ovswap.protocol.base import Property
from ovswap.protocol.loading import Load
from ovswap.protocol.retrieval import Encode, TokenRow
from ovswap.worker.devices import core
from ovswap.worker.engines.token_batches import padded_inputs
from ovswap.worker.mapped.weights_file import KERNEL_PROPERTIES, WeightsFile
from ovswap.worker.retrieval.later_layers import LaterLayers


class _Encoder:
    """Pads rows into a batch and runs it. Change `graph` as needed, then call `compile`."""

    def __init__(self, order: Load) -> None:
        file = Path(order.path, "openvino_model.xml")
        self._device = order.device
        self._weights = WeightsFile(file.with_suffix(".bin")) if order.maps_weights else None
        if self._weights:
            self.graph: ov.Model = self._weights.read_model(file.read_bytes())
        else:
            self.graph = core().read_model(file)
        self._inputs = [each.get_any_name() for each in self.graph.inputs]
        self._fixed_length: int | None = None
        # Some models find a text's end, or count its positions, by this token.
        pad_id = json.loads(file.with_name("config.json").read_bytes()).get("pad_token_id")
        self._pad_id = pad_id if isinstance(pad_id, int) and pad_id >= 0 else 0

    def compile(self, properties: dict[str, Property], fixed_length: int | None) -> None:
        """With a fixed length, it takes one row at a time and pads it to that."""
        self._fixed_length = fixed_length
        if fixed_length:
            self.graph.reshape(
                {name: [1] if name == "beam_idx" else [1, fixed_length] for name in self._inputs}
            )
        if self._weights:
            self._weights.use_native_kernels(self.graph)
            compiled = core().compile_model(self.graph, "CPU", KERNEL_PROPERTIES | properties)
            self._request = self._weights.new_request(compiled)
        else:
            compiled = core().compile_model(self.graph, self._device, properties)
            self._request = compiled.create_infer_request()
        del self.graph

    def infer(self, rows: list[TokenRow], *, pads_left: bool = False) -> list[NDArray[Any]]:
        """The graph's outputs, which are valid until the next call."""
        length = self._fixed_length or max(map(len, rows))
        values = padded_inputs(rows, length, self._pad_id, pads_left=pads_left)
        inputs = {name: values[name] for name in self._inputs}
        outputs = list(self._request.infer(inputs, share_outputs=True).values())
        if "beam_idx" in self._inputs:
            self._request.reset_state()
        return outputs


class Embedder:
    """Makes a vector of each row.

    GenAI's pipeline takes neither token ids, the native kernels nor a graph that pools by itself.
    """

    def __init__(self, order: Load, properties: dict[str, Property], *, is_static: bool) -> None:
        self._model = _Encoder(order)
        self._states_output = self._pooled_output = None
        for at, output in enumerate(self._model.graph.outputs):
            if "sentence_embedding" in output.get_names():
                self._pooled_output = at
            elif len(output.get_partial_shape()) == 3 and "logits" not in output.get_names():
                self._states_output = at if self._states_output is None else self._states_output
        if self._states_output is None and self._pooled_output is None:
            raise RuntimeError(
                "its graph gives no hidden states; export it for the feature-extraction task"
            )
        self._layers = LaterLayers(Path(order.path)) if self._pooled_output is None else None
        fixed_length = order.max_length if is_static else None
        is_plain_decoder = order.pooling == "last" and self._pooled_output is None
        if fixed_length and order.device == "NPU" and is_plain_decoder:
            properties, fixed_length = _npu_decoder_properties(fixed_length) | properties, None
        self._model.compile(properties, fixed_length)

    def warm_up_job(self, row: TokenRow) -> Encode:
        return Encode(rows=[row], pooling="mean" if self._pooled_output is None else None)

    def encode(self, batch: list[tuple[Encode, TokenRow]]) -> list[list[float]]:
        outputs = self._model.infer([row for _, row in batch])
        vectors = []
        for at, (job, row) in enumerate(batch):
            output = self._states_output if job.pooling else self._pooled_output
            assert output is not None
            values = outputs[output][at]
            vectors.append(_pool(values[: len(row)], job) if job.pooling else values)
        finished = self._layers.apply(np.stack(vectors)) if self._layers else vectors
        return [vector.tolist() for vector in finished]


def _pool(states: NDArray[Any], job: Encode) -> Any:
    states = states[min(job.unpooled_tokens, len(states) - 1) :]
    if job.pooling == "mean":
        return states.mean(0, dtype=np.float32)
    return states[0 if job.pooling == "cls" else -1]


def _npu_decoder_properties(length: int) -> dict[str, Property]:
    """With these, the NPU plugin fixes a decoder's shapes itself, and reads a text in chunks."""
    return {
        "NPU_USE_NPUW": "YES",
        "NPUW_LLM": "YES",
        "NPUW_TEXT_EMBED": "YES",
        "NPUW_LLM_SHARED_HEAD": "NO",
        "NPUW_LLM_BATCH_DIM": "0",
        "NPUW_LLM_SEQ_LEN_DIM": "2",
        "NPUW_LLM_MAX_PROMPT_LEN": str(length),
        "NPUW_LLM_MIN_RESPONSE_LEN": str(length),
    }


class CrossEncoder:
    """Scores rows that each hold a query and a document.

    GenAI's pipeline cannot fix its shapes for an NPU, and takes the sigmoid on the device, where
    f16 rounds the top scores to 1 and the lowest to 0.
    """

    def __init__(self, order: Load, properties: dict[str, Property], *, is_static: bool) -> None:
        self._model = _Encoder(order)
        self._is_language_model = len(self._model.graph.output(0).get_partial_shape()) == 3
        if self._is_language_model:
            _keep_last_position(self._model.graph)
        # A decoder's score is read from the last position, and an encoder's from the first.
        self._pads_left = self._is_language_model or order.pooling == "last"
        self._model.compile(properties, order.max_length if is_static else None)

    def warm_up_job(self, row: TokenRow) -> Encode:
        return Encode(rows=[row], answers=(0,))

    def encode(self, batch: list[tuple[Encode, TokenRow]]) -> list[list[float]]:
        outputs = self._model.infer([row for _, row in batch], pads_left=self._pads_left)
        return [
            [_score(logits[list(job.answers)] if self._is_language_model else logits)]
            for (job, _), logits in zip(batch, outputs[0], strict=True)
        ]


def _score(logits: NDArray[Any]) -> float:
    """Between 0 and 1, or NaN where the model overflowed."""
    if not np.isfinite(logits).all():
        return np.nan
    # A sigmoid is a softmax against zero.
    wide = np.array([0, *logits] if len(logits) == 1 else logits, np.float64)
    weights = np.exp(wide - wide.max())
    return float(weights[1] / weights.sum())


def _keep_last_position(model: ov.Model) -> None:
    result = model.get_results()[0].input(0)
    last = ops.gather(result.get_source_output(), np.array(-1), np.array(1))
    result.replace_source_output(last.output(0))
    model.validate_nodes_and_infer_types()
