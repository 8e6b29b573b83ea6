"""What a service runs and what it has to reach, in no particular system's terms."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ServicePlan:
    name: str
    program: Sequence[str]
    arguments: Sequence[str]
    variables: Mapping[str, str]
    working_folder: Path
    account: str | None = None
    """An existing account to run as, instead of a new one for the service."""
    files: frozenset[Path] = frozenset()
    """To read. An editor may replace them, so access goes through their folders."""
    folders: frozenset[Path] = frozenset()
    """To read, with all that is in them."""
    writable: frozenset[Path] = frozenset()
    """Folders besides ovswap's home. They need not exist yet."""
    has_low_port: bool = False
    """It listens below 1024."""


def outermost(folders: Iterable[Path]) -> list[Path]:
    """The folders that lie in none of the others."""
    everything = set(folders)
    return sorted(folder for folder in everything if everything.isdisjoint(folder.parents))
