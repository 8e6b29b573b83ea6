"""Find or install piper-tts, which turns text into phonemes for ONNX voices.

It is under the GPL, so the base install leaves it out. It is either in ovswap's own environment,
from the `voices` extra, or in the cache, where `ovswap prune` leaves it.
"""

import hashlib
import importlib.util
import sys
import sysconfig
from pathlib import Path

from ovswap.config import home
from ovswap.errors import StoreError
from ovswap.store.environments import Environment, is_complete

REQUIREMENT = "piper-tts>=1.8,<1.9"
"""The same as the `voices` extra."""
_NOTICE = "about 130 MiB. It makes phonemes with espeak-ng, and its licence is the GPL, version 3"


def is_in_environment() -> bool:
    """Whether a worker can import it as it is. Other packages are named `piper` too."""
    found = importlib.util.find_spec("piper")
    return bool(found and found.origin and Path(found.origin).with_name("espeak-ng-data").is_dir())


def cached_folder() -> Path | None:
    """The folder of packages that holds it. An upgrade of other packages does not outdate it."""
    if not is_complete(folder := _environment_folder()):
        return None
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))


def install() -> Path:
    """Install it in the cache, and give its folder of packages."""
    try:
        layer = Environment.running().with_packages(
            [REQUIREMENT], lambda _: _NOTICE, _environment_folder()
        )
    except StoreError as error:
        reason = error.__cause__ if isinstance(error.__cause__, OSError) else "pip failed"
        raise StoreError(
            f"a voice needs piper-tts, which could not be installed ({reason}); check the network "
            "and pip's settings, or install ovswap with its 'voices' extra"
        ) from error
    return Path(layer.package_folders[0])


def ensure_installed() -> None:
    if not (is_in_environment() or cached_folder()):
        install()


def _environment_folder() -> Path:
    """ONNX Runtime, which comes with it, is built for one release of Python."""
    digest = hashlib.sha256(f"{REQUIREMENT} {sys.implementation.cache_tag}".encode())
    return home.phonemizer_folder() / digest.hexdigest()[:6]
