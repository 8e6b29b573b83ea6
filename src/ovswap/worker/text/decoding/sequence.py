"""One line of tokens that the decode loop is extending."""

from dataclasses import dataclass, field

from ovswap.protocol.text import Generate, Logprob
from ovswap.worker.text.decoding.cache import Handle, Scope
from ovswap.worker.text.decoding.lookup import Lookup
from ovswap.worker.text.decoding.sampler import Sampler


@dataclass(eq=False)
class Sequence:
    """A job's prompt and reply, or one of its beams. Preemption takes only its `handle` away."""

    job: Generate
    scope: Scope
    tokens: list[int]
    sampler: Sampler
    lookup: Lookup | None = None
    handle: Handle | None = None
    cached_tokens: int | None = None
    """How much of the prompt was found when it first started."""
    prompt_chances: list[Logprob] = field(default_factory=list)
    """Of the prompt's tokens after the first, until they are reported."""

    @property
    def held(self) -> int:
        return len(self.handle.tokens) if self.handle else 0

    @property
    def unread(self) -> int:
        """One while it is generating: the token that was sampled last."""
        return len(self.tokens) - self.held

    @property
    def is_scoring_prompt(self) -> bool:
        return self.job.sampling.prompt_logprobs and not self.sampler.generated

    @property
    def reusable(self) -> list[int]:
        """Logits are not cached, so every token that still needs them has to be read."""
        return self.tokens[: len(self.prompt_chances) if self.is_scoring_prompt else -1]
