"""Import one stateful model's blob both ways, and run the two in turns."""

import time
from pathlib import Path

import numpy as np

from ovswap.protocol.zero_copy import PROOF_FILE, ZeroCopyTrial
from ovswap.worker.failures import plain_message
from ovswap.worker.text.decoding.self_test import DETOUR, OPENING
from ovswap.worker.text.result_files import write_result
from ovswap.worker.text.stateful.context import Context
from ovswap.worker.text.zero_copy.plugin import import_blob
from ovswap.worker.text.zero_copy.verdict import VERSION, Steps, Verdict, judge

_WARM_UP_TOKENS, _TIMED_TOKENS = DETOUR[:8], DETOUR * 2


class _Candidate:
    """One of the two imports, after its warm-up."""

    def __init__(self, trial: ZeroCopyTrial, *, zero_copy: bool) -> None:
        self.blob = import_blob(
            Path(trial.blob), trial.device, trial.properties, zero_copy=zero_copy
        )
        self._context = Context(
            self.blob.compiled.create_infer_request, is_readable=False, seconds_per_token=0
        )
        self.steps = Steps([], [])
        for tokens in OPENING, *([token] for token in _WARM_UP_TOKENS):
            self.step(tokens)
        self.steps.seconds.clear()

    def step(self, tokens: list[int]) -> None:
        began = time.perf_counter()
        logits = self._context.extend(tokens)
        self.steps.seconds.append(time.perf_counter() - began)
        self.steps.logits.append(logits.astype(np.float64))


class Trial:
    """Keeps both imports until the process ends, since a plugin can hang in its destructors."""

    def __init__(self, order: ZeroCopyTrial) -> None:
        """If this fails, the device or the blob is at fault, and nothing is recorded."""
        self._order = order
        self._copying = _Candidate(order, zero_copy=False)

    def run(self) -> Verdict:
        file = Path(self._order.blob).with_name(PROOF_FILE)
        write_result(file, Verdict(VERSION, "a trial without a copy crashed or hung"))
        try:
            verdict = self._compare()
        except RuntimeError as error:
            verdict = Verdict(
                VERSION, f"a trial failed without a copy: {plain_message(error)[:300]}"
            )
        write_result(file, verdict)
        return verdict

    def _compare(self) -> Verdict:
        self._zero_copy = _Candidate(self._order, zero_copy=True)
        if not self._zero_copy.blob.is_zero_copy:
            return Verdict(VERSION, "the plugin copies them even when it is asked not to")
        turns = [self._copying, self._zero_copy]
        for token in _TIMED_TOKENS:
            for candidate in turns:
                candidate.step([token])
            turns.reverse()  # So that neither always goes first.
        return judge(self._copying.steps, self._zero_copy.steps)
