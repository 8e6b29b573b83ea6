import json
import random
from dataclasses import replace

import pytest
from support.world import LOAD_SECONDS, STOP_SECONDS, World, profile

from ovswap.config.spec import Coexistence
from ovswap.runtime.usage_history_file import UsageHistoryFile
from ovswap.scheduler.commands import LoadAheadOutcome, Park, Prefetch, Start, Stop, Wake
from ovswap.scheduler.predictor import HORIZON

PAUSE, MONTH = 15, 30 * 86400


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


def loaded_ahead(world):
    came_in = (each for each in world.history if isinstance(each, Start | Wake))
    return [world.profiles[each.slot].name for each in came_in if each.ahead_reason]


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
    # The costly model is not worth evicting on a prediction, so the one after it waits.
    assert waits(world, "abc" * 3) == [STOP_SECONDS + LOAD_SECONDS, 0, 0] * 3
    assert loaded_ahead(world)[-6:] == ["b", "c"] * 3 and all(outcomes(world)[-6:])


def test_nothing_is_loaded_ahead_when_that_is_turned_off():
    world = world_of(load_ahead=False)
    assert min(waits(world, "ab" * 8)) >= LOAD_SECONDS
    assert not loaded_ahead(world) and not world.count(Prefetch)


def test_a_parked_model_that_gives_up_both_its_memory_and_its_disk_is_stopped_once():
    world = world_of("abc", parks=True, budget=115, disk_budget=60)
    waits(world, "abc" * 8)
    assert loaded_ahead(world)
    assert world.count(Stop) == world.count(Start) - 2


def test_a_model_that_stays_in_use_is_not_thrown_out():
    world = world_of()
    waits(world, "abab" + "a" * 6)
    assert waits(world, "a" * 20) == [0] * 20


def test_each_client_has_a_history_of_its_own():
    world = world_of("abc")
    for _ in range(6):
        for client, names in ("one", "ab"), ("two", "ac"):
            waits(world, names, client)
            world.run(3000)
    for client, names in ("two", "ac"), ("one", "ab"):
        assert waits(world, names, client)[1] == 0
        world.run(3000)


def test_a_request_ends_a_wrong_load_ahead_at_once():
    world = world_of()
    waits(world, "ab" * 6)
    world.request("a")
    world.run(1.5)
    assert world.state("b") == "loading"
    assert waits(world, "a") == [STOP_SECONDS + LOAD_SECONDS]
    assert False in outcomes(world)[-2:]


def test_a_request_joins_a_right_load_ahead_that_is_under_way():
    world = world_of()
    waits(world, "ab" * 6)
    world.request("a")
    world.run(2)
    assert 0 < waits(world, "b")[0] < LOAD_SECONDS - 0.5


@pytest.mark.long
def test_a_random_order_costs_little_more_than_not_loading_ahead():
    totals = [
        sum(
            sum(waits(world_of(load_ahead=is_on), random.Random(seed).choices("ab", k=60)))
            for seed in range(10)
        )
        for is_on in (True, False)
    ]
    assert totals[0] <= 1.05 * totals[1]


def test_loading_ahead_stops_where_it_keeps_failing():
    world = world_of("abc")
    waits(world, "abc" * 10)
    before, last = len(loaded_ahead(world)), "c"
    for _ in range(60):  # A client that never asks for what was loaded ahead.
        last = next(name for name in "abc".replace(last, "") if world.state(name) != "resident")
        waits(world, last)
    assert 3 <= len(loaded_ahead(world)) - before <= 8


@pytest.mark.parametrize(
    "rule",
    [{"may_load_unrequested": False}, {"ttl": 3}],
    ids=["a command", "a ttl shorter than the pause"],
)
def test_some_models_are_never_loaded_ahead(rule):
    world = world_of(each={"b": rule})
    waits(world, "ab" * 10)
    assert set(loaded_ahead(world)) == {"a"}


def test_loading_ahead_keeps_to_pins_and_groups():
    conflicts = {"b": "c", "c": "b"}
    each = {
        name: {"coexistence": Coexistence(conflicts_with=frozenset(r))}
        for name, r in conflicts.items()
    }
    world = world_of("abc", {"a": {"pinned": True}, **each}, max_resident=None)
    waits(world, "a")
    for name in "bc" * 8:
        waits(world, name)
        assert sorted(map(world.state, "bc")) == ["cold", "resident"]
        assert world.state("a") == "resident"
    assert set(loaded_ahead(world)) == {"b", "c"}


def test_an_explicit_unload_stands_until_the_model_is_asked_for():
    world = world_of(max_resident=None)
    waits(world, "ab" * 6)
    world.request_eviction("b", unload=True)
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


def teach(world, followers, pause=PAUSE, first="x"):
    """Record that `first` was followed by each of these sequences, with no model loaded."""
    predictor = world.scheduler.predictor
    for names in followers:
        for name in first + names:
            predictor.note_request("someone", name, world.now)
            predictor.note_release("someone", name, world.now)
            world.now += pause
        world.now += MONTH  # Long enough for only the order to be remembered.


def preload(world, names):
    for name in names:
        world.request(name, client="")
        world.run(PAUSE)


def displaced_after_x(world):
    """The models that make way for a guess once `x` has been asked for."""
    before = len(world.history)
    world.request("x")
    world.run(PAUSE / 2)
    left = [each for each in world.history[before:] if isinstance(each, Park | Stop)]
    return {world.profiles[each.slot].name for each in left}


def world_with_x(*profiles, **limits):
    """`x` starts each sequence, and takes no room."""
    return World([profile("x", size=0, pinned=True), *profiles], load_ahead=True, **limits)


@pytest.mark.parametrize("parks", [False, True])
@pytest.mark.parametrize(("followers", "displaced"), [("aaaab", set()), ("bbbba", {"a"})])
def test_a_guess_does_not_displace_a_likelier_model_however_cheap(followers, displaced, parks):
    cheap = profile("a", parks=parks, load_seconds=0.1)
    world = world_with_x(cheap, profile("b", load_seconds=10), max_resident=1)
    teach(world, followers * 3)
    preload(world, "a")
    assert displaced_after_x(world) == displaced


@pytest.mark.parametrize(
    ("followers", "displaced"),
    [(["c", "c", "ab", "b", "ab"], set()), (["c", "c", "c", "a", "b"], {"a", "b"})],
)
def test_a_guess_has_to_be_likelier_than_each_of_its_victims(followers, displaced):
    """Where `b` mostly follows `a`, it is seldom the very first, but it still comes before `c`."""
    victims = [profile(name, parks=False, load_seconds=0.1) for name in "ab"]
    world = world_with_x(*victims, profile("c", size=200, load_seconds=10), budget=200)
    teach(world, followers * 3)
    preload(world, "ab")
    assert displaced_after_x(world) == displaced


@pytest.mark.parametrize(("load_seconds", "displaced"), [(60, set()), (1, {"a", "b"})])
def test_a_victim_is_charged_for_even_if_another_victim_comes_before_it(load_seconds, displaced):
    world = world_with_x(
        profile("a", parks=False, load_seconds=0.1),
        profile("b", parks=False, load_seconds=load_seconds),
        profile("c", size=200, load_seconds=10),
        budget=200,
    )
    teach(world, ["c", "c", "ab", "c"] * 4)
    preload(world, "ab")
    assert displaced_after_x(world) == displaced


@pytest.mark.parametrize(("disk_budget", "displaced"), [(49, set()), (50, {"a"})])
def test_a_victim_with_no_disk_to_park_on_is_charged_a_load(disk_budget, displaced):
    both = profile("a", load_seconds=10), profile("b", parks=False, load_seconds=10)
    world = world_with_x(*both, max_resident=1, disk_budget=disk_budget)
    teach(world, "bba" * 5)
    preload(world, "a")
    assert displaced_after_x(world) == displaced


@pytest.mark.parametrize(("load_seconds", "displaced"), [(60, set()), (1, {"a", "c"})])
def test_a_parked_model_that_would_lose_its_disk_is_charged_for(load_seconds, displaced):
    world = world_with_x(
        profile("a"),
        profile("b", parks=False, load_seconds=10),
        profile("c", load_seconds=load_seconds, may_load_unrequested=False),
        max_resident=1,
        disk_budget=50,
    )
    teach(world, "bbc" * 5)
    preload(world, "ca")
    assert world.state("c") == "parked"
    assert displaced_after_x(world) == displaced


@pytest.mark.parametrize(
    ("followers", "load_seconds", "displaced"),
    [("bbbbabbbbb", 5, {"a"}), ("bbbbabbbbb", 20, set()), ("bab", 1.5, set())],
    ids=["it saves more", "it saves less", "it is in doubt"],
)
def test_an_urgent_guess_only_has_to_save_more_than_it_causes(followers, load_seconds, displaced):
    victim = profile("a", parks=False, load_seconds=load_seconds)
    world = world_with_x(victim, profile("b", load_seconds=10), max_resident=1)
    teach(world, followers * 4, pause=0.1)
    preload(world, "a")
    assert displaced_after_x(world) == displaced


@pytest.mark.parametrize(("pause", "guessed"), [(0.1, ["a"]), (PAUSE, [])])
def test_only_an_urgent_guess_is_made_during_a_back_off(pause, guessed):
    unwanted = profile("b", parks=False, ttl=2 * PAUSE)
    world = world_with_x(profile("y"), profile("a"), unwanted)
    teach(world, ["a"] * 15, pause)
    teach(world, ["b"] * 15, first="y")
    for _ in range(3):
        world.request("y")
        world.run(2 * HORIZON)
    assert outcomes(world) == [False] * 3
    waits(world, "x")
    assert loaded_ahead(world) == ["b"] * 3 + guessed


def pipeline_world(on_cpu):
    each = [profile(name, parks=False, on_cpu=on_cpu, load_seconds=LOAD_SECONDS) for name in "xab"]
    return World(each, load_ahead=True)


@pytest.mark.parametrize("on_cpu", [False, True])
def test_the_later_steps_of_a_pipeline_load_beside_the_first_except_on_the_cpu(on_cpu):
    world = pipeline_world(on_cpu)
    teach(world, ["ab"] * 15, pause=0.1)
    world.request("x")
    world.run(LOAD_SECONDS / 2)
    assert world.state("x") == "loading"
    assert sorted(loaded_ahead(world)) == ([] if on_cpu else ["a", "b"])
    assert not world.frozen and not world.count(Prefetch)


@pytest.mark.parametrize(
    ("followers", "pause"),
    [(["a", ""] * 8, 0.1), (["a"] * 15, PAUSE)],
    ids=["it is in doubt", "it has time"],
)
def test_a_guess_waits_for_the_load_of_a_request_unless_it_is_sure_and_urgent(followers, pause):
    world = pipeline_world(on_cpu=False)
    teach(world, followers, pause)
    world.request("x")
    world.run(LOAD_SECONDS - 0.1)
    assert not loaded_ahead(world) and not world.count(Prefetch)
    world.run(0.5)
    assert loaded_ahead(world) == ["a"]


def test_a_guess_that_has_time_is_frozen_while_a_request_waits_for_another_load():
    world = pipeline_world(on_cpu=False)
    teach(world, ["a"] * 15)
    world.request("x")
    world.run(LOAD_SECONDS + 0.5)
    assert world.state("a") == "loading"
    world.request("b", client="another")
    assert world.frozen == {world.slots["a"]}
    world.run(2 * LOAD_SECONDS)
    assert world.state("a") == world.state("b") == "resident"


@pytest.mark.parametrize("idle", [600, 800, 1000])
def test_a_request_that_is_late_is_not_expected_at_any_moment(idle):
    world = world_with_x(profile("a"))
    teach(world, ["a"] * 5, pause=700)
    predictor = world.scheduler.predictor
    predictor.note_request("someone", "x", world.now)
    predictor.note_release("someone", "x", world.now)
    predictor.prediction(world.now + 520, {})
    prediction = predictor.prediction(world.now + idle, {})
    assert prediction.probability_in_sequence("a", 5) == 0
    assert prediction.probability_in_sequence("a", HORIZON - idle) > 0.5


def saved_history(file):
    world = world_of()
    history_file = UsageHistoryFile(file, world.scheduler.predictor)
    waits(world, "ab" * 6)
    history_file.write(history_file.unsaved())
    assert history_file.unsaved() is None
    return world, history_file


def test_the_history_outlives_a_restart(tmp_path):
    saved_history(tmp_path / "habits.json")
    world = world_of()
    UsageHistoryFile(tmp_path / "habits.json", world.scheduler.predictor)
    assert waits(world, "aba")[1:] == [0, 0]


def test_removing_the_file_makes_a_running_server_forget(tmp_path):
    world, history_file = saved_history(tmp_path / "habits.json")
    (tmp_path / "habits.json").unlink()
    assert json.loads(history_file.unsaved()) == {"version": 1, "successors": [], "surprises": {}}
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
    saved_history(file)
    file.write_text(damage(file.read_text()))
    world = world_of()
    history_file = UsageHistoryFile(file, world.scheduler.predictor)
    assert "is ignored, and will be replaced" in caplog.text
    assert min(waits(world, "ab")) >= LOAD_SECONDS
    history_file.write(history_file.unsaved())
    assert json.loads(file.read_text())["surprises"].keys() == {"a", "b"}
