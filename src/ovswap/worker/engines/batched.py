"""Text generation by continuous batching, with a prefix cache."""

import itertools
from dataclasses import dataclass, field

import openvino_genai as genai
from openvino_genai.py_openvino_genai import GenerationHandle

from ovswap.protocol import Generate, JobFailed, Load, Progress, Report, Tokens
from ovswap.worker.engines.base import BadJob, Engine
from ovswap.worker.engines.generation import (
    finish_reason,
    generation_config,
    has_vision,
    pipeline_properties,
    prompt_tensor,
    refusal,
    trial_generation,
)
from ovswap.worker.engines.grammar_check import GrammarCheck
from ovswap.worker.engines.pictures import image_tensor

_LARGEST_BLOCK = 32
_SPARE_BLOCKS = 2
_MOST_RESTARTS = 3


@dataclass
class _Sequence:
    job: Generate
    config: genai.GenerationConfig
    handle: GenerationHandle = None
    generated: list[int] = field(default_factory=list)
    restarts: int = 0

    @property
    def length(self) -> int:
        return len(self.job.prompt) + len(self.generated)


class BatchedEngine(Engine[Generate]):
    """GenAI fails every request when half-read prompts fill its cache, so a sequence starts only
    once its prompt fits beside the running ones."""

    def __init__(self, order: Load) -> None:
        self._tuning = order.tuning
        self._vision = has_vision(order)
        self._grows = _grows_on_demand(order)
        self._kv_tokens = order.kv_tokens
        self._queued: dict[int, _Sequence] = {}
        self._running: dict[int, _Sequence] = {}
        self._request_ids = itertools.count()
        self._pipeline = genai.ContinuousBatchingPipeline(
            order.path, _scheduler_config(order), order.device, pipeline_properties(order)
        )
        self._check_grammar = GrammarCheck(self._pipeline.get_tokenizer(), order.vocabulary_size)

    @property
    def busy(self) -> bool:
        return bool(self._running or self._queued) or self._pipeline.has_non_finished_requests()

    def trial_job(self, *, thorough: bool) -> Generate:
        return trial_generation(thorough=thorough, vision=self._vision)

    def submit(self, job: Generate) -> list[Report]:
        try:
            config = generation_config(job.sampling, self._tuning)
            self._check_grammar(config)
        except (BadJob, RuntimeError) as error:
            return [JobFailed(job=job.job, cause=refusal(error), caller_at_fault=True)]
        self._queued[job.job] = _Sequence(job, config)
        return []

    def cancel(self, job: int) -> None:
        self._queued.pop(job, None)
        if sequence := self._running.pop(job, None):
            sequence.handle.cancel()

    def step(self) -> list[Report]:
        reports = self._start_what_fits() if self._queued else []
        if self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        reports += filter(None, map(self._collect, list(self._running.values())))
        if self._grows:
            self._keep_within_cache()
        return reports or [Progress()]

    def _keep_within_cache(self) -> None:
        """GenAI puts no limit on a growing cache, so the newest sequence goes back to wait."""
        running = list(self._running.values())
        if len(running) > 1 and sum(each.length for each in running) > self._kv_tokens:
            newest = running[-1]
            newest.restarts = 0
            if self._restart(newest):
                self._running.pop(newest.job.job).handle.cancel()

    def _start_what_fits(self) -> list[Report]:
        refused: list[Report] = []
        taken = sum(sequence.length + _LARGEST_BLOCK for sequence in self._running.values())
        for job, sequence in list(self._queued.items()):
            taken += sequence.length + _LARGEST_BLOCK
            if self._running and taken > self._kv_tokens:
                break
            del self._queued[job]
            try:
                sequence.handle = self._add(sequence)
                self._running[job] = sequence
            except (BadJob, RuntimeError) as error:
                refused.append(JobFailed(job=job, cause=refusal(error), caller_at_fault=True))
        return refused

    def _add(self, sequence: _Sequence) -> GenerationHandle:
        job, number = sequence.job, next(self._request_ids)
        if job.text is None:
            prompt = prompt_tensor(job.prompt + sequence.generated)
            return self._pipeline.add_request(number, prompt, sequence.config)
        images = [image_tensor(image) for image in job.images]
        sequence.config.max_length = self._kv_tokens  # Refuses what the images make too long.
        return self._pipeline.add_request(number, job.text, images, sequence.config)

    def _collect(self, sequence: _Sequence) -> Report | None:
        job, sampling = sequence.job.job, sequence.job.sampling
        ids: list[int] = []
        logprobs: list[float] = []
        while sequence.handle.can_read():  # A read with nothing to give would never return.
            ranked = sorted(sequence.handle.read().values(), key=lambda output: -output.score)
            if ranked:
                output = ranked[min(sampling.beam_rank, len(ranked) - 1)]
                ids += output.generated_ids
                logprobs += output.generated_log_probs if sampling.logprobs else []
        sequence.generated += ids
        status = sequence.handle.get_status()
        finish = None
        if status != genai.GenerationStatus.RUNNING:
            del self._running[job]
            if status != genai.GenerationStatus.IGNORED:
                finish = finish_reason(sequence.generated, sampling)
            elif not self._restart(sequence):
                return JobFailed(job=job, cause="the KV cache is full; raise kvCache")
        if not (ids or finish):
            return None
        counted = None
        if finish and sequence.job.images:
            counted = sequence.handle.get_perf_metrics().get_num_input_tokens()
        return Tokens(job=job, ids=ids, logprobs=logprobs, finish=finish, prompt_tokens=counted)

    def _restart(self, sequence: _Sequence) -> bool:
        """Cancelled sequences keep their blocks for one more step, which can starve the rest."""
        sequence.restarts += 1
        left = sequence.job.sampling.max_tokens - len(sequence.generated)
        cannot_continue = sequence.generated and (
            sequence.job.text or sequence.job.sampling.constraint
        )
        if sequence.restarts > _MOST_RESTARTS or left < 1 or cannot_continue:
            return False
        sequence.config.max_new_tokens = left
        sequence.config.min_new_tokens = min(left, sequence.config.min_new_tokens)
        self._queued = {sequence.job.job: sequence, **self._queued}
        return True


def _grows_on_demand(order: Load) -> bool:
    """A growing cache overwrites old conversations before it grows, so a prefix cache is fixed.
    A fixed one hands out every block in turn, so without prefixes it would only spill litter."""
    return not order.tuning.prefix_caching and order.device == "CPU"


def _scheduler_config(order: Load) -> genai.SchedulerConfig:
    block_tokens = 16 if order.device.startswith("GPU") else _LARGEST_BLOCK
    config = genai.SchedulerConfig()
    if not _grows_on_demand(order):
        config.num_kv_blocks = -(-order.kv_tokens // block_tokens) + _SPARE_BLOCKS
    config.enable_prefix_caching = order.tuning.prefix_caching
    config.max_num_seqs = order.tuning.max_sequences
    config.dynamic_split_fuse = order.tuning.split_prompts
    config.max_num_batched_tokens = (
        order.tuning.max_batched_tokens
        if order.tuning.split_prompts
        else max(order.tuning.max_batched_tokens, order.kv_tokens)
    )
    return config
