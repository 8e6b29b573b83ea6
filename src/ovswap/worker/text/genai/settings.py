"""Translate orders into GenAI's terms, for the batched and the sequential engine."""

import sys
from typing import Any

import msgspec
import numpy as np
import openvino as ov
import openvino_genai as genai

from ovswap.protocol.loading import Load, TextEngineOptions
from ovswap.protocol.text import FinishReason, Sampling
from ovswap.worker.text.defaults import device_properties
from ovswap.worker.text.genai.structural_tags import structured_output

UNLIMITED = 2 * sys.maxsize + 1
"""GenAI ends a reply at `max_length` only if `max_new_tokens` has this value."""
_DEFAULT_DRAFT_TOKENS = 5


def pipeline_properties(order: Load) -> dict[str, Any]:
    properties = device_properties(order)
    if order.tuning.prompt_lookup:
        properties["prompt_lookup"] = True
    if order.tuning.draft_path:
        device = order.tuning.draft_device or order.device
        properties["draft_model"] = genai.draft_model(order.tuning.draft_path, device)
    return properties


def speculates(order: Load) -> bool:
    return bool(order.tuning.draft_path or order.tuning.prompt_lookup)


def prompt_tensor(prompt: list[int]) -> ov.Tensor:
    return ov.Tensor(np.array([prompt], dtype=np.int64))


def generation_config(sampling: Sampling, tuning: TextEngineOptions) -> genai.GenerationConfig:
    """Raises RuntimeError for a combination that GenAI refuses."""
    if field := _unsupported(sampling):
        raise RuntimeError(f"{field} cannot be had from OpenVINO GenAI, which runs this model")
    config = genai.GenerationConfig()
    config.apply_chat_template = False
    config.max_new_tokens = sampling.max_tokens
    config.min_new_tokens = sampling.min_tokens
    config.stop_token_ids = set(sampling.stop_token_ids)
    config.ignore_eos = sampling.ignore_eos
    config.logprobs = int(sampling.logprobs)
    config.repetition_penalty = sampling.repetition_penalty
    config.presence_penalty = sampling.presence_penalty
    config.frequency_penalty = sampling.frequency_penalty
    if sampling.beams > 1:
        config.num_beams = sampling.beams
        config.num_return_sequences = sampling.beam_rank + 1
        config.length_penalty = sampling.length_penalty
    elif sampling.temperature > 0:
        config.do_sample = True
        config.temperature = sampling.temperature
        config.top_p = sampling.top_p
        config.min_p = sampling.min_p
        config.rng_seed = sampling.seed
        if sampling.top_k:
            config.top_k = sampling.top_k
    if tuning.draft_path and sampling.draft_confidence:
        config.assistant_confidence_threshold = sampling.draft_confidence
    elif tuning.draft_path or tuning.prompt_lookup:
        config.num_assistant_tokens = sampling.max_draft_tokens or _DEFAULT_DRAFT_TOKENS
    if tuning.prompt_lookup:
        config.max_ngram_size = sampling.lookup_ngram_size
    if sampling.constraint:
        config.structured_output_config = structured_output(sampling.constraint)
    config.validate()
    return config


def _unsupported(sampling: Sampling) -> str | None:
    """What GenAI would ignore. Its beam search applies no rule to the logits, and with
    `min_tokens` a finished grammar would allow no token at all."""
    is_search, is_constrained = sampling.beams > 1, sampling.constraint is not None
    asked = {
        "logit_bias": bool(sampling.logit_bias),
        "logprobs of an echoed prompt": sampling.prompt_logprobs,
        "the logprobs of more than one token in each place": sampling.top_logprobs > 1,
        "best_of with a schema, a grammar or a demanded call": is_search and is_constrained,
        "best_of with min_tokens": is_search and sampling.min_tokens > 0,
        "min_tokens with a schema, a grammar or a demanded call": (
            is_constrained and sampling.min_tokens > 0
        ),
    }
    return next((what for what, is_asked in asked.items() if is_asked), None)


def within(sampling: Sampling, max_new_tokens: int) -> Sampling:
    return msgspec.structs.replace(
        sampling,
        max_tokens=min(sampling.max_tokens, max_new_tokens),
        min_tokens=min(sampling.min_tokens, max_new_tokens),
    )


def is_too_long(error: RuntimeError) -> bool:
    """Whether GenAI has refused a prompt of `max_length` tokens or more."""
    return "max_length" in str(error)


def finish_reason(generated: list[int], sampling: Sampling) -> FinishReason:
    ended_itself = not sampling.ignore_eos and set(generated[-1:]) & set(sampling.stop_token_ids)
    return "length" if len(generated) >= sampling.max_tokens and not ended_itself else "stop"
