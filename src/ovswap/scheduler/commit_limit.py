"""Keep parked GPU and NPU workers within the memory that the system can commit.

Their pages leave RAM, but the system still has to back them, so they count against its limit.
"""

from collections.abc import Callable, Mapping, Sequence

from ovswap.scheduler.slot import EvictionMode, Slot, State


def over_commit_budget(
    slots: Sequence[Slot],
    evictions: Mapping[Slot, EvictionMode],
    budget: float,
    staleness: Callable[[Slot], float],
) -> list[Slot]:
    """Those to unload so that the rest fit. Only a paged worker ever leaves for this reason."""
    unloaded = {slot for slot, mode in evictions.items() if mode is EvictionMode.UNLOAD}
    staying = [s for s in slots if s.state is not State.STOPPING and s not in unloaded]
    paged = {s for s in staying if s.is_paged or (s.profile.paging and s in evictions)}
    total = sum(s.paged_bytes if s in paged else s.committed_bytes for s in staying)
    movable = [slot for slot in staying if slot in paged and not slot.profile.pinned]
    victims = []
    while movable and total > budget:
        victims.append(stalest := max(movable, key=staleness))
        movable.remove(stalest)
        total -= stalest.paged_bytes
    return victims
