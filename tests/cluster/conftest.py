import os

import pytest
from support.cluster import Cluster
from support.proxy import Proxy

from . import hosts

ON_HOSTS = bool(os.environ.get("ROLLMILL_FAULT_HOSTS"))


@pytest.fixture(scope="session", autouse=ON_HOSTS)  # Before any server starts.
def network():
    hosts.make_network()


@pytest.fixture(scope="package")
def running_cluster():
    with (hosts.Hosts if ON_HOSTS else Cluster)(workers=3) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster, monkeypatch):
    """Three worker nodes and a head. Commands that the test starts have its token."""
    for name, value in running_cluster.client_environment.items():
        monkeypatch.setenv(name, value)
    return running_cluster


@pytest.fixture
def cluster_proxy(cluster, s3, monkeypatch):
    """Like `proxy`, at an address that every node can reach."""
    with Proxy(s3, cluster.host) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{cluster.host}:{proxy.port}")
        yield proxy
