"""Windows."""

import sys

assert sys.platform == "win32"

import _winapi
import asyncio
import contextlib
import ctypes
import functools
import msvcrt
import os
import shutil
import socket
import stat
import subprocess
import time
from collections.abc import Callable, Iterator
from ctypes import wintypes
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from ovswap.system.accepting import accept_past_resets

_KILL_ON_JOB_CLOSE = 0x2000
_LIMIT_PROCESS_MEMORY = 0x100
_EXTENDED_LIMIT_INFORMATION = 9
_SET_QUOTA_AND_TERMINATE = 0x0101
_SHARE_READ_AND_DELETE = 0x5
_SHARING_VIOLATION = 32
_PIPE_POLL_SECONDS = 0.005

OPEN_FILES_BLOCK_RENAMES = True
PRIVATE_SUBFOLDER_MODE = 0o777
"""Inherits its private parent's access. 0o700 would keep a service and its user apart."""

DETACHED: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
"""Keeps a console's Ctrl-C from a child, so that the parent can drain it first."""

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = wintypes.HANDLE


class _JobLimits(ctypes.Structure):
    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set_limits", ctypes.c_size_t * 2),
        ("process_limit", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("scheduling", wintypes.DWORD * 2),
        ("io_counters", ctypes.c_uint64 * 6),
        ("memory_limits", ctypes.c_size_t * 4),
    )


class _MemoryStatus(ctypes.Structure):
    _fields_ = (
        ("length", wintypes.DWORD),
        ("load", wintypes.DWORD),
        ("physical", ctypes.c_uint64 * 2),
        ("commit_limit", ctypes.c_uint64),
        ("spare_commit", ctypes.c_uint64),
        ("virtual", ctypes.c_uint64 * 3),
    )


class _Proactor(asyncio.IocpProactor):
    def accept(self, listener: socket.socket) -> asyncio.Future[Any]:
        accept_once = functools.partial(super().accept, listener)
        return asyncio.ensure_future(accept_past_resets(accept_once))


def _event_loop() -> asyncio.AbstractEventLoop:
    return asyncio.ProactorEventLoop(_Proactor())


EVENT_LOOP: Callable[[], asyncio.AbstractEventLoop] | None = _event_loop
"""Makes the server's loop. Workers' pipes need a proactor loop, so a selector loop is no cure."""


def _new_job(memory_limit: int = 0) -> wintypes.HANDLE:
    """A job whose only handle is ours, so that its members end when this process does."""
    job = wintypes.HANDLE(_kernel32.CreateJobObjectW(None, None))
    limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE | (_LIMIT_PROCESS_MEMORY if memory_limit else 0))
    limits.memory_limits[0] = memory_limit
    if not _kernel32.SetInformationJobObject(
        job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
    ):
        raise ctypes.WinError(ctypes.get_last_error())
    return job


_process_job = functools.cache(_new_job)


def has_input(descriptor: int, seconds: float = 0) -> bool:
    """Windows cannot wait on an anonymous pipe without reading from it, so this polls."""
    handle, deadline = msvcrt.get_osfhandle(descriptor), time.monotonic() + seconds
    try:
        while not _winapi.PeekNamedPipe(handle)[0]:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_PIPE_POLL_SECONDS)
    except BrokenPipeError:
        pass  # The next read reports the end.
    return True


def has_keyboard() -> bool:
    """`isatty` alone is true of NUL too, which is what a scheduled task reads from."""
    if not os.isatty(0):
        return False
    handle = wintypes.HANDLE(msvcrt.get_osfhandle(0))
    return bool(_kernel32.GetConsoleMode(handle, ctypes.byref(wintypes.DWORD())))


def die_with_parent() -> None:
    """The parent's `adopt` does that. This makes the child's own children end with it."""
    end_descendants_at_exit()


def end_descendants_at_exit() -> None:
    """Have all that this process starts killed when it ends, however it ends."""
    _assign(_process_job(), os.getpid())


def kill_group(pid: int) -> None:
    """Nothing is left to kill: see `die_with_parent` and `process_group`."""


def adopt(pid: int) -> None:
    """Make a child end when this process does."""
    _assign(_process_job(), pid)


def _assign(job: wintypes.HANDLE, pid: int) -> None:
    try:
        process = _winapi.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid)
    except OSError:
        return  # It has already ended.
    try:
        _kernel32.AssignProcessToJobObject(job, wintypes.HANDLE(process))
    finally:
        _winapi.CloseHandle(process)


@contextlib.contextmanager
def process_group(pid: int) -> Iterator[None]:
    """Kill a child and all that it started, at the end or if this process dies first."""
    job = _new_job()
    _assign(job, pid)
    try:
        yield
    finally:
        _kernel32.CloseHandle(job)


def terminate_group(pid: int) -> None:
    """Kills them, since Windows has no graceful signal that console programs agree on."""
    subprocess.run(["taskkill", "/f", "/t", "/pid", str(pid)], capture_output=True, check=False)


def describe_exit(status: int) -> str:
    return f"exited with status {status & 0xFFFFFFFF:#x}"


def allow_quick_rebind(listener: socket.socket) -> None:
    """Windows rebinds at once, and its SO_REUSEADDR would let two servers share a port."""


def private_bytes(pid: int) -> int:
    """Committed memory counts only while it is in the working set."""
    memory = psutil.Process(pid).memory_info()
    return int(min(memory.private, memory.rss))


def committed_bytes(pid: int) -> int | None:
    """What RAM or the page file has to hold for it, a GPU's buffers included."""
    return int(psutil.Process(pid).memory_info().private)


def spare_commit_bytes() -> int:
    """psutil leaves the commit limit out."""
    status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
    if not _kernel32.GlobalMemoryStatusEx(ctypes.byref(status)):
        raise ctypes.WinError(ctypes.get_last_error())
    return int(status.spare_commit)


def delete_file(file: Path) -> None:
    """Windows will not delete a read-only file, and OpenVINO makes its blobs so."""
    with contextlib.suppress(FileNotFoundError):
        file.chmod(stat.S_IWRITE)
        file.unlink()


def delete_tree(folder: Path) -> None:
    for blob in folder.rglob("*.blob"):
        with contextlib.suppress(OSError):
            delete_file(blob)
    shutil.rmtree(folder, ignore_errors=True)


def unlinked_file_bytes(folder: Path) -> int:
    """Parked models are in the system's page file."""
    return 0


def open_handles(pid: int) -> int:
    return psutil.Process(pid).num_handles()


def open_without_writers(file: Path) -> BinaryIO:
    """Unlike `open`, fails while a writer has the file, and keeps writers out until closed."""
    access, sharing, null = _winapi.GENERIC_READ, _SHARE_READ_AND_DELETE, _winapi.NULL
    handle = _winapi.CreateFile(str(file), access, sharing, null, _winapi.OPEN_EXISTING, 0, null)
    return open(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT), "rb")


def has_writer(file: Path) -> bool | None:
    try:
        open_without_writers(file).close()
    except OSError as error:
        return True if error.winerror == _SHARING_VIOLATION else None
    return False


def prefetch_file(file: Path) -> None:
    buffer = bytearray(8 << 20)
    with contextlib.suppress(OSError), file.open("rb", buffering=0) as content:
        while content.readinto(buffer):
            pass


def drop_from_page_cache(file: Path) -> None:
    raise OSError("Windows has no call for this")


def limit_malloc_caching() -> None:
    """Windows's heap gives large allocations back at once."""


def return_free_memory() -> None:
    """Windows's heap does so by itself."""


def limit_own_memory(size: int) -> None:
    _assign(_new_job(size), os.getpid())
