"""Whether an import without a copy is as right and as quick as one with a copy."""

import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ovswap.worker.text.decoding.self_test import ProbeLogits
from ovswap.worker.text.result_files import Versioned, read_result

VERSION = 1
"""Raise this when the trial changes, or the way in which a blob is imported."""

_MAX_LOGIT_ERROR = 0.02
"""As a share of the logits' spread. It is not zero, because the plugin swaps in kernels that round
differently whenever it has finished compiling them."""
_MAX_SLOWDOWN = 1.02


class Verdict(Versioned, frozen=True):
    problem: str | None
    """None if loads should do without a copy."""
    copying_step_seconds: float | None = None
    zero_copy_step_seconds: float | None = None

    def describe(self) -> str:
        outcome = "later loads will leave the weights in the compile cache"
        if self.problem:
            outcome = f"loads will go on copying the weights, because {self.problem}"
        if self.copying_step_seconds is None or self.zero_copy_step_seconds is None:
            return outcome
        return (
            f"{outcome} (a step took {self.zero_copy_step_seconds * 1000:.1f} ms without a copy, "
            f"and {self.copying_step_seconds * 1000:.1f} ms with one)"
        )


class Steps(NamedTuple):
    """What one import gave for the trial's tokens."""

    logits: list[ProbeLogits]
    seconds: list[float]


def read_verdict(file: Path) -> Verdict | None:
    return read_result(file, Verdict, VERSION)


def judge(copying: Steps, zero_copy: Steps) -> Verdict:
    copying_seconds = statistics.median(copying.seconds)
    zero_copy_seconds = statistics.median(zero_copy.seconds)
    expected = np.vstack(copying.logits)
    with np.errstate(invalid="ignore"):
        errors = (np.vstack(zero_copy.logits) - expected).std(axis=1)
        # Written so that an error which is not a number fails too.
        is_right = (errors <= _MAX_LOGIT_ERROR * expected.std(axis=1)).all()
    problem = None
    if not is_right:
        problem = "the logits differ without a copy"
    elif zero_copy_seconds > _MAX_SLOWDOWN * copying_seconds:
        problem = "steps are slower without a copy"
    return Verdict(VERSION, problem, copying_seconds, zero_copy_seconds)
