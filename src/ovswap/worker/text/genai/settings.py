"""Translate orders into GenAI's terms, for every text engine."""

from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from ovswap.protocol.loading import Load, Tuning
from ovswap.protocol.text import FinishReason, Generate, Sampling
from ovswap.worker.text.genai.structural_tags import structured_output

_DEFAULT_DRAFT_TOKENS = 5


def device_properties(order: Load) -> dict[str, Any]:
    properties: dict[str, Any] = dict(order.properties)
    if order.device == "CPU":
        # Unbounded, this cache keeps a kernel for every prompt length it has seen.
        properties.setdefault("CPU_RUNTIME_CACHE_CAPACITY", 100)
    return properties


def pipeline_properties(order: Load) -> dict[str, Any]:
    properties = device_properties(order)
    if order.tuning.prompt_lookup:
        properties["prompt_lookup"] = True
    if order.tuning.draft_path:
        device = order.tuning.draft_device or order.device
        properties["draft_model"] = genai.draft_model(order.tuning.draft_path, device)
    return properties


def has_vision(order: Load) -> bool:
    return Path(order.path, "openvino_language_model.xml").exists()


def trial_generation(*, thorough: bool, vision: bool) -> Generate:
    # A longer prompt also builds the kernels that the first real one would wait for.
    length, tokens = (40, 2) if thorough else (1, 1)
    return Generate(
        prompt=list(range(1, length + 1)),
        text="a " * length if vision else None,
        sampling=Sampling(max_tokens=tokens, ignore_eos=True),
    )


def prompt_tensor(prompt: list[int]) -> ov.Tensor:
    return ov.Tensor(np.array([prompt], dtype=np.int64))


def generation_config(sampling: Sampling, tuning: Tuning) -> genai.GenerationConfig:
    """Raises RuntimeError for a combination that GenAI refuses."""
    if field := _lacking(sampling):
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
        config.num_assistant_tokens = sampling.draft_tokens or _DEFAULT_DRAFT_TOKENS
    if tuning.prompt_lookup:
        config.max_ngram_size = sampling.lookup_ngram_size
    if sampling.constraint:
        config.structured_output_config = structured_output(sampling.constraint)
    config.validate()
    return config


def _lacking(sampling: Sampling) -> str | None:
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


def finish_reason(generated: list[int], sampling: Sampling) -> FinishReason:
    ended_itself = not sampling.ignore_eos and set(generated[-1:]) & set(sampling.stop_token_ids)
    return "length" if len(generated) >= sampling.max_tokens and not ended_itself else "stop"


def refusal(error: Exception) -> str:
    """The last line of a failed check is its explanation."""
    return str(error).strip().splitlines()[-1]
