"""Keep folders of disposable files within a size and an age. Any process may do so at any time."""

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path

UNFINISHED = ".unfinished"
"""The suffix of a file or folder that is still being written."""

_ABANDONED_SECONDS = 3600


def trim(lifetimes: Mapping[Path, float], limit: int) -> int:
    """Delete what has expired, then what was used longest ago. Gives the size that is left."""
    files, now = [], time.time()
    for folder, lifetime in lifetimes.items():
        for parent, _, names in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                with contextlib.suppress(OSError):
                    status = os.stat(path)
                    most = _ABANDONED_SECONDS if UNFINISHED in path else lifetime
                    files.append(
                        (now - status.st_mtime <= most, status.st_mtime, status.st_size, path)
                    )
    total = sum(size for _, _, size, _ in files)
    for is_fresh, _, size, path in sorted(files):
        if is_fresh and total <= limit:
            break
        with contextlib.suppress(OSError):  # Windows refuses while another process has it open.
            os.unlink(path)
            total -= size
    return total
