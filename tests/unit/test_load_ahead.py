import json
import random
from dataclasses import replace

import pytest
from support.world import LOAD_SECONDS, STOP_SECONDS, World, profile

from ovswap.config.spec import Coexistence
from ovswap.runtime.usage_history_file import UsageHistoryFile
from ovswap.scheduler.commands import LoadAheadOutcome, Prefetch, Start, Wake

PAUSE = 15


def world_of(names="ab", each=None, parks=False, **limits):
    profiles = [
        profile(name, parks=parks, **{"load_seconds": LOAD_SECONDS, **(each or {}).get(name, {})})
        for name in names
    ]
    return World(profiles, **{"max_resident": 1, "load_ahead": True, **limits})


def waits(world, names, client="someone"):
    tickets = []
    for name in names:
        tickets.append(world.request(name, client=client))
        world.run(PAUSE)
    return [world.waited(ticket) for ticket in tickets]


def guesses(world):
    came_in = (each for each in world.history if isinstance(each, Start | Wake))
    return [world.profiles[each.slot].name for each in came_in if each.expectation]


def outcomes(world):
    return [each.was_right for each in world.history if isinstance(each, LoadAheadOutcome)]


@pytest.mark.parametrize("parks", [False, True])
@pytest.mark.parametrize("cycle", ["ab", "abc", "aab"])
def test_after_five_rounds_the_next_model_is_ready(cycle, parks):
    world = world_of(sorted(set(cycle)), parks=parks)
    waits(world, cycle * 5)
    assert waits(world, cycle * 3) == [0] * len(cycle) * 3
    assert all(outcomes(world)[-6:]) and len(outcomes(world)) >= 6


@pytest.mark.parametrize("by_group", [False, True])
def test_a_costly_model_does_not_take_the_room_of_one_that_comes_first(by_group):
    each = {"a": {}, "b": {}, "c": {"load_seconds": 10}}
    for name, own in each.items() if by_group else ():
        own["coexistence"] = Coexistence(conflicts_with=frozenset(each) - {name})
    world = world_of("abc", each, max_resident=None if by_group else 1)
    waits(world, "abc" * 5)
    # The costly model is not worth throwing out on a guess, so the one after it waits.
    assert waits(world, "abc" * 3) == [STOP_SECONDS + LOAD_SECONDS, 0, 0] * 3
    assert guesses(world)[-6:] == ["b", "c"] * 3 and all(outcomes(world)[-6:])


def test_nothing_is_guessed_when_that_is_turned_off():
    world = world_of(load_ahead=False)
    assert min(waits(world, "ab" * 8)) >= LOAD_SECONDS
    assert not guesses(world) and not world.count(Prefetch)


def test_a_model_that_stays_in_use_is_not_thrown_out():
    world = world_of()
    waits(world, "abab" + "a" * 6)
    assert waits(world, "a" * 20) == [0] * 20


def test_each_client_has_habits_of_its_own():
    world = world_of("abc")
    for _ in range(6):
        for client, names in ("one", "ab"), ("two", "ac"):
            waits(world, names, client)
            world.run(3000)
    for client, names in ("two", "ac"), ("one", "ab"):
        assert waits(world, names, client)[1] == 0
        world.run(3000)


def test_a_request_ends_a_wrong_guess_at_once():
    world = world_of()
    waits(world, "ab" * 6)
    world.request("a")
    world.run(1.5)
    assert world.state("b") == "loading"
    assert waits(world, "a") == [STOP_SECONDS + LOAD_SECONDS]
    assert False in outcomes(world)[-2:]


def test_a_request_joins_a_right_guess_that_is_under_way():
    world = world_of()
    waits(world, "ab" * 6)
    world.request("a")
    world.run(2)
    assert 0 < waits(world, "b")[0] < LOAD_SECONDS - 0.5


def test_a_random_order_costs_little_more_than_not_guessing():
    totals = [
        sum(
            sum(waits(world_of(load_ahead=is_on), random.Random(seed).choices("ab", k=60)))
            for seed in range(10)
        )
        for is_on in (True, False)
    ]
    assert totals[0] <= 1.05 * totals[1]


def test_guessing_stops_where_it_keeps_failing():
    world = world_of("abc")
    waits(world, "abc" * 10)
    before, last = len(guesses(world)), "c"
    for _ in range(60):  # A client that never asks for what was guessed.
        last = next(name for name in "abc".replace(last, "") if world.state(name) != "resident")
        waits(world, last)
    assert 3 <= len(guesses(world)) - before <= 8


@pytest.mark.parametrize(
    "rule", [{"prewarms": False}, {"ttl": 3}], ids=["a command", "a ttl shorter than the pause"]
)
def test_some_models_are_never_guessed(rule):
    world = world_of(each={"b": rule})
    waits(world, "ab" * 10)
    assert set(guesses(world)) == {"a"}


def test_a_guess_keeps_to_pins_and_groups():
    rivals = {"b": "c", "c": "b"}
    each = {
        name: {"coexistence": Coexistence(conflicts_with=frozenset(r))}
        for name, r in rivals.items()
    }
    world = world_of("abc", {"a": {"pinned": True}, **each}, max_resident=None)
    waits(world, "a")
    for name in "bc" * 8:
        waits(world, name)
        assert sorted(map(world.state, "bc")) == ["cold", "resident"]
        assert world.state("a") == "resident"
    assert set(guesses(world)) == {"b", "c"}


def test_an_explicit_unload_stands_until_the_model_is_asked_for():
    world = world_of(max_resident=None)
    waits(world, "ab" * 6)
    world.dismiss("b", unload=True)
    waits(world, "aa")
    assert world.state("b") == "cold"


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_load_overlaps_a_reply_only_if_that_does_not_need_the_cpu(on_cpu):
    world = world_of(each={"a": {"on_cpu": on_cpu}})
    waits(world, "ab" * 6)
    world.limits = world.scheduler.limits = replace(world.limits, max_resident=None)
    world.request("a", seconds=10)
    world.run(5)
    assert world.state("b") == ("cold" if on_cpu else "resident")
    assert isinstance(world.history[-1], Prefetch) == on_cpu


def test_the_victim_is_the_one_that_is_needed_last():
    world = world_of("abc", max_resident=2, load_ahead=False)
    waits(world, "abc" * 5)
    assert waits(world, "abc" * 4).count(0) == 6  # LRU would miss every time.


def test_a_model_that_was_just_loaded_on_purpose_is_not_the_victim():
    world = world_of("abc", max_resident=2)
    waits(world, "a")
    waits(world, "b", client="")
    waits(world, "c")
    assert world.state("b") == "resident"


def saved_habits(file):
    world = world_of()
    habits_file = UsageHistoryFile(file, world.scheduler.forecast)
    waits(world, "ab" * 6)
    habits_file.write(habits_file.unsaved())
    assert habits_file.unsaved() is None
    return world, habits_file


def test_habits_outlive_a_restart(tmp_path):
    saved_habits(tmp_path / "habits.json")
    world = world_of()
    UsageHistoryFile(tmp_path / "habits.json", world.scheduler.forecast)
    assert waits(world, "aba")[1:] == [0, 0]


def test_removing_the_file_makes_a_running_server_forget(tmp_path):
    world, habits_file = saved_habits(tmp_path / "habits.json")
    (tmp_path / "habits.json").unlink()
    assert json.loads(habits_file.unsaved()) == {"version": 1, "successors": [], "surprises": {}}
    assert waits(world, "ab")[1] >= LOAD_SECONDS


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "\0" * len(text),
        lambda text: text.replace('"version":1', '"version":2'),
        lambda text: text.replace('"total":', '"total":-'),
        lambda text: text.replace("[0.0,", "[", 1),
        lambda text: text.replace('"first_at":', '"first_at":1e300,"x":'),
    ],
)
def test_a_damaged_file_is_ignored_and_replaced(tmp_path, caplog, damage):
    file = tmp_path / "habits.json"
    saved_habits(file)
    file.write_text(damage(file.read_text()))
    world = world_of()
    habits_file = UsageHistoryFile(file, world.scheduler.forecast)
    assert "is ignored, and will be replaced" in caplog.text
    assert min(waits(world, "ab")) >= LOAD_SECONDS
    habits_file.write(habits_file.unsaved())
    assert json.loads(file.read_text())["surprises"].keys() == {"a", "b"}
