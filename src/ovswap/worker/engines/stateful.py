"""Text generation one sequence at a time, on the only pipeline that an NPU supports."""

import queue
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import SupportsInt

import openvino_genai as genai

from ovswap.protocol import Generate, JobFailed, Load, Report, Tokens
from ovswap.worker.engines.base import Engine
from ovswap.worker.engines.generation import (
    finish_reason,
    generation_config,
    pipeline_properties,
    prompt_tensor,
    refusal,
)

_POLL_SECONDS = 0.01


class _Stream(genai.StreamerBase):  # type: ignore[misc]
    """Carries one job's tokens from the generating thread to the loop."""

    def __init__(self, job: Generate, reports: queue.SimpleQueue[Report]) -> None:
        super().__init__()
        self.job = job
        self.cancelled = False
        self.ids: list[int] = []
        self._reports = reports

    def write(self, token: SupportsInt | Sequence[SupportsInt]) -> genai.StreamingStatus:
        if self.cancelled:
            return genai.StreamingStatus.CANCEL
        ids = [int(each) for each in token] if isinstance(token, Sequence) else [int(token)]
        self.ids += ids
        self._reports.put(Tokens(job=self.job.job, ids=ids))
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


class StatefulEngine(Engine):
    def __init__(self, order: Load) -> None:
        properties = pipeline_properties(order)
        if order.device != "NPU" and not (order.tuning.draft_path or order.tuning.prompt_lookup):
            properties["ATTENTION_BACKEND"] = "SDPA"
        self._pipeline = genai.LLMPipeline(order.path, order.device, **properties)
        self._tuning = order.tuning
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._jobs: deque[tuple[_Stream, Future[None]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._jobs) or not self._reports.empty()

    def submit(self, job: Generate) -> list[Report]:
        try:
            if job.sampling.logprobs or job.sampling.beams > 1:
                raise RuntimeError("logprobs and beam search need the batched engine")
            config = generation_config(job.sampling, self._tuning)
        except RuntimeError as error:
            return [JobFailed(job=job.job, cause=refusal(error), caller_at_fault=True)]
        stream = _Stream(job, self._reports)
        self._jobs.append((stream, self._thread.submit(self._generate, stream, config)))
        return []

    def cancel(self, job: int) -> None:
        for stream, _ in self._jobs:
            stream.cancelled |= stream.job.job == job

    def step(self) -> list[Report]:
        while self._jobs and self._jobs[0][1].done():
            self._jobs.popleft()[1].result()
        try:
            return [self._reports.get(timeout=_POLL_SECONDS)] if self.busy else []
        except queue.Empty:
            return []

    def _generate(self, stream: _Stream, config: genai.GenerationConfig) -> None:
        if stream.cancelled:
            return
        job = stream.job
        self._pipeline.generate(prompt_tensor(job.prompt), config, stream)
        finish = finish_reason(stream.ids, job.sampling)
        self._reports.put(Tokens(job=job.job, ids=[], finish=finish))
