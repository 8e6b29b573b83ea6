"""The stateful cache's self-test: does an infer request continue from a state that was set?"""

import numpy as np

from ovswap.worker.text.decoding.self_test import DETOUR, OPENING, PROBE, ProbeLogits, error_of
from ovswap.worker.text.stateful.context import Context


def measure_errors(context: Context) -> dict[str, float]:
    """How far a restore and a cut move the logits. It leaves the context empty."""
    context.clear()
    after_nothing = _probe(context)
    context.clear()
    context.extend(OPENING)
    stored = list(context.slices(0))
    expected = _probe(context)
    context.extend(DETOUR)
    after_detour = _probe(context)
    context.cut_to(len(OPENING))
    results = {"cut": _probe(context)}
    context.clear()
    context.fill(OPENING, lambda index, into: np.copyto(into, stored[index]), np.float16)
    results["restore"] = _probe(context)
    context.clear()
    return {
        name: error_of(logits, expected, after_nothing, after_detour)
        for name, logits in results.items()
    }


def _probe(context: Context) -> ProbeLogits:
    """The logits after one token and after several, which plugins compute with other kernels."""
    return np.vstack([context.extend(part).astype(np.float64) for part in (PROBE[:1], PROBE[1:])])
