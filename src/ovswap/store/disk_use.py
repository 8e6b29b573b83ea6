"""All the disk that ovswap causes to be used, and freeing what is no longer needed."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from ovswap.config import home
from ovswap.store.claims import claims_on
from ovswap.store.files import folder_bytes
from ovswap.store.records import read_record
from ovswap.store.repository import Repository, hub_id_of
from ovswap.system import host

ORIGINALS = "originals of stored models"


class Use(NamedTuple):
    path: Path
    size: int


def disk_use() -> dict[str, Use]:
    from huggingface_hub.constants import HF_HUB_CACHE

    store = Repository.at(None)
    folders = {
        "models": store.root,
        "unfinished pulls": store.unfinished,
        "converted GGUF files": home.gguf_folder(),
        "conversions of libraries": home.library_conversions_folder(),
        "converters": home.converters_folder(),
        "phonemizer": home.phonemizer_folder(),
        "compile cache": home.compiled_folder(),
        "conversations": home.conversations_folder(),
    }
    uses = {kind: Use(path, folder_bytes(path)) for kind, path in folders.items()}
    uses["models"] = Use(store.root, uses["models"].size - uses["unfinished pulls"].size)
    uses["parked models"] = Use(home.spill_folder(), host.unlinked_file_bytes(home.spill_folder()))
    # The library's `repo_folder_name` raises for a folder whose name is no hub id.
    cached = {f"models--{hub_id_of(each).replace('/', '--')}" for each in store.model_ids()}
    originals = sum(folder_bytes(Path(HF_HUB_CACHE, name)) for name in cached)
    return uses | {ORIGINALS: Use(Path(HF_HUB_CACHE), originals)}


def prune() -> None:
    """Delete what nothing needs. It waits for running pulls, which may be using a converter."""
    Repository.at(None).clear_unfinished()
    for conversions in map(Repository, (home.gguf_folder(), home.library_conversions_folder())):
        conversions.clear_unfinished()
        for model_id, folder in conversions.folders().items():
            source = read_record(folder).get("source")
            if source and not (Path(source).exists() or claims_on(folder)):
                conversions.remove(model_id)
    for environment in home.converters_folder().glob("*"):
        if re.fullmatch(r"[0-9a-f]{6,}", environment.name) and environment.is_dir():
            shutil.rmtree(environment)
