"""Embed texts with the native kernels, which GenAI's pipeline cannot be given."""

import numpy as np
import openvino_genai as genai

from ovswap.protocol.base import Property
from ovswap.protocol.loading import Load
from ovswap.worker.retrieval.encoder_model import EncoderModel


class Embedder:
    """It has the method of GenAI's pipeline, and gives the same vectors."""

    def __init__(self, order: Load, properties: dict[str, Property]) -> None:
        self._order = order
        self._tokenizer = genai.Tokenizer(order.path)
        self._model = EncoderModel(order)
        self._model.compile(properties)

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        tokens = self._tokenizer.encode(
            texts, truncation=True, max_length=self._order.max_length, padding_side="right"
        )
        ids, mask = tokens.input_ids.data, tokens.attention_mask.data
        if not ids.size:  # No text has a token, and a model cannot read none.
            ids = mask = np.zeros((len(texts), 1), np.int64)
        states, lengths = self._model.infer(ids, mask, np.zeros_like(mask)), mask.sum(1)
        if self._order.pooling == "mean":
            sums = states.sum(1, where=mask[..., np.newaxis] > 0)
            vectors = sums / np.maximum(lengths, 1)[:, np.newaxis]
        else:
            last = np.maximum(lengths - 1, 0)
            vectors = states[np.arange(len(states)), last if self._order.pooling == "last" else 0]
        rows: list[list[float]] = vectors.tolist()
        return rows
