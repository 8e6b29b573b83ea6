"""Compile a constraint as the decode loop will.

Single bytes stand in for the model's vocabulary. That matters only to the work for each token,
which llguidance limits by itself.
"""

from llguidance import LLTokenizer

from ovswap.protocol.constraints import Constraint
from ovswap.worker.text.decoding.lark import check, new_matcher

_BYTES = LLTokenizer("byte")


def try_llguidance(constraint: Constraint) -> None:
    matcher = new_matcher(_BYTES, constraint)
    matcher.compute_bitmask()
    check(matcher)
