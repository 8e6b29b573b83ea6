"""The job for classifiers. The front tokenizes the texts, and gives the outputs their labels."""

from typing import Literal

from ovswap.protocol.base import Job
from ovswap.protocol.retrieval import TokenRow

Activation = Literal["softmax", "sigmoid", "none"]


class Classify(Job, frozen=True, kw_only=True):
    """Answered by `Encoded`. For a classifier, each input gets every label's score. For entities,
    each token gets two numbers: its likeliest label, and that label's score."""

    inputs: list[TokenRow | bytes]
    """Texts' tokens, or image files."""
    activation: Activation
