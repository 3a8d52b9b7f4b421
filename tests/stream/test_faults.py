import pytest

from tests.faults import FAULTS, PRELUDES, traffic
from tests.rig import reports


@pytest.mark.parametrize("fault", FAULTS)
def test_none_lost_and_none_duplicated(fault, rig, other_bundle):
    sent, rig.spare_bundle = reports(5000), other_bundle
    rig.start_all(**PRELUDES)
    with traffic(rig, sent, rate=80):
        FAULTS[fault](rig)
    rig.assert_exactly_once(sent)
    assert rig.read("dead_letters") == []
    assert len(set(rig.parquet()["bundle"].to_pylist())) == 1 + (fault == "the bundle is swapped")
