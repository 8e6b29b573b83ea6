"""Parking on a GPU, on a simulated clock, with drivers that page quickly, slowly or not at all."""

import json
import time
from dataclasses import dataclass
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fuzzing import SCALE
from support.world import LOAD_SECONDS, World

from ovswap.runtime.paging import read_wake_records, write_wake_records
from ovswap.scheduler.commands import Grant, PagingVerdict, Park, Start, Stop, Wake
from ovswap.scheduler.slot import ModelProfile, Paging
from ovswap.scheduler.wake_judge import WakeRecord

STEP_SECONDS = 0.05


@dataclass
class Driver:
    wake_seconds: float = 0.2
    slowdown: float = 1
    """Of a worker's steps once it has been woken."""
    pages: bool = True
    crowded_load_seconds: float = LOAD_SECONDS
    """What a load measures while another model is being paged out."""


def on_gpu(name, device="GPU 1.0", parks=True, **more):
    paging = Paging(device=device, model=name, committed_bytes=80, min_load_seconds=0.5)
    parking = {"parked_bytes": 0, "paging": paging} if parks else {}
    return ModelProfile(name=name, resident_bytes=100, on_cpu=False, **parking, **more)


class GpuWorld(World):
    """A request's wait includes what is left of its model's wake."""

    def __init__(self, driver, profiles=None, records=(), budget=150, **limits):
        self.driver, self.step_seconds, self.awake_at = driver, STEP_SECONDS, {}
        self._woken, self._paged = set(), set()
        super().__init__(profiles or [on_gpu("a"), on_gpu("b")], budget, **limits)
        self.scheduler.wake_judge.records.update(records)
        for slot, each in self.profiles.items():
            self.scheduler.configure(slot, each)

    def problem(self, name):
        return self.scheduler.slots[self.slots[name]].paging_problem

    def fail_device(self, name):
        self._exit(self.slots[name], has_crashed=True)
        self._decide()

    def _obey(self, command, slot):
        super()._obey(command, slot)
        match command:
            case Wake() if slot in self._paged:
                seconds = self.driver.wake_seconds
                self._paged.remove(slot)
                self._woken.add(slot)
                self.awake_at[slot] = self.now + seconds
                self._later(seconds, lambda: self.scheduler.woke(slot, self.now, seconds), slot)
            case Grant():
                self.granted[command.ticket] = max(self.now, self.awake_at.get(slot, 0))

    def _loaded(self, slot):
        if self.driver.pages or not self._paged:
            super()._loaded(slot)
        else:
            self._exit(slot, has_crashed=True)

    def _measured_load(self, slot):
        if self.profiles[slot].needs_compiling and not self.scheduler.slots[slot].has_loaded:
            return None
        return self.driver.crowded_load_seconds if self._paged else LOAD_SECONDS

    def _spilled(self, command, serial):
        slot = command.slot
        if serial == self._spill[slot]:
            if command.step_target is not None:
                slowdown = self.driver.slowdown if slot in self._woken else 1
                self.scheduler.step_timed(slot, self.now, self.step_seconds * slowdown)
            self._paged |= {slot} if command.park else set()
        super()._spilled(command, serial)

    def _exit(self, slot, has_crashed=False):
        self._paged.discard(slot)
        self._woken.discard(slot)
        self.awake_at.pop(slot, None)
        super()._exit(slot, has_crashed)


def waits(world, names, pause=30):
    tickets = []
    for name in names:
        tickets.append(world.request(name))
        world.run(pause)
    world.run(30 - pause)
    assert not world.refused
    return [world.waited(ticket) for ticket in tickets]


def wait_when_unloading():
    profiles = [on_gpu(name, parks=False) for name in "ab"]
    return waits(GpuWorld(Driver(), profiles), "abab")[-1]


def test_with_a_quick_driver_each_model_is_loaded_once():
    world = GpuWorld(Driver())
    later = waits(world, "ab" * 50)[2:]
    assert (world.count(Start), world.count(Stop), world.count(PagingVerdict)) == (2, 0, 0)
    assert max(later) < wait_when_unloading() / 4


@pytest.mark.parametrize("needs_compiling", [False, True])
def test_with_a_slow_driver_each_model_is_woken_once(needs_compiling):
    driver = Driver(wake_seconds=3 * LOAD_SECONDS, crowded_load_seconds=5 * LOAD_SECONDS)
    world = GpuWorld(driver, [on_gpu(name, needs_compiling=needs_compiling) for name in "ab"])
    later = waits(world, "ab" * 50)[5:]
    assert world.count(Wake) == world.count(PagingVerdict) == 2
    assert later == pytest.approx([wait_when_unloading()] * len(later))
    assert world.problem("a") == "a wake took 6.0 s, and a load 2.0 s"


def test_with_a_driver_that_does_not_page_the_device_is_given_up_and_no_request_fails():
    profiles = [on_gpu("a"), on_gpu("b"), on_gpu("c"), on_gpu("elsewhere", device="GPU.1 1.0")]
    world = GpuWorld(Driver(pages=False), profiles)
    later = waits(world, "ab" * 50)[2:]
    assert world.count(Park) == 1
    assert later == pytest.approx([wait_when_unloading()] * len(later))
    assert "could not get the device's memory" in world.problem("c")
    assert world.problem("elsewhere") is None


def test_a_model_that_cannot_be_judged_gets_the_device_to_itself():
    world = GpuWorld(
        Driver(), [*map(on_gpu, "ab"), on_gpu("c", parks=False, needs_free_device=True)]
    )
    waits(world, "ab")
    world.driver.pages = False
    waits(world, "c")
    assert (world.count(Start, "c"), world.state("a"), world.state("b")) == (1, "cold", "cold")


def test_a_model_that_fails_alone_too_is_not_held_against_parking():
    world = GpuWorld(Driver())
    waits(world, "a")
    ticket = world.request("b")
    for _ in range(2):
        world.run(1)
        world.fail_device("b")
    assert ticket in world.refused and world.count(PagingVerdict) == 0


def test_a_failure_long_ago_is_not_held_against_parking():
    world = GpuWorld(Driver())
    waits(world, "a")
    ticket = world.request("b")
    world.run(1)
    world.release(ticket)
    world.fail_device("b")
    world.run(86400)
    waits(world, "b")
    assert world.count(PagingVerdict) == 0


def test_no_guess_overlaps_a_load_that_is_being_measured():
    def run_pipeline():
        for name in "erc":
            ticket = world.request(name, seconds=0.3)
            while ticket in world.open:
                world.run(0.1)
        world.run(2000)

    profiles = [on_gpu(name, load_seconds=LOAD_SECONDS) for name in "erc"]
    world = GpuWorld(Driver(), profiles, budget=1000, load_ahead=True)
    for _ in range(10):
        run_pipeline()
    for name in "erc":
        world.request_eviction(name, unload=True)
    world.run(5)
    for name in "rc":  # Or an unload would keep them from being guessed.
        world.scheduler.slots[world.slots[name]].was_evicted_on_request = False
    record = world.scheduler.wake_judge.records["GPU 1.0: e"] = WakeRecord(slow_wake_seconds=1)
    world.scheduler.configure(world.slots["e"], profiles[0])
    run_pipeline()
    assert record.load_seconds == LOAD_SECONDS and world.problem("e") is None


def test_the_commit_limit_spares_the_parked_model_that_is_being_asked_for():
    world = GpuWorld(Driver())
    waits(world, "ab")
    world.scheduler.note_spare_commit(-1)
    waits(world, "a")
    assert (world.count(Start, "a"), world.state("b")) == (1, "cold")


def test_the_victim_has_freed_its_cache_before_the_next_load_starts():
    world = GpuWorld(Driver(), budget=1000, max_resident=1)
    waits(world, "a")
    world.request("b")
    assert world.count(Start, "b") == 0 and world.history[-1].park


def test_a_wake_that_only_seemed_slow_is_forgiven_once_a_load_has_been_measured():
    profiles = [on_gpu(name, needs_compiling=True) for name in "ab"]
    world = GpuWorld(Driver(wake_seconds=LOAD_SECONDS / 2), profiles)
    waits(world, "aba")
    assert world.problem("a") == "a wake took 1.0 s, and a load may be quicker"
    waits(world, "ba" * 5)
    loads = world.count(Start)
    waits(world, "ba" * 20)
    assert (world.problem("a"), world.problem("b"), world.count(Start)) == (None, None, loads)


@pytest.mark.parametrize("pause", [30, 1.2])
def test_a_worker_that_a_wake_has_slowed_is_replaced_and_not_parked_again(pause):
    world = GpuWorld(Driver(slowdown=3))
    waits(world, "ab")
    waits(world, "ab" * 4, pause)
    wakes = world.count(Wake)
    waits(world, "ab" * 10)
    assert world.count(Wake) == wakes <= 4
    assert "more slowly" in world.problem("a") and "more slowly" in world.problem("b")


def test_one_slow_step_or_a_slightly_slower_one_is_taken_for_noise():
    world = GpuWorld(Driver(slowdown=1.2))
    waits(world, "abab")
    world.driver.slowdown = 3
    waits(world, "a")
    world.driver.slowdown = 1.2
    waits(world, "baba")
    assert world.count(PagingVerdict) == 0


def test_a_laptop_that_goes_onto_its_battery_parks_again_after_one_load():
    world = GpuWorld(Driver())
    waits(world, "abab")
    world.step_seconds *= 2
    waits(world, "ab" * 20)
    assert (world.problem("a"), world.problem("b"), world.count(Start)) == (None, None, 4)


def test_steps_are_not_timed_while_another_model_is_replying():
    world = GpuWorld(Driver(), [*map(on_gpu, "ab"), on_gpu("busy", pinned=True)], budget=250)
    waits(world, ["busy", *"abab"])
    world.request("busy", seconds=1000)
    world.step_seconds *= 3
    waits(world, "ab" * 10)
    assert world.count(PagingVerdict) == 0


def test_after_an_error_at_a_wake_the_retry_has_the_device_to_itself():
    world = GpuWorld(Driver())
    waits(world, "ab")
    world.request("a")
    world.run(0.5)
    world.driver.pages = False
    world.fail_device("a")
    waits(world, "a")
    assert (world.state("b"), world.count(Start, "a")) == ("cold", 2)
    assert (world.problem("a"), world.problem("b")) == ("its device failed after a wake", None)


@pytest.mark.parametrize("earlier", ["a", "ba", "aba"])
def test_a_crash_after_an_answer_says_nothing_of_parking(earlier):
    world = GpuWorld(Driver())
    waits(world, earlier)
    world.fail_device("a")
    waits(world, "aba")
    assert (world.count(PagingVerdict), world.state("b")) == (0, "parked")


def test_a_verdict_outlasts_the_server_but_not_the_driver_or_a_month(tmp_path):
    world = GpuWorld(Driver(wake_seconds=6))
    world.scheduler.predictor.wall_clock_offset = time.time()
    waits(world, "ababab")
    write_wake_records(file := tmp_path / "wakes.json", world.scheduler.wake_judge.records)
    assert GpuWorld(Driver(), records=read_wake_records(file)).problem("a")
    updated = [on_gpu("a", device="GPU 2.0")]
    assert GpuWorld(Driver(), updated, read_wake_records(file)).problem("a") is None
    stored = json.loads(file.read_bytes())
    stored["records"]["GPU 1.0: a"]["noted_at"] -= 31 * 86400
    file.write_text(json.dumps(stored))
    assert read_wake_records(file)["GPU 1.0: a"] == WakeRecord(load_seconds=LOAD_SECONDS)


@pytest.mark.parametrize("content", ["", "[]", '{"version": 2, "records": {"GPU": {}}}'])
def test_an_unusable_file_of_verdicts_is_ignored(tmp_path, content):
    (file := tmp_path / "wakes.json").write_text(content)
    assert read_wake_records(file) == {}


def test_parked_workers_make_way_at_the_commit_limit_the_stalest_first():
    world = GpuWorld(Driver(), list(map(on_gpu, "abcd")))
    world.scheduler.note_spare_commit(100 + 2 * 80)
    waits(world, "abcd")
    assert list(map(world.state, "abcd")) == ["cold", "parked", "parked", "resident"]
    changes = [(type(each), each.slot) for each in world.history]
    assert changes.index((Stop, 0)) < changes.index((Start, 3))
    world.scheduler.note_spare_commit(-1)  # Another program has grown.
    world.run(1)
    assert list(map(world.state, "abcd")) == ["cold", "cold", "parked", "resident"]


def test_the_commit_limit_only_ever_takes_the_server_back_to_unloading():
    world = GpuWorld(Driver())
    world.scheduler.note_spare_commit(-1000)
    assert waits(world, "abab")[-1] == pytest.approx(wait_when_unloading())
    assert (world.count(Park), world.state("b")) == (0, "resident")


def test_a_shortage_of_memory_unloads_the_parked_first_and_in_the_end_for_good():
    world = GpuWorld(Driver())
    waits(world, "a")
    for parked, resident in "ab", "ba", "ab":
        assert world.problem("a") is None
        waits(world, resident)
        world.scheduler.is_short_of_memory = True
        world.run(0.01)
        world.scheduler.is_short_of_memory = False
        world.run(1)
        assert (world.state(parked), world.state(resident)) == ("cold", "resident")
    assert "short of memory" in world.problem("a")


@settings(max_examples=40 * SCALE, derandomize=True, deadline=None)
@given(
    driver=st.builds(Driver, st.floats(0.1, 8), st.sampled_from([1, 4]), st.booleans()),
    requests=st.lists(st.tuples(st.sampled_from("abc"), st.floats(0, 20)), max_size=30),
    spare_commit=st.integers(-100, 400),
    is_eager=st.booleans(),
)
def test_no_driver_loses_a_request_or_stays_slower_than_unloading(
    driver, requests, spare_commit, is_eager
):
    world = GpuWorld(driver, list(map(on_gpu, "abc")), prewarm=is_eager, load_ahead=is_eager)
    world.scheduler.note_spare_commit(spare_commit)
    for name, pause in requests:
        world.request(name)
        world.run(pause)
    world.run(300)
    assert not world.refused and not world.open
    settled = waits(world, "abc" * 8)[-6:]
    assert fmean(settled) <= wait_when_unloading() + 0.25 + 1e-9  # A park can outlast an exit.
