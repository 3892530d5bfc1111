import pytest

from integration.containers import podman, podman_store  # noqa: F401
from integration.ray_cluster import RayCluster
from integration.viewed_run import viewed_run  # noqa: F401
from integration.viewing import browser, page, show  # noqa: F401


@pytest.fixture(scope="module")
def shared_ray_cluster():
    with RayCluster() as cluster:
        yield cluster


@pytest.fixture
def ray_cluster(shared_ray_cluster, monkeypatch):
    """The nodes "head", "a" and "b", restored before each test. Drivers that the test starts attach to them."""
    shared_ray_cluster.restore()
    for name, value in shared_ray_cluster.environment.items():
        monkeypatch.setenv(name, value)
    return shared_ray_cluster
