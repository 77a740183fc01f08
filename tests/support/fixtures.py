import pytest

from support import clouds
from support.hub import Hub
from support.proxy import Proxy
from support.s3 import MINIO, running_server


@pytest.fixture(scope="session")
def s3_server():
    with running_server() as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The S3 server, with the AWS variables pointing at it."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture
def bucket(s3):
    """The URL of an empty bucket."""
    return s3.new_bucket()


@pytest.fixture
def minio(s3):
    """For tests of races and credentials, which moto does not get right."""
    if not MINIO:
        pytest.skip("needs MinIO")
    return s3


@pytest.fixture
def proxy(s3, monkeypatch):
    """Routes the product's S3 requests through a counting, faulty proxy."""
    with Proxy(s3) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.options["endpoint_url"])
        yield proxy


@pytest.fixture(scope="session")
def gcs_server():
    with clouds.running_gcs() as server:
        yield server


@pytest.fixture(scope="session")
def azure_server():
    with clouds.running_azure() as server:
        yield server


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the Hugging Face Hub, with HF_ENDPOINT pointing at it and nothing of it remembered."""
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        hub.be_forgotten()
        yield hub
        hub.be_forgotten()


@pytest.fixture
def url(tmp_path):
    """A place on disk for a new corpus."""
    return str(tmp_path / "corpus")


@pytest.fixture(params=["disk", *(pytest.param(kind, marks=pytest.mark.slow) for kind in clouds.HOMES)])
def any_url(request, url):
    """A place for a new corpus, on disk and then in a bucket."""
    return url if request.param == "disk" else clouds.new_bucket(request.param, request) + "/corpus"


@pytest.fixture(scope="module")
def shared_ray():
    """One Ray for a module's tests, which jobs in this process then use unless they say `workers=0`.

    A worker that a busy machine starts late is no straggler here, so it makes no piece run twice.
    """
    from rollmill.pipelines.runtime.ray.session import ray_session
    from rollmill.pipelines.runtime.scheduling import schedule

    with ray_session(None, 2), pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "LEAST_STRAGGLER_SECONDS", 120)
        yield
