"""Pad rows of tokens into the tensors that an export from transformers takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ovswap.protocol.retrieval import TokenRow


def padded_inputs(
    rows: list[TokenRow], length: int, pad_id: int, *, pads_left: bool = False
) -> dict[str, NDArray[Any]]:
    """By input name. A model takes some of them."""
    ids = np.full((len(rows), length), pad_id, np.int64)
    mask, token_types = np.zeros_like(ids), np.zeros_like(ids)
    for at, row in enumerate(rows):
        span = slice(length - len(row), None) if pads_left else slice(len(row))
        ids[at, span] = np.frombuffer(row.ids, np.int32)
        token_types[at, span] = np.frombuffer(row.types, np.uint8)
        mask[at, span] = 1
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "token_type_ids": token_types,
        "position_ids": mask.cumsum(1) - mask,
        "beam_idx": np.zeros(len(rows), np.int32),
    }
