"""Linux memory control groups, versions 1 and 2."""

from dataclasses import dataclass
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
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


def own_groups(root: Path = _ROOT, listing: Path = Path("/proc/self/cgroup")) -> list[MemoryGroup]:
    """This process's group, then each one above it that is visible."""
    try:
        rows = [line.split(":", 2) for line in listing.read_text().splitlines()]
    except OSError:
        return []
    paths = {name: path for _, names, path in rows for name in names.split(",")}
    unified = "memory" not in paths
    mount = root if unified else root / "memory"
    own = Path(paths.get("" if unified else "memory", "/").lstrip("/"))
    folders = (mount / path for path in (own, *own.parents))
    return [MemoryGroup(folder, unified) for folder in folders if folder.is_dir()]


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
