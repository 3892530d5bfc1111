import psutil
import pytest


@pytest.fixture(autouse=True)
def no_worker_outlives_its_run():
    # Other tests' tools and rewards keep helper processes for as long as this one lives.
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before
