"""Which files in the cache folder are ovswap's. No others are ever counted or deleted.

A model's folder is `KIND/NAME/KEY`, where the last two are digests. Responses outlive a model's
weights and settings, so theirs has no key. It is given from the cache folder on, so that servers
which see the cache at different paths agree on it.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ovswap.system import host
from ovswap.system.private_files import UNFINISHED

COMPILED, CONVERSATIONS, LIBRARIES = "compiled", "conversations", "libraries"
RESPONSES = "responses"
UPSTREAM_RESPONSES = "0" * 16
"""Stands for a model's name, in the folder of the notes on responses that other servers hold."""

_DIGEST = re.compile(r"[0-9a-f]{16}")
_MODEL_FOLDER = re.compile(
    rf"(({COMPILED}|{CONVERSATIONS})/{_DIGEST.pattern}|{RESPONSES})/{_DIGEST.pattern}"
)
_CONVERSATION_FILE = re.compile(
    r"(latest\.recent"
    r"|[^/]+/[0-9a-f]{16}\.kv"
    r"|[^/]+/[0-9a-f]{2}/[0-9a-f]{32}(-[0-9a-f]{32}\.block|\.recent))"
    rf"(\.\d+{re.escape(UNFINISHED)})?"
)
_CONVERSATION_DEPTH = 2
_RESPONSE_FILE = re.compile(rf"[^/]+/[0-9a-f]{{24}}\.response(\.\d+{re.escape(UNFINISHED)})?")


def holds_conversations(folder: str) -> bool:
    return folder.startswith(f"{CONVERSATIONS}/")


def holds_responses(folder: str) -> bool:
    return folder.startswith(f"{RESPONSES}/")


def holds_prompts(folder: str) -> bool:
    return holds_conversations(folder) or holds_responses(folder)


def is_model_folder(folder: str) -> bool:
    return bool(_MODEL_FOLDER.fullmatch(folder))


def name_folder(folder: str) -> str:
    """The folder that has all of its kind that was kept under the model's name."""
    return "/".join(folder.split("/")[:2])


def model_folders(cache: Path, kind: str) -> Iterator[str]:
    for name in _digest_folders(cache / kind):
        if kind == RESPONSES:
            yield f"{kind}/{name}"
        else:
            yield from (f"{kind}/{name}/{key}" for key in _digest_folders(cache / kind / name))


def own_files(cache: Path, folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """By their paths within the folder.

    Conversations and responses are known by their names, even behind a link to another disk.
    OpenVINO chooses the names in a compile cache, so there every file counts, and no link is
    followed.
    """
    path = cache / folder
    if holds_conversations(folder):
        files = _walk(path, "", _CONVERSATION_DEPTH)
        yield from ((name, status) for name, status in files if _CONVERSATION_FILE.fullmatch(name))
    elif holds_responses(folder):
        files = _walk(path, "", 1)
        yield from ((name, status) for name, status in files if _RESPONSE_FILE.fullmatch(name))
    elif not (_is_link(path) or _is_link(path.parent)):
        yield from _walk(path, "", None)


def remove_file(cache: Path, folder: str, name: str) -> bool:
    """With the folders that it leaves empty. Windows refuses while a process has it open."""
    file = Path(folder, name)
    try:
        host.delete_file(cache / file)
    except OSError:
        return False
    with contextlib.suppress(OSError):
        for parent in file.parents[:-2]:
            if _is_link(cache / parent):  # Windows would remove the link.
                break
            (cache / parent).rmdir()
    return True


def _digest_folders(parent: Path) -> list[str]:
    return [each.name for each in _entries(parent) if _DIGEST.fullmatch(each.name)]


def _walk(path: Path, prefix: str, depth: int | None) -> Iterator[tuple[str, os.stat_result]]:
    """With a `depth`, it follows links to folders, and goes down that many."""
    for entry in _entries(path):
        with contextlib.suppress(OSError):
            if entry.is_file(follow_symlinks=False):
                yield prefix + entry.name, entry.stat(follow_symlinks=False)
            elif entry.is_dir() and (not _is_link(Path(entry)) if depth is None else depth > 0):
                below = None if depth is None else depth - 1
                yield from _walk(Path(entry), f"{prefix}{entry.name}/", below)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return list(entries)
    return []


def _is_link(path: Path) -> bool:
    """A symbolic link, or one of Windows' junctions."""
    with contextlib.suppress(OSError):
        os.readlink(path)
        return True
    return False
