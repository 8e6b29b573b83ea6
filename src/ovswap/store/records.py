"""`ovswap.json`, which says how a stored model was made and which of its files ovswap wrote."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from ovswap.config.spec import Conversion
from ovswap.errors import OvswapError
from ovswap.store.files import read_json, write_atomically

RECORD_FILE = "ovswap.json"
RECORD_VERSION = 2
LARGE_FILE_BYTES = 1 << 20

Record = dict[str, Any]

_READ_WHOLE_BYTES = 64 << 20
"""The digest of a larger file is of its size and of samples."""
_SAMPLES, _SAMPLE_BYTES = 1024, 4096
_COPYING_SECONDS = 600
"""In a copy of the store, a large file may be this much newer than its record, and unchanged."""
_MIN_COMMIT_LENGTH = 7
_EXPORTED = re.compile(
    r"(openvino_|adapter_|tokenizer|vocab|chat_template\.|model[._]|LICENSE).*|(.*_)?config\.json"
    r"|.*\.(onnx|onnx_data|model|tiktoken)|merges\.txt|README\.md|\.gitattributes"
    r"|(special_tokens_map|added_tokens|normalizer|modules|config_sentence_transformers)\.json"
)
"""The names of an export's files, for folders whose record does not list them."""


def read_record(folder: Path) -> Record:
    """Empty for a model that something else put there, or whose record is damaged."""
    with contextlib.suppress(OvswapError):
        return read_json(folder / RECORD_FILE)
    return {}


def write_record(folder: Path, record: Record) -> None:
    content = json.dumps(record | {"version": RECORD_VERSION}, indent=2)
    write_atomically(folder / RECORD_FILE, content)


def amend_record(folder: Path, changes: Record, also_written: Collection[str] = ()) -> None:
    record = read_record(folder)
    if "files" not in record:  # Version 1 tells edited files by the record's time, which changes.
        users = set(users_files(folder))
        record["files"] = {n: _digest(folder / n) for n in _names_in(folder) if n not in users}
    record["files"] |= {name: _digest(folder / name) for name in also_written}
    write_record(folder, record | changes)


def satisfies(record: Record, wanted: Conversion) -> bool:
    """Whether this copy has the weight format and the revision that are stated, if any are. One
    that was not converted here has no format to choose."""
    if wanted.weight_format and record.get("weight_format") not in (None, wanted.weight_format):
        return False
    if not (revision := wanted.revision) or revision in record.get("refs", ()):
        return True
    return len(revision) >= _MIN_COMMIT_LENGTH and str(record.get("revision")).startswith(revision)


def followed_ref(record: Record) -> str | None:
    """The branch, tag or commit that an update looks at, which is the first of the record's `refs`.
    None stands for the main branch."""
    ref = next(iter(record.get("refs", ())), "main")
    return None if ref == "main" else str(ref)


def missing_files(folder: Path, is_of_interest: Callable[[str], object] | None = None) -> list[str]:
    """Those that ovswap wrote and that are gone, other than cards and licences."""
    names = filter(is_of_interest, read_record(folder).get("files") or ())
    needed = (name for name in names if Path(name).suffix not in ("", ".md"))
    return [name for name in needed if not (folder / name).exists()]


def file_digests(folder: Path) -> dict[str, str]:
    """A record's `files`. A digest shows whether the user has changed the file."""
    return {name: _digest(folder / name) for name in _names_in(folder)}


def users_files(folder: Path) -> list[str]:
    """The files that ovswap did not write, or that have been edited since."""
    if not (folder / RECORD_FILE).exists():
        return list(_names_in(folder))
    written = read_record(folder).get("files")
    return [name for name in _names_in(folder) if not _is_as_written(folder, name, written)]


def may_be_part_of_model(name: str, record: Record) -> bool:
    """Whether this one of `users_files` may belong to the weights beside it, and fit no others."""
    written = record.get("files")
    return name in written if written is not None else _is_exported(name)


def _is_as_written(folder: Path, name: str, written: dict[str, str | None] | None) -> bool:
    file = folder / name
    if file.is_symlink():
        return False
    if not (_is_exported(name) if written is None else name in written):
        return False
    if written and (digest := written[name]) is not None:
        with contextlib.suppress(OSError):  # What cannot be read must not stop its own repair.
            return digest == _digest(file)
        return False
    # Earlier records have no digests, or none for large files.
    status, recorded_at = file.stat(), (folder / RECORD_FILE).stat().st_mtime_ns
    allowance = _COPYING_SECONDS * 10**9 if status.st_size > LARGE_FILE_BYTES else 0
    return status.st_mtime_ns <= recorded_at + allowance


def _is_exported(name: str) -> bool:
    return bool(_EXPORTED.fullmatch(name.rpartition("/")[2]))


def _names_in(folder: Path) -> Iterator[str]:
    """Its files and links, other than its record."""
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        names = (Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links))
        yield from sorted(name for name in names if name != RECORD_FILE)


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        if (size := file.stat().st_size) <= _READ_WHOLE_BYTES:
            return hashlib.file_digest(content, "sha256").hexdigest()[:16]
        digest = hashlib.sha256(str(size).encode())
        for offset in range(0, size, size // _SAMPLES):
            content.seek(offset)
            digest.update(content.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
