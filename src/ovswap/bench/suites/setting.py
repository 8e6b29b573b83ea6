"""What every suite is given."""

import random
import sys
from dataclasses import dataclass
from pathlib import Path

Messages = list[dict[str, str]]
Prompt = str | Messages

_WORDS = (  # noqa: SIM905
    "river stone market window garden letter winter bridge music paper island doctor morning "
    "engine forest kitchen silver travel number animal school coffee planet mirror"
).split()


@dataclass(frozen=True)
class Llama:
    program: Path
    model: Path
    """The first model as a GGUF file."""
    second_model: Path
    """What its router alternates with."""


@dataclass(frozen=True)
class Setting:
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
        return max(4, round(full * self.long_runs))


def words(count: int) -> str:
    return " ".join(random.choices(_WORDS, k=count))


def fresh_question(length: int = 3) -> Messages:
    """A repeated prompt would come from the prefix cache."""
    return [{"role": "user", "content": f"{words(length)}: tell me a story."}]


def fresh_prompt() -> str:
    """About eight tokens, with no template."""
    return f"{words(3)} is a fine title."


def announce(step: str) -> None:
    print(f"Measuring {step}", file=sys.stderr, flush=True)
