"""Text generation by continuous batching, with a prefix cache."""

import itertools
from dataclasses import dataclass, field

import openvino_genai as genai
from openvino_genai.py_openvino_genai import GenerationHandle

from ovswap.protocol import Generate, JobFailed, Load, Progress, Report, Tokens
from ovswap.worker.engines.base import Engine
from ovswap.worker.engines.generation import (
    finish_reason,
    generation_config,
    pipeline_properties,
    prompt_tensor,
    refusal,
)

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


class BatchedEngine(Engine):
    """GenAI fails every request when half-read prompts fill its cache, so a sequence starts only
    once its prompt fits beside the running ones."""

    def __init__(self, order: Load) -> None:
        self._tuning = order.tuning
        self._kv_tokens = order.kv_tokens
        self._queued: dict[int, _Sequence] = {}
        self._running: dict[int, _Sequence] = {}
        self._request_ids = itertools.count()
        self._pipeline = genai.ContinuousBatchingPipeline(
            order.path, _scheduler_config(order), order.device, pipeline_properties(order)
        )

    @property
    def busy(self) -> bool:
        return bool(self._running or self._queued) or self._pipeline.has_non_finished_requests()

    def submit(self, job: Generate) -> list[Report]:
        try:
            self._queued[job.job] = _Sequence(job, generation_config(job.sampling, self._tuning))
        except RuntimeError as error:
            return [JobFailed(job=job.job, cause=refusal(error), caller_at_fault=True)]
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
        return reports or [Progress()]

    def _start_what_fits(self) -> list[Report]:
        refused: list[Report] = []
        taken = sum(sequence.length + _LARGEST_BLOCK for sequence in self._running.values())
        for job, sequence in list(self._queued.items()):
            taken += sequence.length + _LARGEST_BLOCK
            if self._running and taken > self._kv_tokens:
                break
            del self._queued[job]
            prompt = prompt_tensor(sequence.job.prompt + sequence.generated)
            try:
                number = next(self._request_ids)
                sequence.handle = self._pipeline.add_request(number, prompt, sequence.config)
                self._running[job] = sequence
            except RuntimeError as error:
                refused.append(JobFailed(job=job, cause=refusal(error), caller_at_fault=True))
        return refused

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
        return Tokens(job=job, ids=ids, logprobs=logprobs, finish=finish) if ids or finish else None

    def _restart(self, sequence: _Sequence) -> bool:
        """Cancelled sequences keep their blocks for one more step, which can starve the rest."""
        sequence.restarts += 1
        left = sequence.job.sampling.max_tokens - len(sequence.generated)
        if sequence.restarts > _MOST_RESTARTS or left < 1:
            return False
        sequence.config.max_new_tokens = left
        sequence.config.min_new_tokens = min(left, sequence.config.min_new_tokens)
        self._queued = {sequence.job.job: sequence, **self._queued}
        return True


def _scheduler_config(order: Load) -> genai.SchedulerConfig:
    block_tokens = 16 if order.device.startswith("GPU") else _LARGEST_BLOCK
    config = genai.SchedulerConfig()
    # A cache that grows on demand overwrites old conversations before it grows.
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
