"""Linux, and as far as it goes any other POSIX system."""

import contextlib
import ctypes
import fcntl
import glob
import os
import resource
import select
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import psutil

if TYPE_CHECKING:
    import asyncio  # A worker does without it, which makes a parked one smaller.

assert sys.platform != "win32"

_ANCESTOR = "OVSWAP_ANCESTOR"
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "ceph", "9p", "virtiofs", "fuse", "lustre", "gfs")

OPEN_FILES_BLOCK_RENAMES = False
PRIVATE_SUBFOLDER_MODE = 0o700

DETACHED: dict[str, Any] = {"start_new_session": True}
"""Keeps a terminal's Ctrl-C from a child, so that the parent can drain it first."""

EVENT_LOOP: "Callable[[], asyncio.AbstractEventLoop] | None" = None
"""Makes the server's loop, where uvicorn's choice will not do."""


def has_input(descriptor: int, seconds: float = 0) -> bool:
    return bool(select.select([descriptor], [], [], seconds)[0])


def has_keyboard() -> bool:
    """Whether standard input is a terminal."""
    return os.isatty(0)


def die_with_parent() -> None:
    """Have this process killed when its parent ends. See `adopt` for the parent's half."""
    if sys.platform == "linux":
        parent = os.getppid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)


def adopt(pid: int) -> None:
    """Nothing to do here: our children call `die_with_parent`."""


@contextlib.contextmanager
def process_group(pid: int) -> Iterator[None]:
    """Kill a detached child and all that it started, at the end or if this process dies first."""
    script = 'read _; kill -s KILL -- "-$0" 2>/dev/null'
    with subprocess.Popen(["/bin/sh", "-c", script, str(pid)], stdin=subprocess.PIPE, **DETACHED):
        yield


def end_descendants_at_exit() -> None:
    """Have all that this detached process starts killed when it ends, however it ends.

    A descendant that has left the process group is known by a variable that it inherited.
    """
    mark = os.urandom(8).hex()
    script = """
        read _; kill -s KILL -- "-$0"
        for file in $(grep -lsF "$1" /proc/[0-9]*/environ); do
            folder=${file%/*}; kill -s KILL "${folder##*/}"
        done
    """
    read_end, write_end = os.pipe()  # The watcher wakes when our exit closes `write_end`.
    subprocess.Popen(
        ["/bin/sh", "-c", script, str(os.getpid()), f"{_ANCESTOR}={mark}"],
        stdin=read_end,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        **DETACHED,
    )
    os.close(read_end)
    os.environ[_ANCESTOR] = mark
    # A forked child must not hold it. Replacing it is safe in that child's own forks too.
    null = os.open(os.devnull, os.O_WRONLY)
    os.register_at_fork(after_in_child=lambda: os.dup2(null, write_end, inheritable=False))


def kill_group(pid: int) -> None:
    """Kill whatever a detached child has left running."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def terminate_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGTERM)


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


def committed_bytes(pid: int) -> int | None:
    """Unknown, since a GPU's driver does not charge its buffers to the process."""
    return None


def spare_commit_bytes() -> int:
    """Linux promises any amount, so the limit is what RAM and swap can really hold."""
    return int(psutil.virtual_memory().available + psutil.swap_memory().free)


def delete_file(file: Path) -> None:
    file.unlink(missing_ok=True)


def delete_tree(folder: Path) -> None:
    """As much of it as can be deleted."""
    shutil.rmtree(folder, ignore_errors=True)


def unlinked_file_bytes(folder: Path) -> int:
    """The disk taken by files that processes hold open there, and that no listing shows."""
    sizes = {}
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if Path(os.readlink(link)).parent == folder.resolve():
                status = os.stat(link)
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def open_handles(pid: int) -> int:
    return psutil.Process(pid).num_fds()


def open_without_writers(file: Path) -> BinaryIO:
    """Only Windows can keep writers out."""
    return file.open("rb")


def has_writer(file: Path) -> bool | None:
    """Whether any process has it open for writing. None if unknown, as for another user's file."""
    if sys.platform != "linux":
        return None
    with file.open("rb", buffering=0) as content:
        # A writer that comes meanwhile is announced by a signal. This one is ignored.
        fcntl.fcntl(content, fcntl.F_SETSIG, signal.SIGURG)
        try:
            fcntl.fcntl(content, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return None if _is_on_network(content) else True
        except OSError:
            return None
        return None if _is_on_network(content) else False


def _is_on_network(content: BinaryIO) -> bool:
    """On a network filesystem, a lease can fail for other reasons, and misses other machines."""
    device = os.fstat(content.fileno()).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        if mount.split()[2] == number:
            return mount.partition(" - ")[2].startswith(_NETWORK_FILESYSTEMS)
    return False


def prefetch_file(file: Path) -> None:
    step = 1 << 20  # The kernel reads little more than this for one call.
    with contextlib.suppress(OSError, AttributeError), file.open("rb") as content:
        for offset in range(0, file.stat().st_size, step):
            os.posix_fadvise(content.fileno(), offset, step, os.POSIX_FADV_WILLNEED)


def drop_from_page_cache(file: Path) -> None:
    with file.open("rb") as content:
        os.fsync(content.fileno())
        os.posix_fadvise(content.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def limit_malloc_caching() -> None:
    """Make glibc return freed memory. By default, a thread keeps twice the largest size freed."""
    with contextlib.suppress(AttributeError):  # Only glibc has this.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 20)


def return_free_memory() -> None:
    with contextlib.suppress(AttributeError):  # Only glibc has this.
        ctypes.CDLL(None).malloc_trim(0)


def limit_own_memory(size: int) -> None:
    with contextlib.suppress(OSError, ValueError):  # A lower limit is in force, or macOS refuses.
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
