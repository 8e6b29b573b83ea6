"""What every suite is given."""

import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Llama:
    program: Path
    model: Path
    """The first model as a GGUF file."""
    second_model: Path
    """What its router alternates with."""


@dataclass(frozen=True)
class Setting:
    """The options of one `ovswap bench`. `first` and `second` are the chat models' folders."""

    first: Path
    second: Path
    scratch: Path
    rounds: int
    long_runs: float
    """Scales the counts of the endurance measures; 1 is their full length."""
    llama: Llama | None = None
    trace: Path | None = None
    text: Path | None = None

    def count(self, full: int) -> int:
        """A long run's length, which `--quick` shortens."""
        return max(4, round(full * self.long_runs))


def announce(step: str) -> None:
    print(f"Measuring {step}", file=sys.stderr, flush=True)
