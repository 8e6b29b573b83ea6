from hypothesis import given, settings
from hypothesis import strategies as st
from support.fuzzing import SCALE
from support.world import LOAD_SECONDS, SPILL_SECONDS, STOP_SECONDS, World, profile

from ovswap.scheduler.auto_eviction import RETIRED_SECONDS
from ovswap.scheduler.commands import EvictionDone, Forget, Refusal, Spill, Start, Stop
from ovswap.scheduler.idle_work import IN_USE_SECONDS


def pair(**limits):
    return World([profile("a"), profile("b")], **{"max_resident": 1, **limits})


def use(world, *names):
    for name in names:
        ticket = world.request(name)
        world.run(5)
        assert ticket in world.granted


def test_two_cold_requests_take_two_loads():
    world = pair()
    first = world.request("a")
    world.run(0.1)
    second = world.request("b")
    world.run(20)
    assert world.granted[first] < world.granted[second]
    assert (world.count(Start), world.count(Stop)) == (2, 0)
    assert (world.state("a"), world.state("b")) == ("parked", "resident")


def test_a_long_reply_is_whole_before_the_swap():
    world = pair()
    long = world.request("a", seconds=100)
    world.run(3)
    other = world.request("b")
    world.run(200)
    assert world.granted[other] >= world.granted[long] + 100


def test_idle_models_leave_together_when_several_others_are_waiting():
    world = World([profile(name, parks=False) for name in "abcd"], budget=200)
    for name in "ab":
        world.request(name)
    world.run(10)
    tickets = [world.request(name) for name in "cd"]
    world.run(10)
    assert [world.waited(ticket) for ticket in tickets] == [STOP_SECONDS + LOAD_SECONDS] * 2


def test_of_two_models_equally_idle_and_costly_the_larger_leaves():
    sizes = {"small": 100, "large": 200, "new": 100}
    world = World([profile(name, size, parks=False) for name, size in sizes.items()], budget=300)
    for name in "small", "large":
        world.request(name)
    world.run(10)
    world.request("new")
    world.run(10)
    assert [world.state(name) for name in sizes] == ["resident", "cold", "resident"]


def test_a_model_that_is_never_idle_yields_after_max_wait():
    world = pair(max_wait=10)
    use(world, "b", "a")
    world.request("a", seconds=3)
    other = world.request("b")
    for _ in range(40):
        world.request("a", seconds=3)
        world.run(1)
    assert 10 <= world.waited(other) <= 10 + 3 + SPILL_SECONDS


def test_a_request_during_an_idle_unload_brings_the_model_back():
    world = World([profile("a", parks=False, ttl=5)])
    world.request("a")
    world.run(LOAD_SECONDS + 1 + 5 + STOP_SECONDS / 2)
    assert world.count(Stop) == 1
    use(world, "a")
    assert world.count(Start) == 2


def test_a_request_during_parking_does_not_wait_for_it():
    world = World([profile("a", ttl=0.25)])
    world.request("a")
    world.run(LOAD_SECONDS + 1 + 0.25 + SPILL_SECONDS / 2)
    assert world.count(Spill) == 1
    assert world.waited(world.request("a")) == 0


def test_a_cancelled_request_forces_no_swap():
    world = pair()
    world.request("a", seconds=5)
    world.run(3)
    world.release(world.request("b"))
    world.run(60)
    assert (world.state("a"), world.state("b")) == ("resident", "cold")


def test_the_victim_is_spilled_first_only_when_both_do_not_fit():
    for budget, wait in (1000, 0), (150, SPILL_SECONDS):
        world = pair(budget=budget)
        use(world, "a", "b")
        ticket = world.request("a")
        world.run(5)
        assert world.waited(ticket) == wait


def test_parked_remainders_count_against_the_budget():
    world = World([profile(name) for name in "abc"], budget=115)
    use(world, "a", "b", "c")
    assert [world.state(name) for name in "abc"] == ["cold", "parked", "resident"]


def test_the_disk_budget_unloads_the_oldest_parked_model():
    world = World([profile(name) for name in "abc"], max_resident=1, disk_budget=60)
    use(world, "a", "b", "c")
    assert [world.state(name) for name in "abc"] == ["cold", "parked", "resident"]


def test_a_failed_spill_falls_back_to_unloading():
    world = pair()
    world.failing_spills.add("a")
    use(world, "a", "b")
    assert world.state("a") == "cold"


def test_a_model_that_is_slow_to_load_outlasts_a_slightly_fresher_one():
    slow, quick = (profile(n, parks=False, load_seconds=s) for n, s in (("slow", 60), ("quick", 1)))
    world = World([slow, quick, profile("c")], max_resident=2)
    use(world, "slow", "quick", "c")
    assert (world.state("slow"), world.state("quick")) == ("resident", "cold")


def test_a_pinned_model_stays_and_takes_no_place():
    world = World([profile("pin", pinned=True), profile("a"), profile("b")], max_resident=1)
    use(world, "pin", "a", "b")
    assert [world.state(name) for name in ("pin", "a", "b")] == ["resident", "parked", "resident"]


def test_a_model_that_cannot_fit_beside_a_pin_is_refused():
    world = World([profile("pin", pinned=True), profile("a")], budget=150)
    use(world, "pin")
    assert world.refused[world.request("a")] is Refusal.NEVER_FITS


def test_a_full_queue_refuses_at_once():
    world = World([profile("a"), profile("b")], max_queue=2)
    tickets = [world.request(name) for name in "baa"]
    assert world.refused == {tickets[2]: Refusal.QUEUE_FULL}


def test_one_failed_load_is_retried_at_once_and_more_back_off():
    world = pair()
    world.failing_loads["a"] = 2
    for _ in range(2):
        ticket = world.request("a")
        world.run(LOAD_SECONDS)
        assert world.refused[ticket] is Refusal.FAILED
    assert world.refused[world.request("a")] is Refusal.FAILED
    assert world.count(Start) == 2
    world.run(1)
    use(world, "a")


def test_a_shortage_parks_idle_models_only():
    world = World([profile("idle"), profile("busy")])
    use(world, "idle")
    world.request("busy", seconds=100)
    world.run(5)
    world.scheduler.is_short_of_memory = True
    world.run(1)
    assert (world.state("idle"), world.state("busy")) == ("parked", "resident")


def test_an_unload_drains_until_its_deadline():
    world = pair()
    world.request("a", seconds=100)
    world.run(3)
    world.request_eviction("a", unload=True, grace=10)
    world.run(9)
    assert world.state("a") == "resident"
    world.run(2)
    assert (world.state("a"), world.count(EvictionDone)) == ("cold", 1)


def test_a_retired_model_stays_parked_for_a_while():
    world = pair()
    use(world, "a")
    world.scheduler.retire(world.slots["a"], world.now)
    world.run(RETIRED_SECONDS - 1)
    assert world.state("a") == "parked"
    world.run(2)
    assert world.count(Forget, "a") == 1


def test_a_changed_command_waits_for_its_predecessors_port():
    world = World([profile(name, parks=False, address="localhost:1") for name in ("old", "new")])
    long = world.request("old", seconds=30)
    world.run(5)
    world.scheduler.retire(world.slots["old"], world.now)
    ticket = world.request("new")
    world.run(60)
    assert world.granted[ticket] >= world.granted[long] + 30 + STOP_SECONDS + LOAD_SECONDS


def test_prewarming_parks_what_can_park():
    world = World([profile("a"), profile("gpu", parks=False), profile("b")], prewarm=True)
    world.run(LOAD_SECONDS / 2)
    assert world.count(Start) == 1
    world.run(60)
    assert [world.state(name) for name in ("a", "gpu", "b")] == ["parked", "cold", "parked"]


def test_prewarming_gives_way_to_a_request_and_spares_a_model_in_use():
    world = pair(prewarm=True, budget=150)
    world.run(LOAD_SECONDS + SPILL_SECONDS + 0.5)
    assert world.state("b") == "loading"
    ticket = world.request("a")
    world.run(IN_USE_SECONDS)
    assert world.waited(ticket) <= STOP_SECONDS
    assert (world.state("a"), world.state("b")) == ("resident", "cold")
    world.run(10)
    assert (world.state("a"), world.state("b")) == ("parked", "parked")


def test_prewarming_is_frozen_while_requests_run():
    world = pair(prewarm=True)
    world.run(LOAD_SECONDS + SPILL_SECONDS + 0.5)
    assert world.waited(world.request("a", seconds=30)) == 0
    world.run(29)
    assert world.frozen == {world.slots["b"]}
    world.run(10)
    assert (world.state("a"), world.state("b")) == ("resident", "parked")


def test_a_prewarm_that_a_client_parks_and_then_asks_for_is_not_left_frozen():
    world = pair(prewarm=True)
    world.run(1)
    world.request_eviction("a", unload=False)
    ticket = world.request("a")
    world.run(20)
    assert ticket in world.granted


NAMES = "abcde"
MAX_REQUEST = 4
names = st.sampled_from(NAMES)
pauses = st.sampled_from([0, 0, 0.125, 0.5, 2, 20])
requests = st.tuples(st.just("request"), names, st.sampled_from([0.125, 1, MAX_REQUEST]))


@st.composite
def worlds(draw, pins):
    profiles = [
        profile(
            name,
            size=draw(st.sampled_from([40, 100, 200])),
            parks=draw(st.booleans()),
            ttl=draw(st.sampled_from([None, 1, 10])),
            pinned=pins and draw(st.integers(0, 5)) == 0,
            max_running=draw(st.sampled_from([1, 256])) if pins else 256,
        )
        for name in NAMES
    ]
    return World(
        profiles,
        budget=draw(st.sampled_from([200, 215, 320, 1000])),
        disk_budget=draw(st.sampled_from([0, 60, 150, 1000])),
        max_resident=draw(st.sampled_from([None, 1, 2])),
        max_wait=draw(st.sampled_from([0, 3, 10])),
        prewarm=draw(st.booleans()),
        load_ahead=draw(st.booleans()),
    )


@settings(max_examples=100 * SCALE)
@given(worlds(pins=False), st.lists(st.tuples(requests, pauses), min_size=15, max_size=60))
def test_no_wait_passes_its_bound(world, script):
    for (_, name, seconds), pause in script:
        world.request(name, seconds)
        world.run(pause)
    world.run(1000)
    turn = SPILL_SECONDS + 2 * STOP_SECONDS + LOAD_SECONDS + MAX_REQUEST
    assert world.granted.keys() == world.arrived.keys()
    assert max(map(world.waited, world.granted)) <= world.limits.max_wait + len(NAMES) * turn


mishaps = st.tuples(
    st.sampled_from(["crash", "cancel", "park", "unload", "bad load", "bad spill", "short"]),
    names,
    st.just(0),
)


@settings(max_examples=140 * SCALE)
@given(
    worlds(pins=True),
    st.lists(st.tuples(st.one_of(requests, mishaps), pauses), min_size=15, max_size=60),
)
def test_every_request_ends_within_the_budgets_whatever_goes_wrong(world, script):
    for (action, name, seconds), pause in script:
        match action:
            case "request":
                world.request(name, seconds)
            case "crash":
                world.crash(name)
            case "cancel" if world.open:
                world.release(min(world.open))
            case "park" | "unload":
                world.request_eviction(name, unload=action == "unload")
            case "bad load":
                world.failing_loads[name] += 1
            case "bad spill":
                world.failing_spills ^= {name}
            case "short":
                world.scheduler.is_short_of_memory = name < "c"
        world.run(pause)
    world.run(1000)
    assert not world.open
    assert not any(slot.eviction_request for slot in world.scheduler.slots.values())
