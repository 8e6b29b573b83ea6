"""A model's tokenizer in the format of `tokenizer.json`, for the front and for workers."""

import json
import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from ovswap.model_files.tokenizer_files import tokenizer_file, tokenizer_folder

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_FLAGS = ("special", "lstrip", "rstrip", "single_word")


def read_tokenizer_definition(folder: Path) -> str:
    """The folder's `tokenizer.json`, or one made from its SentencePiece `tokenizer.model`, which
    takes about a second."""
    file = tokenizer_file(tokenizer_folder(folder))
    if file.suffix == ".json":
        return file.read_text(encoding="utf-8-sig")
    definition: str = _from_sentencepiece(file.parent).to_str()
    return definition


def _from_sentencepiece(folder: Path) -> Tokenizer:
    """transformers can do this too, but it is too heavy for the front, and for some models it
    has to run code that comes with them."""
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    if not model.pieces or model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise ValueError("its tokenizer.model is not SentencePiece BPE, so it needs tokenizer.json")
    config = _read_json(folder / "special_tokens_map.json")
    config |= _read_json(folder / "tokenizer_config.json")
    added = _added_tokens(folder, config, [piece.piece for piece in model.pieces])
    # An added token may take over a piece's id, as InternLM2's turn tags do.
    pieces = {index: piece for index, piece in enumerate(model.pieces) if index not in added}
    vocabulary = {piece.piece: index for index, piece in pieces.items()}
    vocabulary |= {token.content: index for index, token in added.items()}
    scores = {piece.piece: piece.score for piece in pieces.values() if piece.type == piece.NORMAL}
    symbols = [piece.piece for piece in pieces.values() if piece.type == piece.USER_DEFINED]
    tokenizer = Tokenizer(
        BPE(
            vocabulary,
            _merges(scores),
            unk_token=model.pieces[model.trainer_spec.unk_id].piece,
            fuse_unk=True,
            byte_fallback=model.trainer_spec.byte_fallback,
            ignore_merges=bool(symbols),  # No merge leads to a user-defined symbol.
        )
    )
    tokenizer.add_tokens(list(added.values()))
    _set_text_rules(tokenizer, model.normalizer_spec, config, symbols)
    first = [_token_text(config.get("bos_token"))] if config.get("add_bos_token", True) else []
    last = [_token_text(config.get("eos_token"))] if config.get("add_eos_token") else []
    first, last = ([text for text in each if text in vocabulary] for each in (first, last))
    tokenizer.post_processor = TemplateProcessing(
        single=[*first, "$A", *last],
        pair=[*first, "$A", *last, *first, "$B", *last],
        special_tokens=[(text, vocabulary[text]) for text in {*first, *last}],
    )
    return tokenizer


def _added_tokens(folder: Path, config: dict[str, Any], pieces: list[str]) -> dict[int, AddedToken]:
    """The tokens that are found in a text before SentencePiece sees it, by id."""
    listed = _read_json(folder / "added_tokens.json")
    by_id: dict[int, dict[str, Any]] = {index: {"content": text} for text, index in listed.items()}
    by_id |= {int(index): each for index, each in config.get("added_tokens_decoder", {}).items()}
    ids = {text: index for index, text in enumerate(pieces)}
    ids |= {each["content"]: index for index, each in by_id.items()}
    named = [token for key, token in config.items() if key.endswith("_token")]
    for text in map(_token_text, [*named, *(config.get("additional_special_tokens") or ())]):
        if text in ids:
            by_id[ids[text]] = {**by_id.get(ids[text], {"content": text}), "special": True}
    return {
        index: AddedToken(
            each["content"], normalized=False, **{flag: bool(each.get(flag)) for flag in _FLAGS}
        )
        for index, each in sorted(by_id.items())
    }


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins first the neighbours that make the piece with the highest score."""
    merges = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    # Among equals it works from the left, which keeps growing the left part.
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def _set_text_rules(
    tokenizer: Tokenizer, rules: Any, config: dict[str, Any], symbols: list[str]
) -> None:
    """How a text is prepared for merging, and how pieces become text again."""
    steps, splits = [], []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    has_prefix = rules.add_dummy_prefix and config.get("add_prefix_space") is not False
    if has_prefix and config.get("legacy") is False:  # No space is put after an added token.
        splits.append(pre_tokenizers.Metaspace(prepend_scheme="first", split=False))
    elif has_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    if symbols:
        longest_first = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
        splits.append(pre_tokenizers.Split(Regex(longest_first), "isolated"))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = [decoders.Strip(" ", left=1)] if has_prefix else []
    tokenizer.decoder = decoders.Sequence([*decoding, *strip])


def _token_text(token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _read_json(file: Path) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(file.read_bytes()) if file.exists() else {}
    return content
