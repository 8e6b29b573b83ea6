"""Compile a constraint as GenAI's engines will, and see what following it costs."""

import statistics
import time
from pathlib import Path

import numpy as np
import openvino_genai as genai
from msgspec.structs import replace

from ovswap.protocol.checks import TryXgrammar
from ovswap.protocol.constraints import (
    Constraint,
    JsonValue,
    OneOf,
    Repeated,
    Series,
    Unenforceable,
)
from ovswap.worker.cache_files.tokenizer_ir import folder_with_tokenizer
from ovswap.worker.engines.threaded import TokenWatcher
from ovswap.worker.failures import last_line
from ovswap.worker.text.checks.llguidance_trial import try_llguidance
from ovswap.worker.text.genai.grammar_check import read_ir, uniform_pipeline
from ovswap.worker.text.genai.settings import prompt_tensor
from ovswap.worker.text.genai.structural_tags import structured_output

_WALK_TOKENS = 128
_WALK_SECONDS = 2
_COSTLY_SECONDS = 0.01
_MAX_GROWTH = 3

_pipelines: dict[str, genai.LLMPipeline] = {}
"""The latest model's, by its compiled folder, whose name changes with its files."""


def try_xgrammar(trial: TryXgrammar) -> None:
    is_json = _has_json(trial.constraint)
    if not is_json:  # xgrammar takes a grammar that no text can match, and then allows any.
        try_llguidance(trial.constraint)
    pipeline = _pipelines.pop(trial.compiled_folder, None)
    _pipelines.clear()
    pipeline = pipeline or uniform_pipeline(_tokenizer(trial), trial.model.vocabulary_size)
    # JSON's tokens differ too much in their cost for a walk to show a trend.
    costs = _walk(pipeline, trial, 1 if is_json else _WALK_TOKENS)
    _pipelines[trial.compiled_folder] = pipeline  # A failure would have spoiled its state.
    if _keeps_growing(costs):
        raise Unenforceable("it is so ambiguous that each token takes longer than the last")


def _walk(pipeline: genai.LLMPipeline, trial: TryXgrammar, tokens: int) -> list[float]:
    """The CPU time of each random token after the first."""
    config = genai.GenerationConfig(max_new_tokens=tokens, do_sample=True)
    config.stop_token_ids = set(trial.stop_tokens)
    config.structured_output_config = structured_output(trial.constraint)
    times: list[float] = []

    def watch(ids: list[int]) -> bool:
        times.append(time.process_time())
        return times[-1] - times[0] < _WALK_SECONDS

    try:
        pipeline.generate(prompt_tensor([0]), config, TokenWatcher(watch))
    except RuntimeError as error:
        raise Unenforceable(last_line(error)) from None
    costs: list[float] = np.diff(times).tolist()
    return costs


def _keeps_growing(costs: list[float]) -> bool:
    """xgrammar follows every reading of an ambiguous grammar, with no limit on that work."""
    costly = [cost for cost in costs if cost > _COSTLY_SECONDS]
    if sum(costs) < _WALK_SECONDS or not (third := len(costly) // 3):
        return False
    return statistics.median(costly[-third:]) > _MAX_GROWTH * statistics.median(costly[:third])


def _has_json(constraint: Constraint) -> bool:
    match constraint:
        case Series(parts) | OneOf(parts):
            return any(map(_has_json, parts))
        case Repeated(part):
            return _has_json(part)
    return isinstance(constraint, JsonValue)


def _tokenizer(trial: TryXgrammar) -> genai.Tokenizer:
    """It is read into memory, since on Windows an open file would hold the model's folder."""
    order = replace(trial.model, engine="batched")
    if Path(trial.compiled_folder, "openvino_tokenizer.xml").exists():
        order = replace(order, path=trial.compiled_folder)
    with folder_with_tokenizer(order) as folder:
        return genai.Tokenizer(
            *read_ir(Path(folder, "openvino_tokenizer.xml")),
            *read_ir(Path(folder, "openvino_detokenizer.xml")),
        )
