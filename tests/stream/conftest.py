import pytest

from tests.support.rig import Rig


@pytest.fixture
def rig(broker, bundle, tmp_path):
    with Rig(broker, tmp_path, bundle) as made:
        yield made


@pytest.fixture(scope="session")
def other_bundle(fast_bundle):
    """Of the other kind of encoder."""
    return fast_bundle
