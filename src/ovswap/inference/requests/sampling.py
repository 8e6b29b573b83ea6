"""The sampling fields that every text dialect shares."""

import contextlib
import random
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from ovswap.chat.markers import StopStrings
from ovswap.inference.requests.validation import Body
from ovswap.protocol.constraints import Constraint
from ovswap.protocol.text import Sampling

MAX_CHOICES = 128
LOWEST_TOP_P = 1e-6
"""It already leaves one token. GenAI fails on a value that is 0 as a 32-bit float."""
LOWEST_TEMPERATURE = 1e-3
"""Below this the engine's softmax overflows, and sampling is greedy in all but name."""
DEFAULT_TOP_K = 50
"""What transformers samples from when a model's generation config states no `top_k`."""

TokenId = Annotated[int, Field(ge=0, lt=1 << 31)]
StopString = Annotated[str, Field(max_length=1000)]

_HIGHEST_TEMPERATURE = 1e6
"""All tokens are as likely as each other by then, and a 32-bit float still holds it."""
_PENALTY_WINDOW = 64
"""How far back llama.cpp's and Ollama's `repeat_penalty` looks, unless the request says."""
_NEWER_LIMITS = ("max_new_tokens", "max_output_tokens", "max_completion_tokens")
"""These overrule `max_tokens`, which many clients fill in by themselves."""
_MORE_STOPS = ("stop_sequences", "stop_strings")


class SamplingFields(Body):
    """How to sample and when to stop, under our names or any other server's."""

    synonyms = {
        **dict.fromkeys((*_NEWER_LIMITS, "n_predict", "num_predict"), "max_tokens"),
        **dict.fromkeys(_MORE_STOPS, "stop"),
        **dict.fromkeys(("n_cmpl", "num_return_sequences"), "n"),
        "min_new_tokens": "min_tokens",
        "no_stop_trim": "include_stop_str_in_output",
        "num_beams": "best_of",
        "random_seed": "seed",
        "repeat_penalty": "repetition_penalty",
        "stop_tokens": "stop_token_ids",
    }
    unsupported = {
        **dict.fromkeys(("typical_p", "typical", "tfs_z", "tfs", "guidance_scale"), (1,)),
        **dict.fromkeys(("top_n_sigma", "adaptive_target"), (-1,)),
        **dict.fromkeys(("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability"), ()),
        **dict.fromkeys(("top_a", "lora", "use_beam_search", "no_repeat_ngram_size"), ()),
        **dict.fromkeys(("bad_words", "bad_words_ids", "allowed_token_ids", "min_length"), ()),
        **dict.fromkeys(("truncate_prompt_tokens", "prompt_logprobs", "post_sampling_probs"), ()),
        **dict.fromkeys(("stop_regex", "logits_processors", "custom_logit_processor"), ()),
        **dict.fromkeys(("diversity_penalty", "penalty_alpha", "prompt_embeds"), ()),
    }

    temperature: float | None = None
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=1 << 31)
    min_p: float | None = Field(None, ge=0, lt=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_last_n: int | None = Field(None, ge=-1, lt=1 << 31)
    seed: int | None = None
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: StopString | Annotated[list[StopString], Field(max_length=256)] = []
    stop_token_ids: list[TokenId] = Field([], max_length=256)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}
    best_of: int = Field(1, ge=1)
    length_penalty: float = Field(1, ge=-100, le=100)
    num_assistant_tokens: int | None = Field(None, ge=1, le=256)
    assistant_confidence_threshold: float | None = Field(None, gt=0, le=1)
    max_ngram_size: int = Field(3, ge=1, le=64)

    @classmethod
    def translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """llama.cpp's, SGLang's and transformers' forms."""
        if limits := [fields[name] for name in _NEWER_LIMITS if name in fields]:
            fields["max_tokens"] = limits[-1]
        if len(stops := [fields[name] for name in ("stop", *_MORE_STOPS) if name in fields]) > 1:
            first, *others = [each if isinstance(each, list) else [each] for each in stops]
            more = [stop for each in others for stop in each if stop not in first]
            fields["stop"] = first + more
        if fields.get("do_sample") is False:
            fields["temperature"] = 0
        if fields.get("repeat_penalty") == fields.get("repetition_penalty") == 0:
            fields["repetition_penalty"] = 1  # Clients send 0 to mean no penalty.
        if "repeat_penalty" in fields:
            fields.setdefault("repeat_last_n", _PENALTY_WINDOW)
        if fields.get("max_tokens") in (-1, -2):
            del fields["max_tokens"]
        if isinstance(pairs := fields.get("logit_bias"), list):
            with contextlib.suppress(TypeError, ValueError):  # Validation names the mistake.
                fields["logit_bias"] = {t: -100 if bias is False else bias for t, bias in pairs}
        return fields

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        """The JSON Schema that the finished answer has to fit."""
        return None

    @property
    def strict_tools(self) -> dict[str, dict[str, Any]]:
        """The schemas that calls' arguments have to fit, by the tool's name."""
        return {}

    def new_stops(self) -> StopStrings:
        return StopStrings(self.stop_strings, keep_stop=self.include_stop_str_in_output)

    def sampling(
        self,
        defaults: Mapping[str, Any],
        *,
        max_tokens: int,
        stop_token_ids: tuple[int, ...] = (),
        logprobs: int | None = None,
        choice: int = 0,
        constraint: Constraint | None = None,
    ) -> Sampling:
        """A field that the request leaves out comes from the model's generation_config.json."""

        def chosen(name: str, default: float) -> float:
            stated = (getattr(self, name), defaults.get(name))
            return next((value for value in stated if isinstance(value, int | float)), default)

        temperature, top_p = chosen("temperature", 1), chosen("top_p", 1)
        greedy = temperature < LOWEST_TEMPERATURE or top_p < LOWEST_TOP_P
        seed = random.getrandbits(32) if self.seed in (None, -1) else self.seed or 0
        window = int(chosen("repeat_last_n", -1))
        # A model's own penalty is meant for sampling, and GenAI's beam search would refuse it.
        is_penalised = window != 0 and (self.best_of == 1 or self.repetition_penalty is not None)
        return Sampling(
            max_tokens=max_tokens,
            min_tokens=min(self.min_tokens, max_tokens),
            temperature=0 if greedy else min(temperature, _HIGHEST_TEMPERATURE),
            top_p=top_p,
            top_k=max(0, int(chosen("top_k", DEFAULT_TOP_K))) or None,
            min_p=chosen("min_p", 0),
            repetition_penalty=chosen("repetition_penalty", 1) if is_penalised else 1,
            penalty_window=max(0, window) or None,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=(seed + choice * 0x9E3779B1) % (1 << 32),
            stop_token_ids=tuple(dict.fromkeys((*stop_token_ids, *self.stop_token_ids))),
            # A finished grammar allows nothing but an end token.
            ignore_eos=self.ignore_eos and not constraint,
            logit_bias=tuple(self.logit_bias.items()),
            logprobs=logprobs is not None,
            top_logprobs=logprobs or 0,
            constraint=constraint,
            beams=self.best_of,
            beam_rank=choice if self.best_of > 1 else 0,
            length_penalty=self.length_penalty,
            max_draft_tokens=self.num_assistant_tokens,
            draft_confidence=self.assistant_confidence_threshold,
            lookup_ngram_size=self.max_ngram_size,
        )
