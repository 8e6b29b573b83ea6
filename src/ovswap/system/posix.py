"""Linux, and as far as it goes any other POSIX system."""

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
from pathlib import Path
from typing import Any

import psutil

from ovswap.system import cgroup

assert sys.platform != "win32"

_PR_SET_PDEATHSIG = 1

DETACHED: dict[str, Any] = {"start_new_session": True}
"""Keeps a terminal's Ctrl-C from a child, so that the parent can drain it first."""


def has_input(descriptor: int) -> bool:
    return bool(select.select([descriptor], [], [], 0)[0])


def die_with_parent() -> None:
    """Called by a child of ours. See `adopt` for the parent's half."""
    if sys.platform == "linux":
        parent = os.getppid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)


def adopt(pid: int) -> None:
    """Nothing to do here: our children call `die_with_parent`."""


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    with contextlib.suppress(ValueError):
        return f"was ended by {signal.Signals(-status).name}"
    return f"was ended by signal {-status}"


def allow_quick_rebind(listener: socket.socket) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def private_bytes(pid: int) -> int:
    """Memory that the kernel cannot take back by dropping file pages."""
    memory = psutil.Process(pid).memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def drop_from_page_cache(file: Path) -> None:
    with file.open("rb") as content:
        os.fsync(content.fileno())
        os.posix_fadvise(content.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def container_memory() -> tuple[int, int] | None:
    """The limit on this process's group and what is left of it, if there is a limit."""
    return cgroup.limit_and_headroom()
