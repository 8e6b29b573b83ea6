"""Score documents against a query with a reranking model."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai

from ovswap.protocol.base import Property
from ovswap.protocol.loading import Load
from ovswap.worker.retrieval.encoder_model import EncoderModel


class CrossEncoder:
    """Does the job of GenAI's rerank pipeline, which cannot fix its shapes for an NPU, and which
    takes the sigmoid on the device, where f16 rounds the best scores to 1 and the worst to 0."""

    def __init__(self, order: Load, properties: dict[str, Property], *, is_static: bool) -> None:
        folder = Path(order.path)
        # Qwen3's rerankers read the query and the document as one text.
        reads_pairs = json.loads((folder / "config.json").read_bytes()).get("model_type") != "qwen3"
        self._tokenizer = genai.Tokenizer(folder, add_second_input=reads_pairs)
        self._padding: dict[str, Any] = {
            "truncation": True,
            "max_length": order.max_length,
            "pad_to_max_length": is_static,
            # A decoder's verdict is read from the last position, and an encoder's from the first.
            "padding_side": "left" if order.pooling == "last" else "right",
        }
        model = self._model = EncoderModel(order)
        if len(model.graph.output(0).get_partial_shape()) == 3:
            _keep_only_verdict(model.graph, self._tokenizer.get_vocab())
        if is_static:
            shape = [1, order.max_length]
            model.graph.reshape(
                {name: [1] if name == "beam_idx" else shape for name in model.inputs}
            )
        model.compile(properties)

    def score(self, query: str, documents: list[str]) -> list[float]:
        """Between 0 and 1, or NaN where the model overflowed."""
        if self._tokenizer.supports_paired_input():
            tokens = self._tokenizer.encode([query], documents, **self._padding)
        else:
            tokens = self._tokenizer.encode([query + each for each in documents], **self._padding)
        mask = tokens.attention_mask.data
        token_types = np.zeros_like(mask)
        if "token_type_ids" in self._model.inputs:  # GenAI keeps the tokenizer's own from Python.
            query_length = self._tokenizer.encode(query).input_ids.shape[1]
            token_types = mask * (mask.cumsum(1) > query_length)
        logits = self._model.infer(tokens.input_ids.data, mask, token_types).astype(np.float64)
        if logits.shape[1] == 1:  # A sigmoid is a softmax against zero.
            logits = np.hstack([np.zeros_like(logits), logits])
        logits[~np.isfinite(logits)] = np.nan
        weights = np.exp(logits - logits.max(1, keepdims=True))
        scores: list[float] = (weights[:, 1] / weights.sum(1)).tolist()
        return scores


def _keep_only_verdict(model: ov.Model, vocabulary: dict[bytes, int]) -> None:
    """A language model's verdict is its logits for "no" and "yes" at the last position."""
    result = model.get_results()[0].input(0)
    last = ops.gather(result.get_source_output(), np.array(-1), np.array(1))
    answers = np.array([vocabulary[b"no"], vocabulary[b"yes"]])
    result.replace_source_output(ops.gather(last, answers, np.array(1)).output(0))
    model.validate_nodes_and_infer_types()
