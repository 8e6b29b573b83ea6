"""Text generation by continuous batching, with a prefix cache."""

from dataclasses import dataclass

import openvino_genai as genai
from openvino_genai.py_openvino_genai import GenerationHandle

from ovswap.protocol import Generate, JobFailed, Load, Progress, Report, Sampling, Tokens
from ovswap.worker.engines.base import Engine
from ovswap.worker.engines.generation import (
    finish_reason,
    generation_config,
    pipeline_properties,
    prompt_tensor,
    refusal,
)

_SPARE_BLOCKS = 2


@dataclass
class _Sequence:
    handle: GenerationHandle
    sampling: Sampling
    generated: int = 0
    last_token: int | None = None


class BatchedEngine(Engine):
    def __init__(self, order: Load) -> None:
        self._tuning = order.tuning
        self._sequences: dict[int, _Sequence] = {}
        self._submitted = 0
        self._pipeline = genai.ContinuousBatchingPipeline(
            order.path, _scheduler_config(order), order.device, pipeline_properties(order)
        )

    @property
    def busy(self) -> bool:
        return bool(self._sequences) or self._pipeline.has_non_finished_requests()

    def submit(self, job: Generate) -> list[Report]:
        self._submitted += 1
        try:
            config = generation_config(job.sampling, self._tuning)
            handle = self._pipeline.add_request(self._submitted, prompt_tensor(job.prompt), config)
        except RuntimeError as error:
            return [JobFailed(job=job.job, cause=refusal(error), caller_at_fault=True)]
        self._sequences[job.job] = _Sequence(handle, job.sampling)
        return []

    def cancel(self, job: int) -> None:
        if sequence := self._sequences.pop(job, None):
            sequence.handle.cancel()

    def step(self) -> list[Report]:
        self._pipeline.step()
        reports = [self._collect(job, sequence) for job, sequence in list(self._sequences.items())]
        return [report for report in reports if report] or [Progress()]

    def _collect(self, job: int, sequence: _Sequence) -> Report | None:
        ids: list[int] = []
        logprobs: list[float] = []
        while sequence.handle.can_read():  # A read with nothing to give would never return.
            ranked = sorted(sequence.handle.read().values(), key=lambda output: -output.score)
            if ranked:
                output = ranked[min(sequence.sampling.beam_rank, len(ranked) - 1)]
                ids += output.generated_ids
                logprobs += output.generated_log_probs if sequence.sampling.logprobs else []
        if ids:
            sequence.generated += len(ids)
            sequence.last_token = ids[-1]
        status = sequence.handle.get_status()
        if status == genai.GenerationStatus.RUNNING:
            return Tokens(job=job, ids=ids, logprobs=logprobs) if ids else None
        del self._sequences[job]
        if status == genai.GenerationStatus.IGNORED:
            return JobFailed(job=job, cause="the KV cache is full; raise kvCache or ask for less")
        finish = finish_reason(sequence.generated, sequence.last_token, sequence.sampling)
        return Tokens(job=job, ids=ids, logprobs=logprobs, finish=finish)


def _scheduler_config(order: Load) -> genai.SchedulerConfig:
    block_tokens = 16 if order.device.startswith("GPU") else 32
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
