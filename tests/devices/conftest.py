import pytest

from affseg.network import device_search


@pytest.fixture(autouse=True)
def untried_devices():
    """What a trial found of a mocked device must not reach other tests."""
    device_search._try.cache_clear()
    yield
    device_search._try.cache_clear()
