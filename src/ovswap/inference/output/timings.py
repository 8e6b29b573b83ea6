"""How fast a generation went, from the moment that its model was ready."""

import time

from ovswap.protocol.text import Tokens


class Timings:
    def __init__(self) -> None:
        self.prefill_seconds = self.generating_seconds = 0.0
        self.decode_tokens = 0
        """Those after the first report, which came with the reading of the prompt."""
        self.num_draft_tokens = self.num_accepted_tokens = 0
        self._began = time.perf_counter()

    def note(self, tokens: Tokens) -> None:
        elapsed = time.perf_counter() - self._began
        if self.prefill_seconds:
            self.generating_seconds = elapsed - self.prefill_seconds
            self.decode_tokens += len(tokens.ids)
        else:
            self.prefill_seconds = elapsed
        self.num_draft_tokens += tokens.num_draft_tokens
        self.num_accepted_tokens += tokens.num_accepted_tokens
