import pytest

from tests.support.faults import FAULTS, PRELUDES, traffic
from tests.support.rig import reports

REPORTS = reports(15_000)


@pytest.mark.parametrize("fault", FAULTS)
def test_none_lost_and_none_duplicated(fault, rig, other_bundle):
    rig.spare_bundle = other_bundle
    rig.start_all(**PRELUDES)
    with traffic(rig, REPORTS, rate=80) as sent:
        FAULTS[fault](rig)
    rig.assert_exactly_once(sent)
    assert rig.read("dead_letters") == []
    assert len(set(rig.parquet()["bundle"].to_pylist())) == 1 + (fault == "the bundle is swapped")
