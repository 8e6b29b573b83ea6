"""The decode loop's state for one reply."""

from dataclasses import dataclass, field

from ovswap.protocol.text import Generate, Logprob
from ovswap.worker.text.decoding.cache import CacheHandle, CacheScope
from ovswap.worker.text.decoding.lookup import PromptLookup
from ovswap.worker.text.decoding.sampler import Sampler
from ovswap.worker.text.vision.prompt_pictures import PromptPictures

_MIN_CHECKPOINT_GAP = 32
"""A checkpoint costs a step, which takes about as long as reading this many tokens on a GPU."""


@dataclass(eq=False)
class Sequence:
    """A job's prompt and reply, or one of its beams. Preemption takes only its `handle` away."""

    job: Generate
    scope: CacheScope
    tokens: list[int]
    sampler: Sampler
    pictures: PromptPictures | None = None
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
    def first_decoded(self) -> int:
        """The place of the prompt's last token, whose logits began the reply."""
        return len(self.tokens) - len(self.sampler.generated) - 1

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.job.sampling.prompt_logprobs and not self.sampler.generated

    @property
    def reusable(self) -> list[int]:
        """What may come from the cache. Logits are not cached, so tokens that need them cannot."""
        return self.tokens[: len(self.prompt_logprobs) if self.needs_prompt_logprobs else -1]

    def plan_checkpoints(self) -> None:
        """Have a hybrid keep its state where later prompts are likely to leave this one: after
        the system prompt, before the generation prompt, and where this one has left another."""
        if self.handle is None or self.handle.branch_point is None:
            return
        prompt, ends_turn = self.job.prompt, set(self.job.sampling.stop_token_ids)
        turn_ends = [length for length, token in enumerate(prompt, 1) if token in ends_turn]
        wanted = {*turn_ends[:1], *turn_ends[-1:], self.handle.branch_point, len(prompt) - 1}
        last = self.num_computed_tokens
        for length in sorted(wanted):
            if last + _MIN_CHECKPOINT_GAP <= length < len(prompt):
                self.handle.checkpoints.append(last := length)

    @property
    def next_checkpoint(self) -> int | None:
        planned = self.handle.checkpoints if self.handle else ()
        return next((each for each in planned if each > self.num_computed_tokens), None)

    def step_length(self, wanted: int) -> int:
        """A step ends at a checkpoint, and not within a picture whose tokens see each other."""
        start = self.num_computed_tokens
        end = min(start + wanted, self.next_checkpoint or start + wanted)
        unbroken = self.pictures and self.pictures.unbroken_around(end)
        return (unbroken.stop if unbroken else end) - start
