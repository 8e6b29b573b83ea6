from statistics import fmean

import pytest

from ovswap.bench.suites import traces
from ovswap.bench.suites.simulator import with_foresight, with_lru, with_scheduler


def test_in_a_simulated_fleet_parking_shortens_the_waits():
    fleet = traces.zipf(20, 6, 500)
    ours, theirs = with_scheduler(fleet, parking=True), with_lru(fleet)
    assert len(ours) == len(theirs) == len(fleet.trace)
    assert fmean(ours) < fmean(theirs)


@pytest.mark.parametrize(("load_ahead", "share"), [(True, 0.3), (False, 0.85)])
def test_a_cycle_waits_less_than_under_lru_and_more_than_with_foresight(load_ahead, share):
    fleet = traces.cycles(300, "test")
    ours = fmean(with_scheduler(fleet, parking=False, load_ahead=load_ahead))
    assert fmean(with_foresight(fleet)) < ours < share * fmean(with_lru(fleet))


def test_a_model_is_brought_in_before_its_usual_hour():
    fleet = traces.daily_rhythms(1500, "a test")
    ours = with_scheduler(fleet, parking=False)
    assert fmean(ours) < 0.55 * fmean(with_lru(fleet))
