"""Keep clients from learning each other's prompts through GenAI's caches, which have no scopes."""

import hashlib
import math
import secrets

import msgspec

from ovswap.protocol.constraints import Grammar, Series
from ovswap.protocol.text import Generate, Sampling

ALONE_SECONDS = 300
"""How long a scope must have had the model to itself to be given the prefix cache."""


def scope_of(job: Generate) -> str:
    """A job that opts out of caching has a scope of its own."""
    return job.owner if job.cache_prompt else secrets.token_hex(16)


class RecentScopes:
    """Tells whether one scope has the model to itself.

    A prefix cache serves one scope, and only compiling the model again empties it. So while several
    scopes take turns, it is cheaper to have none.
    """

    def __init__(self) -> None:
        self._latest: str | None = None
        self._latest_at = self._others_at = -math.inf

    def note(self, job: Generate, now: float) -> None:
        scope = job.owner if job.cache_prompt else None
        if scope != self._latest:
            self._others_at = self._latest_at
        self._latest, self._latest_at = scope, now

    def lone_scope(self, waiting: list[Generate]) -> str | None:
        is_alone = self._latest_at - self._others_at >= ALONE_SECONDS
        has_all = all(scope_of(job) == self._latest for job in waiting)
        return self._latest if is_alone and has_all else None


def with_own_grammar(job: Generate) -> Sampling:
    """xgrammar keeps compiled grammars by their text. So each scope's begin with an empty rule
    whose name no other's have."""
    if (constraint := job.sampling.constraint) is None:
        return job.sampling
    name = f"scope-{hashlib.sha256(scope_of(job).encode()).hexdigest()[:32]}"
    mark = Grammar(f'root ::= {name}\n{name} ::= ""')
    return msgspec.structs.replace(job.sampling, constraint=Series((mark, constraint)))
