"""A fake runtime on a fake clock, which checks the scheduler's promises after every event."""

import heapq
import itertools
import math
from collections import Counter

from ovswap.scheduler import commands
from ovswap.scheduler.core import Scheduler
from ovswap.scheduler.slot import Limits, ModelProfile

LOAD_SECONDS, SPILL_SECONDS, STOP_SECONDS = 2.0, 0.25, 0.125


def profile(name, size=100, parks=True, **more):
    parked = 10 if parks else None
    return ModelProfile(
        name=name, resident_bytes=size, parked_bytes=parked, spill_bytes=size // 2, **more
    )


class World:
    def __init__(self, profiles, budget=1000, disk_budget=10_000, **limits):
        self.limits = Limits(budgets={"host": budget}, disk_budget=disk_budget, **limits)
        self.scheduler = Scheduler(self.limits)
        self.profiles = dict(enumerate(profiles))
        self.slots = {each.name: slot for slot, each in self.profiles.items()}
        for slot, each in self.profiles.items():
            self.scheduler.configure(slot, each)
        self.now = 0.0
        self.arrived, self.granted, self.refused, self.durations = {}, {}, {}, {}
        self.open = set()
        self.history = []
        self.failing_loads, self.failing_spills = Counter(), set()
        self.frozen, self.forced = set(), set()
        # The world's own books, kept from the commands alone.
        self._memory, self._disk, self._holders, self._active = {}, {}, {}, set()
        self._epoch, self._spill = Counter(), Counter()
        self._paused_loads, self._stopping = set(), set()
        self._events, self._order = [], itertools.count()
        self._decide()

    def state(self, name):
        return self.scheduler.slots[self.slots[name]].visible_state

    def count(self, kind, name=None):
        return sum(
            isinstance(command, kind) and name in (None, self.profiles[command.slot].name)
            for command in self.history
        )

    def waited(self, ticket):
        return self.granted[ticket] - self.arrived[ticket]

    def request(self, name, seconds=1.0, client="someone"):
        ticket = next(self._order)
        self.arrived[ticket], self.durations[ticket] = self.now, seconds
        self.open.add(ticket)
        self.scheduler.request(ticket, self.slots[name], self.now, client)
        self._decide()
        return ticket

    def release(self, ticket):
        self.open.discard(ticket)
        self._holders.pop(ticket, None)
        self.scheduler.release(ticket, self.now)
        self._decide()

    def crash(self, name):
        if self.slots[name] in self._memory:
            self._exit(self.slots[name])
            self._decide()

    def request_eviction(self, name, unload, grace=math.inf):
        if grace < math.inf:
            self.forced.add(self.slots[name])
        self.scheduler.request_eviction(self.slots[name], unload=unload, deadline=self.now + grace)
        self._decide()

    def run(self, seconds):
        end = self.now + seconds
        self._decide()
        while True:
            due = min(
                self._events[0][0] if self._events else math.inf, self.scheduler.next_deadline
            )
            if due > end:
                break
            self.now = due
            if self._events and self._events[0][0] == due:
                heapq.heappop(self._events)[2]()
            self._decide()
        self.now = end

    def _later(self, seconds, action, slot=None):
        epoch = self._epoch[slot]
        current = lambda: epoch == self._epoch[slot] and action()  # noqa: E731
        heapq.heappush(self._events, (self.now + seconds, next(self._order), current))

    def _decide(self):
        for command in self.scheduler.decide(self.now):
            self.history.append(command)
            self._obey(command, command.slot)
            assert sum(self._memory.values()) <= self.limits.budgets["host"]
            assert sum(self._disk.values()) <= self.limits.disk_budget
            counted = [slot for slot in self._active if not self.profiles[slot].pinned]
            assert len(counted) <= (self.limits.max_resident or math.inf)

    def _obey(self, command, slot):
        match command:
            case commands.Grant(ticket=ticket):
                assert slot in self._active
                self._spill[slot] += 1
                self.granted[ticket], self._holders[ticket] = self.now, slot
                self._later(self.durations[ticket], lambda: self.release(ticket))
            case commands.Refuse(ticket=ticket):
                self.refused[ticket] = command.refusal
                self._later(0, lambda: self.release(ticket))
            case commands.Start():
                assert slot not in self._memory
                self._memory[slot] = self.profiles[slot].resident_bytes
                if not command.prewarming:
                    self._active.add(slot)
                self._later(LOAD_SECONDS, lambda: self._loaded(slot), slot)
            case commands.Wake():
                self._spill[slot] += 1
                self._memory[slot] = self.profiles[slot].resident_bytes
                self._active.add(slot)
            case commands.Park():
                assert slot not in self._holders.values()
                self._active.discard(slot)
            case commands.Spill():
                assert slot not in self._holders.values()
                self._spill[slot] += 1
                serial = self._spill[slot]
                self._later(SPILL_SECONDS, lambda: self._spilled(command, serial), slot)
            case commands.Stop():
                assert slot not in self._holders.values() or slot in self.forced
                assert slot not in self._stopping
                self._stopping.add(slot)
                self._epoch[slot] += 1
                self._disk.pop(slot, None)
                self._later(STOP_SECONDS, lambda: self._exit(slot), slot)
            case commands.Suspend(frozen=True):
                self.frozen.add(slot)
            case commands.Suspend():
                self.frozen.discard(slot)
                if slot in self._paused_loads:
                    self._paused_loads.remove(slot)
                    self._later(LOAD_SECONDS / 2, lambda: self._loaded(slot), slot)

    def _loaded(self, slot):
        name = self.profiles[slot].name
        if slot in self.frozen:
            self._paused_loads.add(slot)
        elif self.failing_loads[name]:
            self.failing_loads[name] -= 1
            self._exit(slot)
        else:
            if not self.scheduler.slots[slot].process.is_prewarm:
                self._active.add(slot)
            self.scheduler.loaded(slot, self.now, self._measured_load(slot))

    def _measured_load(self, slot):
        return LOAD_SECONDS

    def _spilled(self, command, serial):
        slot, each = command.slot, self.profiles[command.slot]
        if serial != self._spill[slot]:
            return
        if each.name in self.failing_spills or each.spill_bytes > command.disk_limit:
            self.scheduler.cannot_park(slot)
            return
        self._disk[slot] = each.spill_bytes
        if command.park:
            self._memory[slot] = each.parked_bytes
        self.scheduler.spilled(slot, each.parked_bytes, each.spill_bytes)

    def _exit(self, slot, has_crashed=False):
        self._epoch[slot] += 1
        del self._memory[slot]
        self._disk.pop(slot, None)
        for group in self._active, self.frozen, self._paused_loads, self._stopping:
            group.discard(slot)
        self._holders = {ticket: held for ticket, held in self._holders.items() if held != slot}
        self.scheduler.exited(slot, self.now, has_crashed=has_crashed)
