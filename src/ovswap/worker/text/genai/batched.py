"""Text generation by continuous batching, with a prefix cache."""

import itertools
import re
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

import msgspec
import openvino_genai as genai
from openvino_genai.py_openvino_genai import GenerationHandle

from ovswap.protocol.base import JobFailed, Progress
from ovswap.protocol.frames import Report
from ovswap.protocol.loading import Load
from ovswap.protocol.text import Generate, Logprob, Tokens
from ovswap.worker.cache_files.pipeline_files import pipeline_files
from ovswap.worker.engines.base import BadJob, Engine
from ovswap.worker.failures import last_line
from ovswap.worker.media.image_files import image_tensor
from ovswap.worker.text.attention.check import PagedCheck, paging_refusal
from ovswap.worker.text.defaults import warm_up_generation
from ovswap.worker.text.genai import settings
from ovswap.worker.text.genai.grammar_check import GrammarCheck
from ovswap.worker.text.genai.prefix_cache import (
    MAX_BLOCK,
    SMALLEST_BLOCK,
    Roots,
    Stages,
    prefix_hashes,
)
from ovswap.worker.text.genai.scopes import RecentScopes, with_own_grammar

MAX_RESTARTS = 3
MAX_RECURRENT_STATES = 32
# A preemption frees little more than was needed: at most this many blocks stay free, per beam.
_MAX_FREE_AFTER_PREEMPTION = 3
_SPARE_BLOCKS = _MAX_FREE_AFTER_PREEMPTION + 1
# A failed check names its source file. OpenVINO's own, and so a device's, are elsewhere.
_FAILED_GENAI_CHECK = re.compile(r"src[/\\]cpp[/\\]src[/\\]")


@dataclass
class _Sequence:
    job: Generate
    config: genai.GenerationConfig
    grammar_check: Future[None] | None = None
    handle: GenerationHandle = None
    generated: list[int] = field(default_factory=list)
    restarts: int = 0
    stage: list[int] | None = None
    """The prefix that the present request prefills, if it is only a stage of a long prompt."""
    max_pending_tokens: int = 0
    """A beam search reports nothing until it ends, so its prefill is followed by this bound."""
    decode_steps: int = 0
    """How many steps of the present request are known to have produced a token."""
    is_abandoned: bool = False

    @property
    def tokens(self) -> list[int]:
        return self.job.prompt + self.generated

    @property
    def length(self) -> int:
        return len(self.job.prompt) + len(self.generated)

    @property
    def beams(self) -> int:
        return self.job.sampling.beams

    @property
    def cache_tokens(self) -> int:
        """The most that it can hold after its next step, not counting images."""
        unseen = self.job.sampling.max_tokens if self.beams > 1 else 0
        return self.length + self.beams * (unseen + MAX_BLOCK)

    @property
    def can_restart(self) -> bool:
        """Images, grammars and penalties have a state that a longer prompt would not bring back."""
        sampling = self.job.sampling
        has_penalty = sampling.presence_penalty or sampling.frequency_penalty
        has_state = self.job.text is not None or sampling.constraint or has_penalty
        return len(self.generated) < sampling.max_tokens and not (self.generated and has_state)


class BatchedEngine(Engine[Generate]):
    """Generates text for many requests at once, with GenAI's continuous batching.

    A request waits until its whole prompt fits in the KV cache beside the running ones, because
    GenAI fails every request when partial prefills fill the cache. The faults described in
    `prefix_cache` add four rules:

    1. Nothing starts while an earlier step's prompts are still in prefill.
    2. Prompts start in the same step only if they cannot share a partly filled block.
    3. Nothing is cancelled during its prefill.
    4. Sequences go back to wait before the cache is full. Where none can, and GenAI may have
       preempted one itself, nothing more starts until the pipeline has been replaced.

    The prefix cache holds one scope's prompts. Before another's start, the pipeline is replaced.
    """

    def __init__(self, order: Load) -> None:
        if difference := PagedCheck(order).difference():
            raise paging_refusal(difference)
        self._order = order
        self._tuning = order.tuning
        self._vision = order.vision
        self._context_length = min(order.kv_tokens, order.max_length or order.kv_tokens)
        self._can_cache: bool = _scheduler_config(order).enable_prefix_caching
        self._recent_scopes = RecentScopes()
        self._queued: dict[int, _Sequence] = {}
        self._running: dict[int, _Sequence] = {}
        self._request_ids = itertools.count()
        self._cancelled_hold_blocks = self._is_probing = False
        self._open_pipeline(caches_prefixes=self._can_cache)

    def _open_pipeline(self, *, caches_prefixes: bool) -> None:
        order = self._order
        if self._can_cache and not caches_prefixes:
            tuning = msgspec.structs.replace(order.tuning, prefix_caching=False)
            order = msgspec.structs.replace(order, tuning=tuning)
        self._scheduling = _scheduler_config(order)
        with pipeline_files(order) as ready:
            self._pipeline = genai.ContinuousBatchingPipeline(
                ready.path, self._scheduling, order.device, settings.pipeline_properties(ready)
            )
        self._check_grammar = GrammarCheck(self._pipeline.get_tokenizer(), order.vocabulary_size)
        self._caches_prefixes = caches_prefixes
        self._cached_scope: str | None = None
        """Whose prompts the prefix cache holds, if anyone's."""
        self._roots, self._stages = Roots(), Stages(order)
        self._cache_is_suspect = False

    def _replace_pipeline(self, *, caches_prefixes: bool) -> None:
        """GenAI has no other way to empty its prefix cache, or to turn it off or on."""
        with self.reloading():
            del self._pipeline  # There may be no memory for two.
            self._open_pipeline(caches_prefixes=caches_prefixes)

    def _prepare_cache_for_queue(self) -> bool:
        """Whether the waiting jobs may start, or the running ones have to end first."""
        waiting = [sequence.job for sequence in self._queued.values()]
        scope = self._recent_scopes.lone_scope(waiting) if self._can_cache else None
        if self._caches_prefixes:
            is_suited = scope is not None and self._cached_scope in (None, scope)
        else:
            is_suited = scope is None or bool(self._running)
        if self._cache_is_suspect or not is_suited:
            if self._running or self._check_grammar.busy:
                return False
            if self._cache_is_suspect:
                print("The KV cache overflowed, so it is being emptied; raise kvCache", flush=True)
            self._replace_pipeline(caches_prefixes=scope is not None)
        self._cached_scope = scope
        return True

    def warm_up(self, *, thorough: bool) -> None:
        super().warm_up(thorough=thorough)
        self._recent_scopes, self._cached_scope = RecentScopes(), None  # Its prompt is no secret.

    def probe(self) -> None:
        """Unlike the warm-up, it leaves the prefix cache with the scope whose prompts it holds."""
        self._is_probing = True
        super().warm_up(thorough=False)
        self._is_probing = False

    @property
    def busy(self) -> bool:
        has_jobs = bool(self._running or self._queued) or self._check_grammar.busy
        return has_jobs or self._pipeline.has_non_finished_requests()

    def warm_up_job(self, *, thorough: bool) -> Generate:
        job = warm_up_generation(thorough=thorough, vision=self._vision)
        # The lowest tokens open many models' chats, which would all get this prompt as their root.
        return msgspec.structs.replace(job, prompt=[token + 10 for token in job.prompt])

    def submit(self, job: Generate) -> list[Report]:
        try:
            config = settings.generation_config(with_own_grammar(job), self._tuning)
        except RuntimeError as error:
            return [JobFailed(job=job.job, cause=last_line(error), caller_at_fault=True)]
        self._queued[job.job] = _Sequence(job, config, self._check_grammar.start(config))
        if not self._is_probing:
            self._recent_scopes.note(job, time.monotonic())
        return []

    def cancel(self, job: int) -> None:
        self._queued.pop(job, None)
        if sequence := self._running.get(job):
            sequence.is_abandoned = True
            self._stop_abandoned()

    def step(self) -> list[Report]:
        if not self._running:
            self._check_grammar.wait_briefly()
        reports = self._start_what_fits() if self._queued and self._can_start() else []
        if self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        self._cancelled_hold_blocks = False
        running = list(self._running.values())
        if self._caches_prefixes:
            self._follow_progress(running)
        reports += filter(None, map(self._collect, running))
        self._stop_abandoned()
        if self._caches_prefixes or not self._scheduling.num_kv_blocks:
            self._keep_within_cache()
        return reports or [Progress()]

    def _can_start(self) -> bool:
        if self._cancelled_hold_blocks:
            return False
        if not (self._is_probing or self._prepare_cache_for_queue()):
            return False
        return not self._caches_prefixes or all(map(self._is_settled, self._running.values()))

    def _is_settled(self, sequence: _Sequence) -> bool:
        """Whether a new prompt can no longer write into the sequence's blocks.

        After its first token, the last one may still be filed under a shorter prefix. The next
        step copies it away from a newcomer in time, unless it is full.
        """
        may_be_full = self._vision or (sequence.length - 1) % SMALLEST_BLOCK == 0
        is_copied_in_time = sequence.beams == 1 and not may_be_full
        return sequence.decode_steps >= (1 if is_copied_in_time else 2)

    def _can_stop(self, sequence: _Sequence) -> bool:
        return sequence.decode_steps > 0 or self._cache_is_suspect or not self._caches_prefixes

    def _stop(self, sequence: _Sequence) -> None:
        del self._running[sequence.job.job]
        sequence.handle.cancel()
        self._note_reply(sequence)
        self._cancelled_hold_blocks = True  # Until the end of the next step.

    def _note_reply(self, sequence: _Sequence) -> None:
        """A long reply is cached too, so the next turn needs no stages for it."""
        if self._caches_prefixes and len(sequence.generated) >= self._stages.chunk:
            self._stages.note_prefilled(prefix_hashes(sequence.tokens))

    def _stop_abandoned(self) -> None:
        for sequence in list(self._running.values()):
            if sequence.is_abandoned and self._can_stop(sequence):
                self._stop(sequence)

    def _follow_progress(self, running: list[_Sequence]) -> None:
        """Learn from the last step whose prefill is done, and whether one may be preempted."""
        metrics = self._pipeline.get_metrics()
        beams = [sequence.beams for sequence in running]
        silent = [sequence for sequence in running if not sequence.handle.can_read()]
        free_blocks = round(self._scheduling.num_kv_blocks * (1 - metrics.cache_usage / 100))
        if silent and len(running) > 1 and free_blocks <= _MAX_FREE_AFTER_PREEMPTION * max(beams):
            self._cache_is_suspect = True
        # Prompts are prefilled in order, with what the others leave of a step's tokens.
        budget = self._scheduling.max_num_batched_tokens - sum(beams)
        for sequence in running:
            if sequence.handle.can_read():
                sequence.decode_steps += 1
            elif sequence.beams > 1 and metrics.scheduled_requests == len(running):
                sequence.max_pending_tokens -= max(1, budget)
                sequence.decode_steps += sequence.max_pending_tokens <= 0

    def _keep_within_cache(self) -> None:
        """Send the newest sequence back to wait, before a fixed cache is full or a growing one,
        on which GenAI puts no limit, is too large."""
        for sequence in reversed(list(self._running.values())):
            if len(self._running) == 1 or self._cache_tokens() <= self._order.kv_tokens:
                return
            if sequence.can_restart and self._can_stop(sequence):
                self._stop(sequence)
                self._requeue(sequence)

    def _cache_tokens(self) -> int:
        return sum(sequence.cache_tokens for sequence in self._running.values())

    def _start_what_fits(self) -> list[Report]:
        refused: list[Report] = []
        # A block of growth each, so that a newcomer is not sent straight back.
        taken = self._cache_tokens() + MAX_BLOCK * len(self._running)
        taken_roots: set[int] = set()
        new_roots: list[list[int]] = []
        to_prefill = 0
        for job, sequence in list(self._queued.items()):
            if sequence.grammar_check and not sequence.grammar_check.done():
                continue
            taken += sequence.cache_tokens + MAX_BLOCK
            if self._running and (taken > self._order.kv_tokens or self._is_over_limit(sequence)):
                break
            if not self._caches_prefixes:
                sequence.stage = None
            elif self._vision:  # GenAI makes the tokens, unseen by us.
                if to_prefill:
                    break
                to_prefill = self._order.kv_tokens
            else:
                hashes = prefix_hashes(sequence.tokens)
                root = self._roots.of(hashes)
                if root in taken_roots or to_prefill >= self._stages.tokens:
                    break
                if root is None:
                    new_roots.append(hashes)
                else:
                    taken_roots.add(root)
                stage = self._stages.next(hashes)
                self._stages.note_prefilled(hashes[: stage.stop + 1])
                to_prefill += len(stage)
                is_staged = self._tuning.split_prompts and stage.stop < sequence.length
                sequence.stage = sequence.tokens[: stage.stop] if is_staged else None
            del self._queued[job]
            try:
                self._start(sequence)
            except BadJob as error:
                refused.append(JobFailed(job=job, cause=str(error), caller_at_fault=True))
        for hashes in new_roots:
            self._roots.add(hashes)
        return refused

    def _is_over_limit(self, sequence: _Sequence) -> bool:
        if not self._tuning.split_prompts and len(self._running) >= self._tuning.max_sequences:
            return True
        states: int = self._scheduling.num_linear_attention_blocks
        return 0 < states < sum(each.beams for each in (sequence, *self._running.values()))

    def _start(self, sequence: _Sequence) -> None:
        if sequence.grammar_check:
            sequence.grammar_check.result()  # Raises BadJob.
        try:
            sequence.handle = self._add_request(sequence)
        except RuntimeError as error:
            if _FAILED_GENAI_CHECK.search(str(error)):
                raise BadJob(last_line(error)) from None
            raise
        self._running[sequence.job.job] = sequence
        sequence.decode_steps = 0
        # The prompts ahead of it are prefilled first.
        ahead = [each.length for each in self._running.values() if not each.decode_steps]
        sequence.max_pending_tokens = self._order.kv_tokens if self._vision else sum(ahead)

    def _add_request(self, sequence: _Sequence) -> GenerationHandle:
        job, number = sequence.job, next(self._request_ids)
        if sequence.stage:
            config = genai.GenerationConfig(max_new_tokens=1)
            prompt = settings.prompt_tensor(sequence.stage)
            return self._pipeline.add_request(number, prompt, config)
        if job.text is None:
            prompt = settings.prompt_tensor(sequence.tokens)
            return self._pipeline.add_request(number, prompt, sequence.config)
        # Only GenAI knows how many tokens the images take. So it is first asked to refuse the
        # prompt unless the whole reply fits, and then to end the reply with the context.
        images, config = [image_tensor(image) for image in job.images], sequence.config
        longest_with_whole_reply = self._context_length - job.sampling.max_tokens
        if not images or longest_with_whole_reply > len(job.prompt):
            config.max_length = longest_with_whole_reply + 1 if images else self._context_length
            try:
                return self._pipeline.add_request(number, job.text, images, config)
            except RuntimeError as error:
                if not (images and settings.is_too_long(error)):
                    raise
        config.max_length, config.max_new_tokens = self._context_length, settings.UNLIMITED
        return self._pipeline.add_request(number, job.text, images, config)

    def _collect(self, sequence: _Sequence) -> Report | None:
        job, sampling = sequence.job.job, sequence.job.sampling
        ids: list[int] = []
        logprobs: list[Logprob] = []
        while sequence.handle.can_read():  # A read with nothing to give would never return.
            ranked = sorted(sequence.handle.read().values(), key=lambda output: -output.score)
            if ranked and not sequence.stage:
                output = ranked[min(sampling.beam_rank, len(ranked) - 1)]
                ids += output.generated_ids
                logprobs += map(Logprob, output.generated_log_probs if sampling.logprobs else [])
        sequence.generated += ids
        status = sequence.handle.get_status()
        has_ended = status != genai.GenerationStatus.RUNNING
        was_dropped = status == genai.GenerationStatus.IGNORED
        if has_ended:
            del self._running[job]
            self._note_reply(sequence)
        if sequence.is_abandoned:
            return None
        finish = counted = None
        if was_dropped:
            sequence.restarts += 1
            if sequence.restarts > MAX_RESTARTS or not sequence.can_restart:
                return JobFailed(job=job, cause="the KV cache is full; raise kvCache")
        if was_dropped or (has_ended and sequence.stage):
            self._requeue(sequence)
        elif has_ended:
            if sequence.job.images:
                counted = sequence.handle.get_perf_metrics().get_num_input_tokens()
                sampling = settings.within(sampling, self._context_length - counted)
            finish = settings.finish_reason(sequence.generated, sampling)
        if not (ids or finish):
            return None
        return Tokens(job=job, ids=ids, logprobs=logprobs, finish=finish, prompt_tokens=counted)

    def _requeue(self, sequence: _Sequence) -> None:
        """Put it first in line, to go on from what it has generated."""
        sampling, done = sequence.job.sampling, len(sequence.generated)
        sequence.config.max_new_tokens = sampling.max_tokens - done
        sequence.config.min_new_tokens = max(0, sampling.min_tokens - done)
        self._queued = {sequence.job.job: sequence, **self._queued}


def _grows_on_demand(order: Load) -> bool:
    """A growing cache overwrites old conversations before it grows, so a prefix cache is fixed.
    A fixed one uses every block in turn, which a spill would then write for nothing."""
    return not order.tuning.prefix_caching and order.device == "CPU"


def block_tokens(device: str) -> int:
    """A name such as HETERO:GPU,CPU runs on the first device that it lists."""
    return SMALLEST_BLOCK if device.rpartition(":")[2].startswith("GPU") else MAX_BLOCK


def _scheduler_config(order: Load) -> genai.SchedulerConfig:
    config = genai.SchedulerConfig()
    config.enable_prefix_caching = False
    if not _grows_on_demand(order):
        config.num_kv_blocks = -(-order.kv_tokens // block_tokens(order.device)) + _SPARE_BLOCKS
    if order.tuning.prefix_caching and not settings.speculates(order):
        if order.is_recurrent:
            # GenAI would otherwise set aside a state, often tens of megabytes, for 256 sequences.
            config.num_linear_attention_blocks = MAX_RECURRENT_STATES
        else:
            config.enable_prefix_caching = True
    config.max_num_seqs = order.tuning.max_sequences
    # The other scheduler spoils cached prefixes. This one splits no prompt that fits its batch.
    config.dynamic_split_fuse = order.tuning.split_prompts or config.enable_prefix_caching
    config.max_num_batched_tokens = (
        order.tuning.max_batched_tokens
        if order.tuning.split_prompts
        else max(order.tuning.max_batched_tokens, order.kv_tokens)
    )
    return config
