"""Limit some processes' memory with a cgroup, to make a real shortage."""

import contextlib
import os
import time
from collections.abc import Iterator

from ovswap.system.cgroup import MemoryGroup, own_groups


class MemoryCap:
    def __init__(self, group: MemoryGroup) -> None:
        self._group = group

    def admit(self, pid: int) -> None:
        """Move the process into the group. Only the pages that it touches from now on count."""
        (self._group.folder / "cgroup.procs").write_text(str(pid))

    def kills(self) -> int:
        file = "memory.events" if self._group.unified else "memory.oom_control"
        return self._group.counters(file).get("oom_kill", 0)


@contextlib.contextmanager
def memory_cap(limit: int) -> Iterator[MemoryCap | None]:
    """None where this user may not make a group."""
    group = next(filter(None, (_make_group(parent, limit) for parent in own_groups())), None)
    try:
        yield MemoryCap(group) if group else None
    finally:
        for _ in range(50):  # Its last processes take a moment to leave.
            with contextlib.suppress(OSError):
                if group:
                    group.folder.rmdir()
                break
            time.sleep(0.1)


def _make_group(parent: MemoryGroup, limit: int) -> MemoryGroup | None:
    group = MemoryGroup(parent.folder / f"ovswap-bench-{os.getpid()}", parent.unified)
    try:
        group.folder.mkdir()
    except OSError:
        return None
    try:
        with group.limit_file.open("r+") as file:  # Absent unless the controller is delegated.
            file.write(str(limit))
    except OSError:
        group.folder.rmdir()
        return None
    swap_file = "memory.swap.max" if group.unified else "memory.swappiness"
    with contextlib.suppress(OSError):
        (group.folder / swap_file).write_text("0")
    return group
