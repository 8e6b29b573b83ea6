"""Keep the contents of mapped files on Linux, even when another process writes to them.

The kernel makes a writer wait, for 45 s by default, while a file has a read lease. In that time the
file is copied, and the copy is mapped at the same addresses.
"""

import sys

assert sys.platform == "linux"

import contextlib
import fcntl
import functools
import os
import resource
import shutil
import signal
import struct
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from ovswap.config import home
from ovswap.worker.parking import libc
from ovswap.worker.parking.address_space import Mapping, mappings
from ovswap.worker.parking.base import REMAPPING

_F_SETOWN_EX, _F_OWNER_TID = 15, 0
# ext4, XFS, Btrfs, ZFS, F2FS, overlayfs and tmpfs. Others can be written to from another machine.
_LOCAL_FILESYSTEMS = 0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0x794C7630, 0x01021994

_leased: set["_MappedFile"] = set()


def lease_mapped(files: Iterable[Path], stack: contextlib.ExitStack) -> list[Callable[[], bool]]:
    """Lease those files that are mapped, until the stack closes. Returns an `is_intact` for each.

    Call this, and close the stack, with REMAPPING held.
    """
    # The kernel's list of mappings escapes a line break in a name.
    paths = {os.fsencode(file.resolve()).replace(b"\n", rb"\012"): file for file in files}
    mapped = {paths[each.name]: each for each in mappings(tuple(paths)) if each.name in paths}
    held = (_MappedFile(path, mapping) for path, mapping in mapped.items())
    return [stack.enter_context(contextlib.closing(each)).is_intact for each in held]


class _MappedFile:
    """A mapped file and its lease.

    Only a file's owner gets a lease. Without one, a write can be noticed but not survived.
    """

    def __init__(self, path: Path, mapping: Mapping) -> None:
        self._id = mapping.device, mapping.inode
        self._file = path.open("rb", buffering=0)
        self._stamp: tuple[int, int] | None = self._read_stamp()
        self._is_copied = False
        with contextlib.suppress(OSError):
            if libc.filesystem_type(self._file.fileno()) in _LOCAL_FILESYSTEMS:
                fcntl.fcntl(self._file, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, _listener()))
                fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                _leased.add(self)

    def is_intact(self) -> bool:
        if self in _leased:
            if not self._has_waiting_writer():
                return True
            self.yield_to_writer()
        return self._is_copied or self._read_stamp() == self._stamp

    def yield_to_writer(self) -> None:
        """If a writer is waiting, move to a copy and let the writer go on."""
        with REMAPPING:
            if self not in _leased or not self._has_waiting_writer():
                return
            try:
                try:
                    self._remap_to_copy()
                finally:  # This fails if the lease has run out, and so the writer has begun.
                    fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
                self._is_copied = True
            except OSError as error:
                print(f"{self._file.name} could not be copied in time: {error}", file=sys.stderr)
                self._stamp = None  # What is mapped may be a copy of a half-written file.
            _leased.remove(self)

    def close(self) -> None:
        _leased.discard(self)
        self._file.close()

    def _has_waiting_writer(self) -> bool:
        return fcntl.fcntl(self._file, fcntl.F_GETLEASE) != fcntl.F_RDLCK

    def _remap_to_copy(self) -> None:
        home.spill_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=home.spill_folder()) as copy:
            shutil.copyfileobj(self._file, copy)
            copy.flush()
            os.fdatasync(copy)  # A write error found later would lose pages of the weights.
            for mapping in mappings():
                if (mapping.device, mapping.inode) == self._id:
                    libc.map_file_over(mapping.start, mapping.end, copy.fileno(), mapping.offset)

    def _read_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


@functools.cache
def _listener() -> int | None:
    """Start the thread that the kernel tells of waiting writers, and give its id."""

    def listen() -> None:
        while signal.sigwait([signal.SIGIO]):
            with REMAPPING:  # A lease that is being taken is not in the set yet.
                for file in list(_leased):
                    file.yield_to_writer()

    # Each lease takes a descriptor, and the shared worker can hold hundreds of models.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])  # The new thread inherits this.
    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    return thread.native_id
