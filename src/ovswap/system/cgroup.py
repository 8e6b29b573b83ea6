"""Linux control groups, versions 1 and 2."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_LISTING = Path("/proc/self/cgroup")
_UNLIMITED = 1 << 60


@dataclass(frozen=True)
class MemoryGroup:
    folder: Path
    unified: bool

    @property
    def limit_file(self) -> Path:
        return self.folder / ("memory.max" if self.unified else "memory.limit_in_bytes")

    def limit(self) -> int | None:
        try:
            limit = int(self.limit_file.read_text())
        except (OSError, ValueError):  # Version 2 writes "max".
            return None
        return limit if limit < _UNLIMITED else None

    def counters(self, file_name: str) -> dict[str, int]:
        lines = (self.folder / file_name).read_text().splitlines()
        return {name: int(value) for name, value in map(str.split, lines)}

    def unreclaimable_bytes(self) -> int:
        counters = self.counters("memory.stat")
        names = ("anon", "shmem") if self.unified else ("total_rss", "total_shmem")
        return sum(counters.get(name, 0) for name in names)


def own_groups(root: Path = _ROOT, listing: Path = _LISTING) -> list[MemoryGroup]:
    return [MemoryGroup(*group) for group in _folders("memory", root, listing)]


def cpu_quota(root: Path = _ROOT, listing: Path = _LISTING) -> float | None:
    quotas = []
    for folder, unified in _folders("cpu", root, listing):
        names = ["cpu.max"] if unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):  # Version 2 writes "max" for none.
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            quotas += [quota / period] if quota > 0 else []
    return min(quotas, default=None)


def _folders(controller: str, root: Path, listing: Path) -> list[tuple[Path, bool]]:
    """This process's group, then each one above it that is visible; and whether it is unified."""
    try:
        rows = [line.split(":", 2) for line in listing.read_text().splitlines()]
    except OSError:
        return []
    paths = {name: path for _, names, path in rows for name in names.split(",")}
    unified = controller not in paths
    mount = root if unified else root / controller
    own = Path(paths.get("" if unified else controller, "/").lstrip("/"))
    folders = (mount / path for path in (own, *own.parents))
    return [(folder, unified) for folder in folders if folder.is_dir()]


def limit_and_headroom(groups: list[MemoryGroup] | None = None) -> tuple[int, int] | None:
    """The tightest limit on this process, and how much of it could still be allocated."""
    limited = [(limit, group) for group in groups or own_groups() if (limit := group.limit())]
    if not limited:
        return None
    limit, group = min(limited, key=lambda pair: pair[0])
    try:
        return limit, limit - group.unreclaimable_bytes()
    except OSError:
        return limit, limit
