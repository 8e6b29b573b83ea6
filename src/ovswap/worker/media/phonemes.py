"""Turn text into phonemes with piper-tts, which holds espeak-ng, and cut those into utterances."""

import importlib
import os
import re
import sys
import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ovswap.worker.engines.base import BadJob

Phonemes = list[str]

MAX_PHONEMES = 40_000
"""About twice those of the longest prose that a request may have. A digit or an emoji is spoken as
whole words, so the limit on characters does not bound the sound."""

_PASSAGE_CHARACTERS = 4000
"""The model that adds vowels to Arabic has a limit."""
_MARKS = frozenset(" .,;:!?")
_REWRITES: tuple[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]], ...] = (
    (re.compile(r"[\x00-\x08\x0e-\x1f]"), " "),  # NUL ends a C string, and 1 begins a command.
    (re.compile(r"\[(?=\[)"), "[ "),  # Piper would take what is between [[ and ]] as phonemes.
    # Piper would join the words on either side of an ellipsis.
    (re.compile(r"(?:…|\.\.)[.…]*+([!?]?)"), lambda found: found[1] or ", "),
    (re.compile(r"\S{40}(?=\S)"), r"\g<0> "),  # espeak-ng drops the end of a very long word.
    (re.compile(r"(?:\w\.\s*){8}(?=\w\.)"), r"\g<0>, "),  # A long "a.b.c." overflows its buffer.
    (re.compile(r"\b(Mr|Mrs|Ms|Dr|Prof)\.(?= \w)"), r"\1"),  # It would end a sentence there.
)
_CLAUSE_PHONEMES = 290
"""espeak-ng drops all that follows a clause's 300th word or its thousandth phoneme."""

_readers: dict[tuple[str, str], Any] = {}


class PhonemizerMissing(Exception):
    pass


def phonemize(
    text: str,
    language: str,
    folder: str | None,
    phoneme_type: str = "espeak",
    vowel_clusters: Sequence[Sequence[str]] | None = None,
) -> list[Phonemes]:
    """Each sentence that has something to say. Only one thread may call this."""
    piper = _import_piper(folder)
    config = piper.PiperConfig.from_dict(
        {
            "espeak": {"voice": language},
            "phoneme_type": phoneme_type,
            "vowel_clusters": vowel_clusters,
            # The rest is required, but has no bearing on phonemes.
            "num_symbols": 0,
            "num_speakers": 1,
            "audio": {"sample_rate": 0},
            "phoneme_id_map": {},
        }
    )
    # espeak-ng ends the process if its data's path is long, or on Windows is not ASCII.
    os.chdir(Path(piper.__file__).parent)
    key = (language, phoneme_type)
    if key not in _readers:  # Those for Arabic and Hebrew load a model.
        _readers[key] = piper.PiperVoice(session=None, config=config, espeak_data_dir=Path())
    sentences, count = [], 0
    try:
        for sentence in _read_whole(_readers[key].phonemize, _passages(text)):
            sentences.append(sentence)
            if (count := count + len(sentence)) > MAX_PHONEMES:
                raise BadJob(
                    f"input is too long: read aloud it has over {MAX_PHONEMES} phonemes; send it "
                    "in parts"
                )
    except RuntimeError as error:
        del _readers[key]
        raise BadJob(f"espeak-ng cannot read the language {language!r}: {error}") from None
    return [each for each in sentences if _has_sound(each)]


def split_utterances(sentences: Iterable[Phonemes], limit: int) -> Iterator[Phonemes]:
    """Cut long sentences, since a model's memory grows with the length of what it says at once.

    The first utterance ends at an earlier clause if it can, so that the sound begins soon.
    """
    wanted = limit // 2
    for sentence in sentences:
        start = 0
        while start < len(sentence):
            end = start + _length_of_next(sentence[start : start + limit + 1], wanted, limit)
            if _has_sound(utterance := sentence[start:end]):
                yield utterance
                wanted = limit
            start = end


def _length_of_next(phonemes: Phonemes, wanted: int, limit: int) -> int:
    for marks, longest in (",;:.!?", wanted), (",;:.!?", limit), (" ", limit):
        if len(phonemes) <= longest:
            return len(phonemes)
        for end in range(longest, longest // 5, -1):
            if phonemes[end - 1] in marks:
                return end
    return limit


def _has_sound(phonemes: Phonemes) -> bool:
    return not _MARKS.issuperset(phonemes)


def _passages(text: str) -> Iterator[str]:
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    for paragraph in re.split(r"\n[ \t\r]*\n", text):
        # espeak-ng would read a lone "!" as "exclamation".
        if any(unicodedata.category(each)[0] in "LNS" for each in paragraph):
            words = " ".join(paragraph.split())
            yield from textwrap.wrap(words, _PASSAGE_CHARACTERS, break_on_hyphens=False)


def _read_whole(
    read: Callable[[str], list[Phonemes]], passages: Iterable[str]
) -> Iterator[Phonemes]:
    """Read a passage again in halves if one of its clauses may have lost its end.

    The text does not show that beforehand: a digit, an emoji or a letter can become whole words.
    """
    for passage in passages:
        sentences = read(passage)
        clauses = (clause for each in sentences for clause in re.split("[,;:]", "".join(each)))
        if len(passage) > 1 and any(len(clause) > _CLAUSE_PHONEMES for clause in clauses):
            yield from _read_whole(read, _halves(passage))
        else:
            yield from sentences


def _halves(text: str) -> tuple[str, str]:
    """Cut near the middle: after a clause if there are several, or else after a word."""
    middle = len(text) // 2
    for gap in r"[.!?,;:] (?=\w)", r" (?=\w)":
        if ends := [found.end() for found in re.finditer(gap, text)]:
            cut = min(ends, key=lambda end: abs(end - middle))
            return text[:cut], text[cut:]
    return text[:middle], text[middle:]


def _import_piper(folder: str | None) -> Any:
    if folder and folder not in sys.path:
        sys.path.append(folder)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # piper-tts imports ONNX Runtime.
    try:
        importlib.import_module("piper.espeakbridge")
        return importlib.import_module("piper")
    except ImportError as error:
        importlib.invalidate_caches()
        remedy = f"delete {folder}, to have it installed again" if folder else "install it again"
        raise PhonemizerMissing(f"piper-tts cannot be imported ({error}); {remedy}") from None
