"""Admit, schedule a step, run it, sample, report. Nothing here knows of OpenVINO or the disk."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from ovswap.protocol.base import JobFailed, Progress
from ovswap.protocol.frames import Report
from ovswap.protocol.loading import TextEngineOptions
from ovswap.protocol.text import Adapter, FinishReason, Generate, Logprob, Sampling, Tokens
from ovswap.worker.engines.base import BadJob
from ovswap.worker.text.decoding.beams import BeamSearch
from ovswap.worker.text.decoding.cache import BatchEntry, CacheHandle, CacheScope, KVCache, Logits
from ovswap.worker.text.decoding.long_rope import LongRope
from ovswap.worker.text.decoding.sampler import Sampler, logprob_of
from ovswap.worker.text.decoding.sequence import Sequence
from ovswap.worker.text.decoding.speculation import Speculator
from ovswap.worker.text.vision.prompt_pictures import PromptPictures

_MIN_SHARED_PREFILL = 16
"""A new sequence waits for another that is about to prefill this many of its tokens."""
_SHORT_CHUNK = 64
_STEPS_BETWEEN_TRIES = 64
"""While the cache is full and no sequence ends. Looking a long prompt up can outlast a step."""


class DecodeLoop:
    """Continuous batching with chunked prefill. A full cache preempts the newest sequence."""

    def __init__(
        self,
        cache: KVCache[Any],
        tuning: TextEngineOptions,
        new_sampler: Callable[[Sampling, list[int]], Sampler],
        rope: LongRope,
        speculator: Speculator | None,
        clock: Callable[[], float] = time.perf_counter,
        use_adapter: Callable[[Adapter | None], None] = lambda _: None,
        pictures_of: Callable[[Generate], PromptPictures | None] = lambda _: None,
    ) -> None:
        self._pictures_of = pictures_of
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
        self._steps = self._full_until_step = 0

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
        scope = CacheScope(owner, is_stored=is_shared, is_private=not job.cache_prompt)
        pictures, sampler = self._pictures_of(job), self._new_sampler(job.sampling, job.prompt)
        tokens = pictures.tokens if pictures else job.prompt
        sequence = Sequence(job, scope, [*tokens], sampler, pictures)
        if job.sampling.beams > 1 and job.sampling.max_tokens:
            self._searches[job.job] = BeamSearch(sequence)
        if not is_shared:
            self._jobs_with_own_scope.add(job.job)
        self._waiting.append(sequence)

    def cancel(self, job: int) -> None:
        for sequence in [each for each in self._running if each.job.job == job]:
            self._release(sequence)
        self._waiting = deque(each for each in self._waiting if each.job.job != job)
        self._end_job(job)

    def step(self) -> list[Report]:
        self._steps += 1
        self._reserve_or_preempt()
        reports = self._admit()
        scheduled = _schedule(self._sequences_in_turn(), self._tuning.max_batched_tokens)
        scheduled = {sequence: sequence.step_length(count) for sequence, count in scheduled.items()}
        reports += self._encode_pictures(scheduled)
        if not scheduled:
            return reports or [Progress()]
        try:
            self._use_adapter((first := next(iter(scheduled))).job.adapter)
        except BadJob as error:
            return [*reports, self._fail(first, str(error))]
        speculator = self._speculator if all(s.num_pending_tokens == 1 for s in scheduled) else None
        drafts = {}
        if speculator:
            drafts = speculator.propose({s: self._max_draft_tokens(s) for s in scheduled})
        batch = {s: self._entry(s, count, drafts.get(s, [])) for s, count in scheduled.items()}
        began = self._clock()
        logits = self._cache.run(list(batch.values()))
        if speculator:
            context = sum(len(each.tokens) for each in batch)
            speculator.note_step(context, len(logits), self._clock() - began)
        for sequence, entry in batch.items():
            own, logits = logits[: entry.num_logits], logits[entry.num_logits :]
            try:
                if sequence.handle:  # Otherwise another beam of its job has just failed.
                    reports += self._advance(sequence, entry.tokens, own)
            except BadJob as error:
                reports.append(self._fail(sequence, str(error)))
        return reports or [Progress()]

    def _encode_pictures(self, scheduled: dict[Sequence, int]) -> list[Report]:
        """A sequence leaves the step until its tiles are encoded, which takes a step for each."""
        reports: list[Report] = []
        for sequence, count in list(scheduled.items()):
            start, pictures = sequence.num_computed_tokens, sequence.pictures
            try:
                if sequence.handle and pictures and not pictures.encode(start, start + count):
                    del scheduled[sequence]
            except BadJob as error:
                reports.append(self._fail(sequence, str(error)))
        for sequence in [each for each in scheduled if not each.handle]:
            del scheduled[sequence]
        return reports

    def _reserve_or_preempt(self) -> None:
        for sequence in list(self._running):
            length = len(sequence.tokens)
            while sequence.handle and not self._cache.reserve(sequence.handle, length):
                self._preempt(self._running[-1])

    def _admit(self) -> list[Report]:
        if self._steps < self._full_until_step:
            return []
        prefilling = list(filter(_has_more_to_share, self._running))
        for sequence in list(self._waiting):
            if len(self._running) >= self._tuning.max_sequences:
                break
            length = len(sequence.tokens)
            first_position = self._rope.first_position(length)
            sequence.scope = sequence.scope._replace(first_position=first_position)
            if any(_will_prefill_for(each, sequence) for each in prefilling):
                continue
            sequence.handle = self._open(sequence)
            if sequence.handle is None:
                self._full_until_step = self._steps + _STEPS_BETWEEN_TRIES
                cause = f"the KV cache cannot hold {length} tokens; raise kvCache"
                return [] if self._running else [self._fail(sequence, cause)]
            sequence.plan_checkpoints()
            self._waiting.remove(sequence)
            self._running.append(sequence)
            if _has_more_to_share(sequence):
                prefilling.append(sequence)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.num_computed_tokens
                if self._speculator and sequence.job.sampling.beams == 1:
                    sequence.lookup = self._speculator.lookup_for(sequence.job)
        return []

    def _open(self, sequence: Sequence) -> CacheHandle | None:
        reusable, pictures = sequence.reusable, sequence.pictures
        while handle := self._cache.open(sequence.scope, reusable, len(sequence.tokens)):
            if not (pictures and (unbroken := pictures.unbroken_around(len(handle.tokens)))):
                return cast("CacheHandle", handle)
            self._cache.close(handle)
            reusable = reusable[: unbroken.start]
        return None

    def _sequences_in_turn(self) -> list[Sequence]:
        """A step has one adapter and one LongRoPE scaling, so sequences with others take turns.
        So does one whose pictures the device cannot read in a batch."""
        groups: dict[object, list[Sequence]] = {}
        for each in self._running:
            is_alone = each.pictures and each.pictures.needs_own_step(each.num_computed_tokens)
            key = each if is_alone else (each.job.adapter, each.scope.first_position)
            groups.setdefault(key, []).append(each)
        return list(groups.values())[self._steps % len(groups)] if groups else []

    def _max_draft_tokens(self, sequence: Sequence) -> int:
        """How many could still become part of the reply."""
        sampling, length = sequence.job.sampling, len(sequence.tokens)
        limit = sampling.max_tokens - len(sequence.sampler.generated) - 1
        limit = min(limit, self._cache.max_draft_tokens)
        if self._rope.boundary and length <= self._rope.boundary:
            limit = min(limit, self._rope.boundary - length)
        return (
            0 if sequence.needs_prompt_logprobs else min(limit, sampling.max_draft_tokens or limit)
        )

    def _entry(self, sequence: Sequence, count: int, draft_tokens: list[int]) -> BatchEntry[Any]:
        handle, start = sequence.handle, sequence.num_computed_tokens
        tokens = sequence.tokens[start : start + count]
        if draft_tokens:
            tokens += draft_tokens[: self._cache.reserve_drafts(handle, len(draft_tokens))]
        if sequence.needs_prompt_logprobs or draft_tokens:
            return BatchEntry(handle, tokens, len(tokens), sequence.pictures)
        is_last = count == sequence.num_pending_tokens
        num_decoded = len(range(max(start, sequence.first_decoded), start + count))
        return BatchEntry(handle, tokens, 1 if is_last else 0, sequence.pictures, num_decoded)

    def _advance(self, sequence: Sequence, ran: list[int], logits: Logits) -> list[Report]:
        num_pending = sequence.num_pending_tokens
        computed, draft_tokens = ran[:num_pending], ran[num_pending:]
        if sequence.needs_prompt_logprobs:
            start, num_top = sequence.num_computed_tokens, sequence.job.sampling.top_logprobs
            following = zip(sequence.tokens[start + 1 :], logits, strict=False)
            # After a preemption, it has some of these already.
            sequence.prompt_logprobs[start:] = [logprob_of(*each, num_top) for each in following]
        self._cache.commit(sequence.handle, computed)
        if sequence.num_pending_tokens:
            return []
        if search := self._searches.get(sequence.job.job):
            return self._advance_search(search, sequence, logits[-1])
        return [self._sample(sequence, draft_tokens, logits[-1 - len(draft_tokens) :])]

    def _sample(self, sequence: Sequence, draft_tokens: list[int], logits: Logits) -> Tokens:
        """Sample a token, and one more for each draft token that is thereby accepted."""
        sampling, sampler = sequence.job.sampling, sequence.sampler
        ids, logprobs = list[int](), list[Logprob]()
        while not sampler.finish and len(ids) < len(logits) and ids == draft_tokens[: len(ids)]:
            own = logits[len(ids)]
            ids.append(token := sampler.sample(own))
            if sampling.logprobs:
                logprobs.append(logprob_of(token, own, sampling.top_logprobs))
            if sequence.lookup:
                sequence.lookup.append(token)
        self._cache.commit(sequence.handle, ids[:-1])
        sequence.tokens += ids
        if self._speculator and draft_tokens:
            self._speculator.note_outcome(len(draft_tokens), len(ids) - 1)
        finish = sampler.finish or (None if self._rope.supports(len(sequence.tokens)) else "length")
        if finish:
            self._release(sequence)
            self._end_job(sequence.job.job)
            if self._speculator:
                self._speculator.remember(sequence.job, sampler.generated)
        elif self._rope.first_position(len(sequence.tokens)) != sequence.scope.first_position:
            self._preempt(sequence)  # Its cache is of no use under the other scaling.
        return _report(sequence, ids, logprobs, finish, len(draft_tokens))

    def _advance_search(self, search: BeamSearch, beam: Sequence, logits: Logits) -> list[Report]:
        """A beam is closed after each token, and its successors find its tokens in the cache."""
        self._release(beam)
        if not search.score(beam, logits):
            return []
        for parent in search.previous:
            self._cache.forget(parent.scope, parent.tokens)
        beams = search.next_round()
        if beams and self._rope.supports(len(beams[0].tokens)):
            self._waiting.extendleft(reversed(beams))
            return []
        self._end_job(beam.job.job)
        result = search.result
        sampler = result.sequence.sampler
        logprobs = list(result.logprobs) if beam.job.sampling.logprobs else []
        return [_report(search.first, sampler.generated, logprobs, sampler.finish or "length", 0)]

    def _release(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._cache.close(sequence.handle)
        sequence.handle, self._full_until_step = None, 0

    def _end_job(self, job: int) -> None:
        self._full_until_step = 0
        self._searches.pop(job, None)
        if job in self._jobs_with_own_scope:
            self._jobs_with_own_scope.remove(job)
            # No other job can use its blocks, and kept ones would fill memory and the spill file.
            self._cache.forget_owner(_own_scope_name(job))
            if self._speculator:
                self._speculator.forget_drafts_of(_own_scope_name(job))

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._waiting.appendleft(sequence)

    def _fail(self, sequence: Sequence, cause: str) -> JobFailed:
        self.cancel(sequence.job.job)
        return JobFailed(job=sequence.job.job, cause=cause, caller_at_fault=True)


def _own_scope_name(job: int) -> str:
    return f"job {job}"


def _schedule(running: list[Sequence], max_tokens: int) -> dict[Sequence, int]:
    """How many tokens each runs in this step. `running` has the oldest first.

    Every decode gets its token. Of the prefills, the oldest gets half of a chunk and the shortest
    the rest, so that a long prompt neither holds up short ones nor starves behind them.
    """
    scheduled = {sequence: 1 for sequence in running if sequence.num_pending_tokens == 1}
    prefilling = [sequence for sequence in running if sequence.num_pending_tokens > 1]
    if not prefilling:
        return scheduled
    # A whole chunk would stall the decodes, and prompt logprobs take a vocabulary for each token.
    is_short = scheduled or any(sequence.needs_prompt_logprobs for sequence in prefilling)
    chunk = min(max_tokens, _SHORT_CHUNK) if is_short else max_tokens
    oldest, *others = prefilling
    set_aside = min(oldest.num_pending_tokens, (chunk + 1) // 2)
    left = chunk - set_aside
    for sequence in sorted(others, key=lambda each: each.num_pending_tokens):
        if left:
            scheduled[sequence] = min(sequence.num_pending_tokens, left)
            left -= scheduled[sequence]
    scheduled[oldest] = min(oldest.num_pending_tokens, set_aside + left)
    return scheduled


def _has_more_to_share(sequence: Sequence) -> bool:
    """A hybrid's work is of no use to others until it reaches a checkpoint."""
    return sequence.num_pending_tokens > _MIN_SHARED_PREFILL or bool(sequence.next_checkpoint)


def _will_prefill_for(running: Sequence, waiting: Sequence) -> bool:
    end = running.num_computed_tokens + running.step_length(_MIN_SHARED_PREFILL)
    return running.scope == waiting.scope and running.tokens[:end] == waiting.reusable[:end]


def _report(
    sequence: Sequence,
    ids: list[int],
    logprobs: list[Logprob],
    finish: FinishReason | None,
    num_draft_tokens: int,
) -> Tokens:
    prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, []
    return Tokens(
        job=sequence.job.job,
        ids=ids,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        finish=finish,
        cached_tokens=sequence.cached_tokens or 0,
        num_draft_tokens=num_draft_tokens,
        num_accepted_tokens=len(ids) - 1 if num_draft_tokens else 0,
    )
