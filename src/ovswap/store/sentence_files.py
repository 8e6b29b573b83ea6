"""Read how an embedder or a reranker is meant to be used, from sentence-transformers' files."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovswap.errors import ModelUnavailable
from ovswap.model_files.sentence_layers import (
    MODULES_FILE,
    Module,
    read_layers,
    read_modules,
    width_after,
)
from ovswap.model_files.tokenizer_files import tokenizer_folder
from ovswap.protocol.loading import Pooling
from ovswap.store.files import read_json, read_optional_text

CARD_FILE = "README.md"
POOLING_FILE = "1_Pooling/config.json"
SETTINGS_FILE = "config_sentence_transformers.json"
SENTENCE_FILES = (
    MODULES_FILE,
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
_USUAL_PREFIXES = (("query: ", "passage: "), ("search_query: ", "search_document: "))
_TOKEN_OUTPUT = re.compile(rb' names="[^"]*\btoken_embeddings\b')
_POOLED_OUTPUT = re.compile(
    rb' names="[^"]*\bsentence_embedding\b[^>]*>\s*<dim>[^<]*</dim>\s*<dim>(-?\d+)'
)


@dataclass(frozen=True, kw_only=True)
class SentenceFacts:
    """What is done to a text before the model reads it, and to the model's output afterwards."""

    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str = ""
    card_prefixes: tuple[str, ...] = ()
    """For a query and a document, if its card quotes a usual pair and its files name no prompts."""
    lowercases: bool = False
    trained_length: int | None = None
    """The tokens that its input was truncated to in training, which can be under its context."""
    pooling_modes: tuple[str, ...] = ()
    """In the file's own words. With several, their vectors are joined."""
    pools_prompt: bool = True
    later_layers: tuple[str, ...] = ()
    """The kinds of the modules, such as Dense, that an export of the transformer alone lacks."""
    layers_problem: str = ""
    """Why a worker cannot run those layers from their folders, where the graph lacks them."""
    layers_width: int = 0
    """Of the last of them, if a worker runs them."""
    pooled_width: int | None = None
    """Of the graph's `sentence_embedding` output, if it has one. 0 if the graph does not say."""
    needs_own_pooling: bool = False
    """That output has been through a dense layer, or is the only one."""
    answer_ids: tuple[int, ...] = ()
    """For a language model that reranks: the tokens for no and yes, or for yes alone."""

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self.default_prompt_name, "")

    @property
    def width(self) -> int:
        """Of its vectors. 0 if that is the transformer's."""
        return self.pooled_width or self.layers_width

    @property
    def pooling(self) -> Pooling | None:
        return _POOLINGS.get("+".join(self.pooling_modes))


def read_sentence_facts(folder: Path, tokenizer_config: Mapping[str, Any]) -> SentenceFacts:
    graph = (folder / "openvino_model.xml").read_bytes()
    pooled, tokens = _POOLED_OUTPUT.search(graph), _TOKEN_OUTPUT.search(graph)
    layers = later_layers(folder)
    layers_width, problem = _inspect_layers(folder) if layers and not pooled else (0, "")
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
    # A graph lists each layer after those that it reads.
    has_dense_layer = tokens and b'"MatMul"' in graph[tokens.end() :]
    return SentenceFacts(
        prompts=prompts,
        default_prompt_name=str(settings.get("default_prompt_name") or ""),
        card_prefixes=() if any(prompts.values()) else _card_prefixes(folder),
        lowercases=transformer.get("do_lower_case") is True,
        trained_length=next((each for each in lengths if isinstance(each, int) and each > 0), None),
        pooling_modes=_pooling_modes(pooling),
        pools_prompt=pooling.get("include_prompt") is not False,
        later_layers=layers,
        layers_problem=problem,
        layers_width=layers_width,
        pooled_width=max(0, int(pooled[1])) if pooled else None,
        needs_own_pooling=bool(pooled and (has_dense_layer or layers or not tokens)),
        answer_ids=tuple(each for each in answers if isinstance(each, int)),
    )


def stated_pooling(folder: Path) -> Pooling | None:
    return SentenceFacts(pooling_modes=_pooling_modes(read_json(folder / POOLING_FILE))).pooling


def listed_modules(folder: Path) -> list[Module]:
    try:
        return read_modules(folder)
    except (ValueError, OSError) as error:
        raise ModelUnavailable(str(error)) from None


def later_layers(folder: Path) -> tuple[str, ...]:
    if modules := listed_modules(folder):
        return tuple(sorted({each.kind for each in modules if each.is_layer}))
    return ("Dense",) if any(tokenizer_folder(folder).glob("*_Dense")) else ()


def stated_width(folder: Path) -> int:
    """What the last dense layer's config says, which needs no weights. 0 if there is none."""
    paths = [each.path for each in listed_modules(folder) if each.kind == "Dense"]
    width = read_json(folder / paths[-1] / "config.json").get("out_features") if paths else 0
    return width if isinstance(width, int) else 0


def _card_prefixes(folder: Path) -> tuple[str, ...]:
    with contextlib.suppress(ModelUnavailable):  # No model needs its card to be readable.
        card = read_optional_text(folder / CARD_FILE) or ""
        for pair in _USUAL_PREFIXES:
            if all(re.search(f"[\"'`]{prefix}", card) for prefix in pair):
                return pair
    return ()


def _inspect_layers(folder: Path) -> tuple[int, str]:
    """Their width, or else why a worker cannot run them."""
    hidden_size = read_json(folder / "config.json").get("hidden_size")
    try:
        layers = read_layers(folder, hidden_size if isinstance(hidden_size, int) else 0)
    except ValueError as error:
        return 0, str(error)
    return width_after(layers), "" if layers else f"no {MODULES_FILE} lists it"


def _pooling_modes(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Newer releases name the modes, and older ones have a flag for each."""
    if named := config.get("pooling_mode"):
        return tuple(map(str, named if isinstance(named, list) else [named]))
    flags = (key for key, chosen in config.items() if chosen is True)
    return tuple(key.removeprefix("pooling_mode_") for key in flags if "pooling_mode_" in key)
