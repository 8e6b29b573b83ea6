"""Use a folder through hard links, leaving the folder itself free to be renamed or deleted.

Windows refuses to rename a folder while a file in it is open or mapped, as a loaded model's are.
"""

import contextlib
import os
import shutil
from pathlib import Path


def linked_view(folder: Path, view: Path) -> Path:
    """Mirror the folder in `view`. Returns that, or the folder if links cannot be made."""
    try:
        for file in folder.rglob("*"):
            link = view / file.relative_to(folder)
            if file.is_file() and not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                os.link(file, link)
    except OSError:
        return folder
    return view


def remove_orphaned_views(views: Path) -> None:
    """Remove the views whose models were deleted, since they alone keep that disk space in use."""
    for view in views.glob("[0-9a-f]" * 16):
        with contextlib.suppress(OSError):
            if any(file.stat().st_nlink == 1 for file in view.rglob("*.bin")):
                shutil.rmtree(view, ignore_errors=True)
