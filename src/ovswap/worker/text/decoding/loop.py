"""Admit, plan a step, run it, sample, report. Nothing here knows of OpenVINO or the disk."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ovswap.protocol.base import JobFailed, Progress
from ovswap.protocol.frames import Report
from ovswap.protocol.loading import Tuning
from ovswap.protocol.text import Adapter, FinishReason, Generate, Logprob, Sampling, Tokens
from ovswap.worker.engines.base import BadJob
from ovswap.worker.text.decoding.beams import BeamSearch
from ovswap.worker.text.decoding.cache import Cache, Logits, Row, Scope
from ovswap.worker.text.decoding.long_rope import LongRope
from ovswap.worker.text.decoding.sampler import Sampler, logprob_of
from ovswap.worker.text.decoding.sequence import Sequence
from ovswap.worker.text.decoding.speculation import Speculator
from ovswap.worker.text.decoding.step_plan import plan_step

_WORTH_WAITING_FOR = 16
"""Tokens that another sequence is about to read."""


class DecodeLoop:
    """Generates for many jobs at once. When the cache is full, the newest goes back to wait."""

    def __init__(
        self,
        cache: Cache[Any],
        tuning: Tuning,
        new_sampler: Callable[[Sampling, list[int]], Sampler],
        rope: LongRope,
        speculator: Speculator | None,
        clock: Callable[[], float] = time.perf_counter,
        use_adapter: Callable[[Adapter | None], None] = lambda _: None,
    ) -> None:
        self._use_adapter = use_adapter
        self._cache = cache
        self._tuning = tuning
        self._new_sampler = new_sampler
        self._rope = rope
        self._speculator = speculator
        self._clock = clock
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._searches: dict[int, BeamSearch] = {}
        self._jobs_with_own_scope: set[int] = set()
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, job: Generate) -> None:
        """Raises BadJob."""
        if not self._rope.supports(len(job.prompt)):
            raise BadJob(
                f"the prompt has {len(job.prompt)} tokens, but this model was exported without its "
                f"scaling for more than {self._rope.boundary}; convert it again with 'ovswap pull'"
            )
        is_shared = self._tuning.prefix_caching and job.cache_prompt
        owner = job.owner if is_shared else _own_scope_name(job.job)
        scope = Scope(owner, is_stored=is_shared, is_private=not job.cache_prompt)
        sequence = Sequence(job, scope, [*job.prompt], self._new_sampler(job.sampling, job.prompt))
        if job.sampling.beams > 1 and job.sampling.max_tokens:
            self._searches[job.job] = BeamSearch(sequence)
        if not is_shared:
            self._jobs_with_own_scope.add(job.job)
        self._waiting.append(sequence)

    def cancel(self, job: int) -> None:
        for sequence in [each for each in self._running if each.job.job == job]:
            self._stop(sequence)
        self._waiting = deque(each for each in self._waiting if each.job.job != job)
        self._end(job)

    def step(self) -> list[Report]:
        self._steps += 1
        self._make_room_for_replies()
        reports = self._admit()
        shares = plan_step(self._sequences_in_turn(), self._tuning.max_batched_tokens)
        if not shares:
            return reports or [Progress()]
        try:
            self._use_adapter((first := next(iter(shares))).job.adapter)
        except BadJob as error:
            return [*reports, self._fail(first, str(error))]
        speculator = self._speculator if all(each.unread == 1 for each in shares) else None
        guesses = speculator.guess({s: self._room(s) for s in shares}) if speculator else {}
        rows = {s: self._row(s, count, guesses.get(s, [])) for s, count in shares.items()}
        began = self._clock()
        logits = self._cache.run(list(rows.values()))
        if speculator:
            context = sum(len(each.tokens) for each in rows)
            speculator.note_step(context, len(logits), self._clock() - began)
        for sequence, row in rows.items():
            own, logits = logits[: row.scored], logits[row.scored :]
            try:
                if sequence.handle:  # Otherwise another beam of its job has just failed.
                    reports += self._advance(sequence, row.tokens, own)
            except BadJob as error:
                reports.append(self._fail(sequence, str(error)))
        return reports or [Progress()]

    def _make_room_for_replies(self) -> None:
        for sequence in list(self._running):
            while sequence.handle and not self._cache.reserve(
                sequence.handle, len(sequence.tokens)
            ):
                self._requeue(self._running[-1])

    def _admit(self) -> list[Report]:
        readers = [each for each in self._running if each.unread > _WORTH_WAITING_FOR]
        for sequence in list(self._waiting):
            if len(self._running) >= self._tuning.max_sequences:
                break
            length = len(sequence.tokens)
            first_position = self._rope.first_position(length)
            sequence.scope = sequence.scope._replace(first_position=first_position)
            if any(_will_read_for(reader, sequence) for reader in readers):
                continue
            sequence.handle = self._cache.open(sequence.scope, sequence.reusable, length)
            if sequence.handle is None:
                cause = f"the KV cache cannot hold {length} tokens; raise kvCache"
                return [] if self._running else [self._fail(sequence, cause)]
            self._waiting.remove(sequence)
            self._running.append(sequence)
            readers += [sequence] if sequence.unread > _WORTH_WAITING_FOR else []
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.held
                if self._speculator and sequence.job.sampling.beams == 1:
                    sequence.lookup = self._speculator.lookup_for(sequence.job)
        return []

    def _sequences_in_turn(self) -> list[Sequence]:
        """A step has one adapter and one LongRoPE scaling, so sequences with others take turns."""
        groups: dict[object, list[Sequence]] = {}
        for each in self._running:
            groups.setdefault((each.job.adapter, each.scope.first_position), []).append(each)
        return list(groups.values())[self._steps % len(groups)] if groups else []

    def _room(self, sequence: Sequence) -> int:
        """How many guesses could still become part of the reply."""
        sampling, length = sequence.job.sampling, len(sequence.tokens)
        room = sampling.max_tokens - len(sequence.sampler.generated) - 1
        if self._rope.boundary and length <= self._rope.boundary:
            room = min(room, self._rope.boundary - length)
        return 0 if sequence.is_scoring_prompt else min(room, sampling.draft_tokens or room)

    def _row(self, sequence: Sequence, count: int, guesses: list[int]) -> Row[Any]:
        tokens = sequence.tokens[sequence.held : sequence.held + count]
        if guesses and self._cache.reserve(sequence.handle, len(sequence.tokens) + len(guesses)):
            return Row(sequence.handle, tokens + guesses, 1 + len(guesses))
        scored = count if sequence.is_scoring_prompt else int(count == sequence.unread)
        return Row(sequence.handle, tokens, scored)

    def _advance(self, sequence: Sequence, ran: list[int], logits: Logits) -> list[Report]:
        read, guesses = ran[: sequence.unread], ran[sequence.unread :]
        if sequence.is_scoring_prompt:
            following = sequence.tokens[sequence.held + 1 :][: len(read)]
            alternatives = sequence.job.sampling.top_logprobs
            del sequence.prompt_chances[sequence.held :]  # It may have been preempted.
            sequence.prompt_chances += [
                logprob_of(token, each, alternatives)
                for token, each in zip(following, logits, strict=False)
            ]
        self._cache.commit(sequence.handle, read)
        if sequence.unread:
            return []
        if search := self._searches.get(sequence.job.job):
            return self._advance_search(search, sequence, logits[-1])
        return [self._sample(sequence, guesses, logits[-1 - len(guesses) :])]

    def _sample(self, sequence: Sequence, guesses: list[int], logits: Logits) -> Tokens:
        sampling, sampler = sequence.job.sampling, sequence.sampler
        ids, chances = list[int](), list[Logprob]()
        while not sampler.finish and len(ids) < len(logits) and ids == guesses[: len(ids)]:
            own = logits[len(ids)]
            ids.append(token := sampler.choose(own))
            chances += [logprob_of(token, own, sampling.top_logprobs)] if sampling.logprobs else []
            if sequence.lookup:
                sequence.lookup.append(token)
        self._cache.commit(sequence.handle, ids[:-1])
        sequence.tokens += ids
        if self._speculator and guesses:
            self._speculator.note_outcome(len(guesses), len(ids) - 1)
        finish = sampler.finish or (None if self._rope.supports(len(sequence.tokens)) else "length")
        if finish:
            self._stop(sequence)
            self._end(sequence.job.job)
            if self._speculator:
                self._speculator.remember(sequence.job, sampler.generated)
        elif self._rope.first_position(len(sequence.tokens)) != sequence.scope.first_position:
            self._requeue(sequence)  # Its cache is of no use under the other scaling.
        return _report(sequence, ids, chances, finish, len(guesses))

    def _advance_search(self, search: BeamSearch, beam: Sequence, logits: Logits) -> list[Report]:
        """A beam is closed after each token, and its successors find its tokens in the cache."""
        self._stop(beam)
        if not search.score(beam, logits):
            return []
        for parent in search.previous:
            self._cache.forget(parent.scope, parent.tokens)
        beams = search.next_round()
        if beams and self._rope.supports(len(beams[0].tokens)):
            self._waiting.extendleft(reversed(beams))
            return []
        self._end(beam.job.job)
        result = search.result
        sampler = result.sequence.sampler
        chances = list(result.chances) if beam.job.sampling.logprobs else []
        return [_report(search.first, sampler.generated, chances, sampler.finish or "length", 0)]

    def _stop(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._cache.close(sequence.handle)
        sequence.handle = None

    def _end(self, job: int) -> None:
        self._searches.pop(job, None)
        if job in self._jobs_with_own_scope:
            self._jobs_with_own_scope.remove(job)
            # No other job can use its blocks, and kept ones would fill memory and the spill file.
            self._cache.forget_owner(_own_scope_name(job))
            if self._speculator:
                self._speculator.forget_drafts_of(_own_scope_name(job))

    def _requeue(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._waiting.appendleft(sequence)

    def _fail(self, sequence: Sequence, cause: str) -> JobFailed:
        self.cancel(sequence.job.job)
        return JobFailed(job=sequence.job.job, cause=cause, caller_at_fault=True)


def _own_scope_name(job: int) -> str:
    return f"job {job}"


def _will_read_for(reader: Sequence, newcomer: Sequence) -> bool:
    end = reader.held + _WORTH_WAITING_FOR
    return reader.scope == newcomer.scope and reader.tokens[:end] == newcomer.reusable[:end]


def _report(
    sequence: Sequence,
    ids: list[int],
    chances: list[Logprob],
    finish: FinishReason | None,
    guessed: int,
) -> Tokens:
    prompt_chances, sequence.prompt_chances = sequence.prompt_chances, []
    return Tokens(
        job=sequence.job.job,
        ids=ids,
        logprobs=chances,
        prompt_logprobs=prompt_chances,
        finish=finish,
        cached_tokens=sequence.cached_tokens or 0,
        num_draft_tokens=guessed,
        num_accepted_tokens=len(ids) - 1 if guessed else 0,
    )
