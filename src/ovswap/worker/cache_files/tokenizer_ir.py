"""Give GenAI a tokenizer IR for a folder that has none, and may be read-only."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ovswap.model_files.tokenizer_files import tokenizer_folder
from ovswap.protocol.loading import Load
from ovswap.system import children, host
from ovswap.system.private_files import make_private_folder
from ovswap.worker.cache_files.writing import atomic_write

_FILES = [
    f"openvino_{name}.{end}" for name in ("detokenizer", "tokenizer") for end in ("bin", "xml")
]


@contextlib.contextmanager
def folder_with_tokenizer(order: Load) -> Iterator[str]:
    """The model's folder, or a stand-in made of links that lasts for the load."""
    folder = Path(order.path)
    if not order.capabilities.needs_tokenizer_ir or (folder / _FILES[-1]).exists():
        yield order.path
        return
    with tempfile.TemporaryDirectory(prefix="ovswap-", ignore_cleanup_errors=True) as name:
        view, cache = Path(name), Path(order.storage.compiled) if order.storage else None
        if cache and all((cache / file).exists() for file in _FILES):
            for file in _FILES:
                os.utime(cache / file)
                shutil.copyfile(cache / file, view / file)
        else:
            _convert(tokenizer_folder(folder), view)
            if cache:
                _save_to_cache(view, cache)
        for source in *folder.iterdir(), *tokenizer_folder(folder).iterdir():
            if source.is_file() and not (view / source.name).exists():
                _link_or_copy(source, view / source.name)
        yield name


def _convert(source: Path, target: Path) -> None:
    result = subprocess.run(
        children.command("ovswap.programs.tokenizer_ir", str(source), str(target)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or host.describe_exit(result.returncode)
        raise RuntimeError(f"it has no tokenizer IR, and none could be made: {cause}")


def _save_to_cache(view: Path, cache: Path) -> None:
    with contextlib.suppress(OSError):  # Without a cache, loads are only slower.
        make_private_folder(cache)
        for file in _FILES:
            with atomic_write(cache / file) as temporary:
                shutil.copyfile(view / file, temporary)


def _link_or_copy(source: Path, link: Path) -> None:
    for make in os.symlink, os.link:  # Windows may allow neither.
        with contextlib.suppress(OSError):
            make(source, link)
            return
    shutil.copyfile(source, link)
