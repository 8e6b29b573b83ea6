"""Give a classifier its rows of tokens."""

import numpy as np

from ovswap.protocol.loading import ClassifierOptions
from ovswap.protocol.retrieval import TokenRow
from ovswap.worker.classification.graphs import fixed_size, logits_of
from ovswap.worker.engines.base import BadJob
from ovswap.worker.engines.token_batches import padded_inputs
from ovswap.worker.tensors.datatypes import Array
from ovswap.worker.tensors.model import TensorModel

_TRIAL_LENGTH = 32
_ROUNDING = 0.03
"""As a share of the largest logit. Padding that a model reads moves them by much more."""


class TextClassifier:
    """Pads texts into one batch, once it has seen that padding does not change this model's answer.

    It does change the answer of one with no attention mask, or that reads its last position.
    """

    def __init__(self, model: TensorModel, options: ClassifierOptions, max_length: int) -> None:
        self._trial_length = min(_TRIAL_LENGTH, max_length)
        self._model, self._pad_id = model, options.pad_id or 0
        self._fixed_length = fixed_size(model, axis=1)
        self._ignores_padding = False if options.pad_id is None else None

    def warm_up(self) -> None:
        self._model.warm_up()

    def prepare(self, row: TokenRow) -> TokenRow:
        if self._fixed_length and len(row) > self._fixed_length:
            raise BadJob(
                f"a text has {len(row)} tokens, but the model's graph takes {self._fixed_length}"
            )
        return row

    def logits(self, rows: list[TokenRow]) -> list[Array]:
        if len(rows) > 1 and self._ignores_padding is None:
            self._ignores_padding = self._try_padding(max(rows, key=len))
        if len(rows) > 1 and not self._ignores_padding:
            return [logits for row in rows for logits in self._infer([row], len(row))]
        return self._infer(rows, max(map(len, rows)))

    def _try_padding(self, row: TokenRow) -> bool:
        short = row[:-1][:3] + row[-1:]
        try:
            (alone,) = self._infer([short], len(short))
            padded, _ = self._infer([short, row], max(len(row), self._trial_length))
        except BadJob:
            return False
        return bool(np.abs(padded - alone).max() <= _ROUNDING * np.abs(alone).max())

    def _infer(self, rows: list[TokenRow], length: int) -> list[Array]:
        inputs = padded_inputs(rows, self._fixed_length or length, self._pad_id)
        logits = logits_of(self._model, inputs)
        per_token = logits.ndim == 3
        return [logits[at, : len(row)] if per_token else logits[at] for at, row in enumerate(rows)]
