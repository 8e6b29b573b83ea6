import json

import pytest
from support.models import CACHE, run_ovswap
from support.server import needs_parking

pytestmark = [pytest.mark.long, pytest.mark.starts_first]


@needs_parking
def test_a_short_soak():
    result = run_ovswap(
        CACHE, "soak", "--switches", "100", "--pause", "0.3", "--seed", "1", "--json"
    )
    report = json.loads(result.stdout or "null")
    assert report, result.stderr
    assert "% done" in result.stderr
    # Growth is the long run's business: over a short one, caches are still filling.
    faults = [each for each in report["figures"] if not each["measure"].startswith("Growth")]
    assert [each["measure"] for each in faults if not each["met"]] == [], report["problems"]
    assert report["outcomes"]["correct"] > 100 and len(report["faults"]) > 1
    assert report["outcomes"]["checked chat replies"] >= 400
    assert report["outcomes"]["bursts just after a load"]
