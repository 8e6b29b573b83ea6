"""Find a model's tokenizer, for the front and for workers, without importing its library."""

from pathlib import Path


def tokenizer_file(folder: Path) -> Path:
    """SentencePiece's file counts only where there is no `tokenizer.json`."""
    usual, pieces = folder / "tokenizer.json", folder / "tokenizer.model"
    return pieces if pieces.exists() and not usual.exists() else usual


def tokenizer_folder(folder: Path) -> Path:
    """The model's own folder, unless that is a numbered version with the tokenizer beside it."""
    may_be_beside = folder.name.isdecimal() and not tokenizer_file(folder).exists()
    return folder.parent if may_be_beside and tokenizer_file(folder.parent).exists() else folder
