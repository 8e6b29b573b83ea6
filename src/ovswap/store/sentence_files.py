"""Read how an embedder or a reranker is meant to be used, from sentence-transformers' files."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovswap.errors import ModelUnavailable
from ovswap.model_files.tokenizer_files import tokenizer_folder
from ovswap.protocol.loading import Pooling
from ovswap.store.files import read_json, read_optional_text

POOLING_FILE = "1_Pooling/config.json"
SETTINGS_FILE = "config_sentence_transformers.json"
SENTENCE_FILES = (
    "modules.json",
    "sentence_bert_config.json",
    SETTINGS_FILE,
    "1_LogitScore/config.json",
    POOLING_FILE,
)
"""An export leaves these behind. The pooling comes last, since it makes a model servable."""

_POOLINGS: dict[str, Pooling] = {
    "cls": "cls",
    "cls_token": "cls",
    "mean": "mean",
    "mean_tokens": "mean",
    "lasttoken": "last",
}
_PLAIN_MODULES = ("Transformer", "Pooling", "Normalize", "LogitScore")
_TOKEN_OUTPUT = re.compile(rb' names="[^"]*\btoken_embeddings\b')
_POOLED_OUTPUT = re.compile(
    rb' names="[^"]*\bsentence_embedding\b[^>]*>\s*<dim>[^<]*</dim>\s*<dim>(-?\d+)'
)


@dataclass(frozen=True, kw_only=True)
class SentenceFacts:
    """What is done to a text before the model reads it, and to the model's output afterwards."""

    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    lowercases: bool = False
    trained_length: int | None = None
    """The tokens that its input was truncated to in training, which can be under its context."""
    pooling_modes: tuple[str, ...] = ()
    """In the file's own words. With several, their vectors are joined."""
    pools_prompt: bool = True
    later_layers: tuple[str, ...] = ()
    """The kinds of the modules, such as Dense, that an export of the transformer alone lacks."""
    pooled_width: int | None = None
    """Of the graph's `sentence_embedding` output, if it has one. 0 if the graph does not say."""
    needs_own_pooling: bool = False
    """That output has been through a dense layer, or is the only one."""
    answer_ids: tuple[int, ...] = ()
    """For a language model that reranks: the tokens for no and yes, or for yes alone."""

    @property
    def pooling(self) -> Pooling | None:
        return _POOLINGS.get("+".join(self.pooling_modes))


def read_sentence_facts(folder: Path, tokenizer_config: Mapping[str, Any]) -> SentenceFacts:
    graph = (folder / "openvino_model.xml").read_bytes()
    if not any((folder / name).exists() for name in SENTENCE_FILES):
        folder = tokenizer_folder(folder)
    settings, pooling = read_json(folder / SETTINGS_FILE), read_json(folder / POOLING_FILE)
    transformer = read_json(folder / "sentence_bert_config.json")
    scoring = read_json(folder / "1_LogitScore/config.json")
    stated = settings.get("prompts")
    stated = stated if isinstance(stated, dict) else {}
    prompts = {name: text for name, text in stated.items() if isinstance(text, str)}
    lengths = transformer.get("max_seq_length"), tokenizer_config.get("model_max_length")
    answers = scoring.get("false_token_id"), scoring.get("true_token_id")
    pooled, tokens = _POOLED_OUTPUT.search(graph), _TOKEN_OUTPUT.search(graph)
    # A graph lists each layer after those that it reads.
    has_dense_layer = tokens and b'"MatMul"' in graph[tokens.end() :]
    layers = later_layers(folder)
    return SentenceFacts(
        prompts=prompts,
        default_prompt=prompts.get(str(settings.get("default_prompt_name")), ""),
        lowercases=transformer.get("do_lower_case") is True,
        trained_length=next((each for each in lengths if isinstance(each, int) and each > 0), None),
        pooling_modes=_pooling_modes(pooling),
        pools_prompt=pooling.get("include_prompt") is not False,
        later_layers=layers,
        pooled_width=max(0, int(pooled[1])) if pooled else None,
        needs_own_pooling=bool(pooled and (has_dense_layer or layers or not tokens)),
        answer_ids=tuple(each for each in answers if isinstance(each, int)),
    )


def stated_pooling(folder: Path) -> Pooling | None:
    return SentenceFacts(pooling_modes=_pooling_modes(read_json(folder / POOLING_FILE))).pooling


def later_layers(folder: Path) -> tuple[str, ...]:
    file = folder / "modules.json"
    try:
        listed = [each["type"] for each in json.loads(read_optional_text(file) or "[]")]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ModelUnavailable(f"{file} should hold a JSON list of modules") from None
    kinds = {str(name).rpartition(".")[2] for name in listed}
    kinds |= {"Dense" for _ in folder.glob("*_Dense")}
    return tuple(sorted(kinds.difference(_PLAIN_MODULES)))


def _pooling_modes(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Newer releases name the modes, and older ones have a flag for each."""
    if named := config.get("pooling_mode"):
        return tuple(map(str, named if isinstance(named, list) else [named]))
    flags = (key for key, chosen in config.items() if chosen is True)
    return tuple(key.removeprefix("pooling_mode_") for key in flags if "pooling_mode_" in key)
