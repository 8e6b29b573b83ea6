from statistics import fmean

import pytest

from ovswap.bench import traces
from ovswap.bench.simulator import with_foresight, with_lru, with_scheduler
from ovswap.scheduler.slot import ModelProfile


def test_the_waits_in_a_short_trace_are_those_worked_out_by_hand():
    profiles = [
        ModelProfile(name=str(seconds), resident_bytes=traces.GIB, load_seconds=seconds)
        for seconds in (2, 3)
    ]
    trace = [traces.Request(100 * number, model, 1) for number, model in enumerate([0, 0, 1, 0])]
    fleet, exit_seconds = traces.Fleet(profiles, traces.GIB, trace), 0.1
    unloading = pytest.approx([2, 0, exit_seconds + 3, exit_seconds + 2])
    assert with_lru(fleet) == unloading
    assert with_scheduler(fleet, parking=False, load_ahead=False) == unloading
    assert with_foresight(fleet) == pytest.approx([2, 0, 0, 0])
    roomy = traces.Fleet(profiles, 3 * traces.GIB, trace)
    assert with_scheduler(roomy, parking=True, load_ahead=False) == pytest.approx([2, 0, 3, 0])


@pytest.mark.long
def test_in_a_simulated_fleet_parking_shortens_the_waits():
    fleet = traces.zipf(20, 6, 500)
    ours, theirs = with_scheduler(fleet, parking=True), with_lru(fleet)
    assert len(ours) == len(theirs) == len(fleet.trace)
    assert fmean(ours) < fmean(theirs)


@pytest.mark.long
@pytest.mark.parametrize(("load_ahead", "share"), [(True, 0.3), (False, 0.85)])
def test_a_cycle_waits_less_than_under_lru_and_more_than_with_foresight(load_ahead, share):
    fleet = traces.cycles(300, "test")
    ours = fmean(with_scheduler(fleet, parking=False, load_ahead=load_ahead))
    assert fmean(with_foresight(fleet)) < ours < share * fmean(with_lru(fleet))


@pytest.mark.long
def test_a_model_is_brought_in_before_its_usual_hour():
    fleet = traces.daily_rhythms(1500, "a test")
    ours = with_scheduler(fleet, parking=False)
    assert fmean(ours) < 0.55 * fmean(with_lru(fleet))


@pytest.mark.long
def test_pipelines_gain_from_loading_ahead_where_nothing_parks():
    fleet = traces.pipelines(3000, "a test")
    assert fmean(with_scheduler(fleet, parking=False)) < 0.8 * fmean(with_lru(fleet))
