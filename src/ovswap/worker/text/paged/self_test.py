"""The paged cache's self-test: does this device's attention read the blocks that it is given?"""

import numpy as np

from ovswap.worker.text.decoding.self_test import DETOUR, OPENING, PROBE, ProbeLogits, error_of
from ovswap.worker.text.paged.interface import BlockModel, Span

_LENGTH = len(OPENING) + len(PROBE)


def measure_errors(model: BlockModel) -> dict[str, float]:
    """How far each use of blocks moves the logits from those of one plain pass.

    It overwrites the first blocks, so it runs before the cache has any.
    """
    count = -(-_LENGTH // model.block_tokens)
    first, second = list(range(count)), list(reversed(range(count, 2 * count)))

    def run(*spans: Span) -> ProbeLogits:
        return model.run(list(spans)).astype(np.float64)

    def probe(blocks: list[int]) -> ProbeLogits:
        """One token and then several, which plugins compute with other kernels."""
        lone = run(Span(blocks, len(OPENING), PROBE[:1], 1))
        return np.vstack([lone, run(Span(blocks, len(OPENING) + 1, PROBE[1:], 1))])

    expected = run(Span(first, 0, OPENING + PROBE, len(PROBE)))[[0, -1]]
    results = {"cut": probe(first)}
    other = Span(second, 0, (DETOUR * 2)[: len(OPENING)] + PROBE, len(PROBE))
    mixed = run(Span(first, len(OPENING), PROBE, len(PROBE)), other)
    results["batch"], wrong = mixed[[0, len(PROBE) - 1]], mixed[[len(PROBE), -1]]
    parts = [[bytes(each) for each in part] for part in model.read(first)]
    for block, content in zip(second, zip(*parts, strict=True), strict=True):
        model.write(block, list(content))
    results["restore"] = probe(second)
    return {name: error_of(logits, expected, wrong) for name, logits in results.items()}
