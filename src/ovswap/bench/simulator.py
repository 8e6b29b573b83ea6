"""The real scheduler on a simulated clock, and what it is compared with.

Each function gives every request's wait."""

import functools
import heapq
import itertools
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import replace

from ovswap.bench.traces import GIB, Fleet
from ovswap.runtime.planning.sizing import PARKED_BYTES
from ovswap.scheduler import commands
from ovswap.scheduler.core import Scheduler
from ovswap.scheduler.slot import HOST, Limits

_WAKE_SECONDS_PER_GIB, _FIRST_SPILL_SECONDS_PER_GIB = 0.7, 2.5
_SPILL_SECONDS = _EXIT_SECONDS = 0.1
_LOOKAHEAD_REQUESTS = 50


class _Simulation:
    """An event queue that sends a trace's requests, and records how long each one waits."""

    def __init__(self, fleet: Fleet, arrive: Callable[[int], None]) -> None:
        self.now = 0.0
        self._trace, self._arrive = fleet.trace, arrive
        self._arrivals: dict[int, float] = {}
        self._waits: list[float] = []
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._followers: dict[int, int] = {}
        last_of: dict[str, int] = {}
        for ticket, request in enumerate(fleet.trace):
            if request.pause is None:
                self._send(ticket, request.arrival)
            else:
                self._followers[last_of[request.client]] = ticket
            last_of[request.client] = ticket

    def later(self, seconds: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def serve(self, ticket: int, delay: float, end: Callable[[], object]) -> None:
        self._waits.append(self.now + delay - self._arrivals[ticket])
        seconds = delay + self._trace[ticket].seconds
        self.later(seconds, end)
        if follower := self._followers.get(ticket):
            self._send(follower, seconds + (self._trace[follower].pause or 0))

    def run(self, decide: Callable[[], float]) -> list[float]:
        """`decide` gives the time at which it next wants to be called."""
        deadline = math.inf
        while len(self._waits) < len(self._trace):
            self.now = min(deadline, self._events[0][0] if self._events else math.inf)
            assert self.now < math.inf, "requests are waiting, and nothing is happening"
            if self._events and self._events[0][0] == self.now:
                heapq.heappop(self._events)[2]()
            deadline = decide()
        return self._waits

    def _send(self, ticket: int, seconds: float) -> None:
        self._arrivals[ticket] = self.now + seconds
        self.later(seconds, functools.partial(self._arrive, ticket))


def with_scheduler(fleet: Fleet, *, parking: bool, load_ahead: bool = True) -> list[float]:
    """Models that park are on the CPU, with a disk of three times the budget. Others are not."""
    limits = Limits(budgets={HOST: fleet.budget}, max_queue=1 << 30, load_ahead=load_ahead)
    scheduler = Scheduler(replace(limits, disk_budget=3 * fleet.budget))
    parked_bytes = PARKED_BYTES if parking else None
    for slot, profile in enumerate(fleet.profiles):
        scheduler.configure(slot, replace(profile, parked_bytes=parked_bytes, on_cpu=parking))
    awake_at: dict[int, float] = {}
    work_left: dict[int, float] = {}
    orders: Counter[int] = Counter()

    def arrive(ticket: int) -> None:
        request = fleet.trace[ticket]
        scheduler.request(ticket, request.model, simulation.now, request.client)

    def execute(command: commands.Command) -> None:
        slot = command.slot
        profile, size = fleet.profiles[slot], fleet.profiles[slot].resident_bytes / GIB

        def unless_interrupted(seconds: float, action: Callable[[], object]) -> None:
            order = orders[slot]
            simulation.later(seconds, lambda: orders[slot] == order and action())

        orders[slot] += not isinstance(command, commands.LoadAheadOutcome | commands.Prefetch)
        match command:
            case commands.Grant(ticket=ticket):
                delay = max(0, awake_at.get(slot, 0) - simulation.now)
                simulation.serve(ticket, delay, lambda: scheduler.release(ticket, simulation.now))
            case commands.Start() | commands.Suspend(frozen=False):
                is_new = isinstance(command, commands.Start)
                seconds = profile.load_seconds if is_new else work_left[slot]
                awake_at[slot] = simulation.now + seconds
                unless_interrupted(seconds, lambda: scheduler.loaded(slot, simulation.now))
            case commands.Suspend():
                work_left[slot] = max(0, awake_at[slot] - simulation.now)
            case commands.Wake():
                awake_at[slot] = simulation.now + size * _WAKE_SECONDS_PER_GIB
            case commands.Spill():
                again = scheduler.slots[slot].process.spilled_once
                unless_interrupted(
                    _SPILL_SECONDS if again else size * _FIRST_SPILL_SECONDS_PER_GIB,
                    lambda: scheduler.spilled(slot, PARKED_BYTES, profile.spill_bytes),
                )
            case commands.Stop():
                simulation.later(_EXIT_SECONDS, lambda: scheduler.exited(slot, simulation.now))

    def decide() -> float:
        for command in scheduler.decide(simulation.now):
            execute(command)
        return scheduler.next_deadline

    simulation = _Simulation(fleet, arrive)
    return simulation.run(decide)


def with_lru(fleet: Fleet) -> list[float]:
    return _Lru(fleet).run()


def with_foresight(fleet: Fleet) -> list[float]:
    return _Foresight(fleet).run()


class _Lru:
    """Hits are served at once. Misses load in order, unloading what was used longest ago."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._simulation = _Simulation(fleet, self._arrive)
        self._ready_at: OrderedDict[int, float] = OrderedDict()
        self._running: Counter[int] = Counter()
        self._misses: deque[int] = deque()

    def run(self) -> list[float]:
        return self._simulation.run(self._decide)

    def _arrive(self, ticket: int) -> None:
        is_hit = self._fleet.trace[ticket].model in self._ready_at
        (self._serve if is_hit else self._misses.append)(ticket)

    def _serve(self, ticket: int) -> None:
        model = self._fleet.trace[ticket].model
        self._running[model] += 1
        self._ready_at.move_to_end(model)
        delay = max(0, self._ready_at[model] - self._simulation.now)
        self._simulation.serve(ticket, delay, lambda: self._running.subtract([model]))

    def _decide(self) -> float:
        while self._misses and self._load(self._fleet.trace[self._misses[0]].model, self._idle()):
            self._serve(self._misses.popleft())
        return math.inf

    def _idle(self) -> Iterable[int]:
        """In the order in which they are to be evicted."""
        return (each for each in self._ready_at if not self._running[each])

    def _load(self, model: int, evictable: Iterable[int]) -> bool:
        if model in self._ready_at:
            return True
        profiles, candidates, victims = self._fleet.profiles, iter(evictable), []
        free = self._fleet.budget - sum(profiles[each].resident_bytes for each in self._ready_at)
        while free < profiles[model].resident_bytes:
            if (victim := next(candidates, None)) is None:
                return False
            victims.append(victim)
            free += profiles[victim].resident_bytes
        for victim in victims:
            del self._ready_at[victim]
        seconds = (_EXIT_SECONDS if victims else 0) + profiles[model].load_seconds
        self._ready_at[model] = self._simulation.now + seconds
        return True


class _Foresight(_Lru):
    """Knows the trace. It evicts what is needed last, as in Belady's rule, and loads each model
    as early as that evicts nothing which is needed sooner. With models of several sizes, that is
    not proven to be the optimum."""

    def __init__(self, fleet: Fleet) -> None:
        super().__init__(fleet)
        self._future: dict[int, None] = OrderedDict.fromkeys(range(len(fleet.trace)))
        self._uses: list[dict[int, None]] = [OrderedDict() for _ in fleet.profiles]
        for ticket, request in enumerate(fleet.trace):
            self._uses[request.model][ticket] = None

    def _serve(self, ticket: int) -> None:
        del self._future[ticket], self._uses[self._fleet.trace[ticket].model][ticket]
        super()._serve(ticket)

    def _decide(self) -> float:
        super()._decide()
        for ticket in () if self._misses else itertools.islice(self._future, _LOOKAHEAD_REQUESTS):
            if (model := self._fleet.trace[ticket].model) not in self._ready_at:
                later = [each for each in self._idle() if self._next_use(each) > ticket]
                if not self._load(model, later):
                    break
        return math.inf

    def _idle(self) -> Iterable[int]:
        return sorted(super()._idle(), key=self._next_use, reverse=True)

    def _next_use(self, model: int) -> float:
        return next(iter(self._uses[model]), math.inf)
