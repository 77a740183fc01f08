import pytest
from support.cluster import Cluster


@pytest.fixture(scope="package")
def running_cluster():
    with Cluster(workers=3) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster, monkeypatch):
    """Three worker nodes and a head. Commands that the test starts have its token."""
    for name, value in running_cluster.client_environment.items():
        monkeypatch.setenv(name, value)
    return running_cluster
