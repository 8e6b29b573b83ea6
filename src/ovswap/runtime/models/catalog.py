"""Which model answers to each name, at one moment."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from ovswap.errors import UnknownModel
from ovswap.runtime.models.model import Model

_MAX_NAMES_IN_ERROR = 50


@dataclass(frozen=True)
class Entry:
    """The models behind one name. Usually `served` is `newest`, and there is no other."""

    newest: Model
    """What the config and the files ask for."""
    served: Model
    """What requests get: `last_good` while the newest has failed or is still being rolled out."""
    last_good: Model | None = None
    """Kept until the newest has been shown to load."""
    versions: Mapping[int, Model] = field(default_factory=dict)
    """Those that a request can name."""

    @property
    def models(self) -> list[Model]:
        models = self.served, self.newest, self.last_good, *self.versions.values()
        return list(dict.fromkeys(filter(None, models)))

    @property
    def is_rolling_out(self) -> bool:
        """Whether another version is waiting to take over from the one that is served."""
        return self.newest.is_versioned and self.newest.version != self.served.version


@dataclass(frozen=True)
class Catalog:
    entries: Mapping[str, Entry] = field(default_factory=dict)
    """In the config's order."""
    by_slot: Mapping[int, Model] = field(default_factory=dict)
    """Includes retired models, until their processes have ended."""
    next_slot: int = 0

    def lookup(self, name: str) -> Entry | None:
        """By name or alias, and in another case too if only one model fits, as in Ollama."""
        spellings = name, name.removesuffix(":latest")  # Ollama's clients add that.
        for each in spellings:
            if entry := self.entries.get(each) or self._by_alias.get(each):
                return entry
        matches = {own for each in spellings for own in self._by_folded.get(each.casefold(), ())}
        return self.entries[matches.pop()] if len(matches) == 1 else None

    def find(self, name: str) -> Entry:
        if entry := self.lookup(name):
            return entry
        listed = [name for name, e in self.entries.items() if not e.newest.spec.listing.hidden]
        known = ", ".join(listed[:_MAX_NAMES_IN_ERROR]) or "none; get one with 'ovswap pull'"
        more = ", and more at /v1/models" if len(listed) > _MAX_NAMES_IN_ERROR else ""
        raise UnknownModel(f"there is no model {name[:200]!r}; the models are: {known}{more}")

    def is_served(self, model: Model) -> bool:
        """Whether a request that gives only the model's name would get its worker."""
        return model.name in self.entries and self.entries[model.name].served.slot == model.slot

    @functools.cached_property
    def _by_alias(self) -> dict[str, Entry]:
        return {alias: e for e in self.entries.values() for alias in e.newest.spec.aliases}

    @functools.cached_property
    def _by_folded(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name, entry in self.entries.items():
            for spelling in name, *entry.newest.spec.aliases:
                names.setdefault(spelling.casefold(), []).append(name)
        return names
