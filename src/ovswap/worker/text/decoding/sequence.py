"""The decode loop's state for one reply."""

from dataclasses import dataclass, field

from ovswap.protocol.text import Generate, Logprob
from ovswap.worker.text.decoding.cache import CacheHandle, CacheScope
from ovswap.worker.text.decoding.lookup import PromptLookup
from ovswap.worker.text.decoding.sampler import Sampler


@dataclass(eq=False)
class Sequence:
    """A job's prompt and reply, or one of its beams. Preemption takes only its `handle` away."""

    job: Generate
    scope: CacheScope
    tokens: list[int]
    sampler: Sampler
    lookup: PromptLookup | None = None
    handle: CacheHandle | None = None
    cached_tokens: int | None = None
    """How much of the prompt was found when it first started."""
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    """Of the prompt's tokens after the first, until they are reported."""

    @property
    def num_computed_tokens(self) -> int:
        return len(self.handle.tokens) if self.handle else 0

    @property
    def num_pending_tokens(self) -> int:
        """One while it is decoding: the token that was sampled last."""
        return len(self.tokens) - self.num_computed_tokens

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.job.sampling.prompt_logprobs and not self.sampler.generated

    @property
    def reusable(self) -> list[int]:
        """What may come from the cache. Logits are not cached, so tokens that need them cannot."""
        return self.tokens[: len(self.prompt_logprobs) if self.needs_prompt_logprobs else -1]
