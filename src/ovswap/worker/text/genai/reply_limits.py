"""End a reply where the model's context does, when only GenAI can count the prompt's tokens."""

import sys

import msgspec

from ovswap.protocol.text import Sampling

UNLIMITED = 2 * sys.maxsize + 1
"""GenAI ends a reply at `max_length` only if `max_new_tokens` has this value."""


def within(sampling: Sampling, room: int) -> Sampling:
    return msgspec.structs.replace(
        sampling,
        max_tokens=min(sampling.max_tokens, room),
        min_tokens=min(sampling.min_tokens, room),
    )


def is_too_long(error: RuntimeError) -> bool:
    """Whether GenAI has refused a prompt of `max_length` tokens or more."""
    return "max_length" in str(error)
