import pytest

from tests.support import tiny
from tests.support.rig import Rig


@pytest.fixture
def rig(broker, bundle, tmp_path):
    with Rig(broker, tmp_path, bundle) as made:
        yield made


@pytest.fixture(scope="session")
def other_bundle(encoder):
    return tiny.write_bundle(encoder.parent / "other", encoder, rows=1000, seed=2)
