"""Compile a grammar before a real pipeline depends on it.

GenAI compiles a grammar only when it samples the first token under it. That can take seconds, and
a failure spoils every sequence in the batch. So one token is first sampled from a model that does
nothing. It has the same tokenizer, which keeps what was compiled.
"""

import functools
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai

from ovswap.protocol.constraints import Unenforceable
from ovswap.worker.engines.base import BadJob
from ovswap.worker.failures import last_line
from ovswap.worker.text.genai.settings import prompt_tensor

_POLL_SECONDS = 0.01


class GrammarCheck:
    def __init__(self, tokenizer: genai.Tokenizer, vocabulary_size: int | None) -> None:
        self._tokenizer = tokenizer
        self._vocabulary_size = vocabulary_size
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._latest: Future[None] | None = None

    def __call__(self, config: genai.GenerationConfig) -> None:
        """Raises BadJob."""
        if config.structured_output_config is None:
            return
        trial = genai.GenerationConfig(max_new_tokens=1)
        trial.structured_output_config = config.structured_output_config
        trial.stop_token_ids = config.stop_token_ids
        try:
            self._pipeline.generate(prompt_tensor([0]), trial)
        except RuntimeError as error:
            del self._pipeline  # Its state is spoiled too.
            raise BadJob(str(Unenforceable(last_line(error)))) from None

    def start(self, config: genai.GenerationConfig) -> Future[None] | None:
        """In a thread, so that other replies go on meanwhile. None if there is no grammar."""
        if config.structured_output_config is None:
            return None
        self._latest = self._thread.submit(self, config)
        return self._latest

    @property
    def busy(self) -> bool:
        return bool(self._latest and not self._latest.done())

    def wait_briefly(self) -> None:
        wait([self._latest] if self._latest else [], _POLL_SECONDS)

    @functools.cached_property
    def _pipeline(self) -> genai.LLMPipeline:
        return uniform_pipeline(self._tokenizer, self._vocabulary_size)


def uniform_pipeline(tokenizer: genai.Tokenizer, vocabulary_size: int | None) -> genai.LLMPipeline:
    """Its model finds every token as likely as any other."""
    ids, mask = (ops.parameter([-1, -1], np.int64, name=n) for n in ("input_ids", "attention_mask"))
    beams = ops.parameter([-1], np.int32, name="beam_idx")
    shape = np.array([1, 1, vocabulary_size or len(tokenizer.get_vocab())])
    logits = ops.broadcast(ops.convert(ops.reduce_min(ids, [0, 1]), np.float32), shape)
    logits.output(0).set_names({"logits"})
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.xml")
        ov.save_model(ov.Model([logits], [ids, mask, beams]), file)
        graph, weights = read_ir(file)
    properties = {"ATTENTION_BACKEND": "SDPA", "INFERENCE_NUM_THREADS": 1}
    return genai.LLMPipeline(graph, weights, tokenizer, "CPU", **properties)


def read_ir(file: Path) -> tuple[str, ov.Tensor]:
    weights = np.fromfile(file.with_suffix(".bin"), np.uint8)
    return file.read_text(encoding="utf-8"), ov.Tensor(weights)
