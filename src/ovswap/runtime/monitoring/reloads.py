"""How the config's reloads went, for the log, listings and the metrics."""

import logging
import time
from collections import Counter
from dataclasses import dataclass
from typing import Literal

log = logging.getLogger("ovswap")

Outcome = Literal["accepted", "partly accepted", "refused"]


@dataclass(frozen=True)
class Reload:
    time: float
    outcome: Outcome
    problem: str | None


class Reloads:
    def __init__(self) -> None:
        self.last: Reload | None = None
        self.counts: Counter[tuple[Outcome]] = Counter()

    def refused(self, problem: str) -> None:
        log.error("Keeping the last good config: %s", problem)
        self._note("refused", problem)

    def accepted(self, problems: list[str]) -> None:
        """Each problem is one entry's, and has been logged."""
        log.info("Reloaded the config%s", ", but not all of it can be served" if problems else "")
        self._note("partly accepted" if problems else "accepted", "; ".join(problems) or None)

    def _note(self, outcome: Outcome, problem: str | None) -> None:
        self.last = Reload(time.time(), outcome, problem)
        self.counts[outcome,] += 1
