"""Credentials, missing packages, and what single stores do in their own way."""

import json
import os
import sys
from importlib.metadata import version

import pytest
from packaging.version import Version
from support.clouds import AzureServer, new_bucket
from support.episodes import write_corpus
from support.proxy import Proxy
from support.s3 import KEY, SECRET
from support.sources.robomimic import write_robomimic
from support.stores import place_in

import rollmill
from rollmill.errors import StorageError, UsageError
from rollmill.operators.storage import Location, handover
from rollmill.pipelines.jobfile import submission

KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def keep_keys_in_a_file(monkeypatch, path):
    path.write_text(f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))


def test_a_public_bucket_needs_no_option_and_a_private_one_asks_for_credentials(minio, monkeypatch):
    public, private = (write_corpus(minio.new_bucket()).url for _ in range(2))
    name = public.removeprefix("s3://")
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    rule["Resource"] = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
    minio.fs.call_s3(
        "put_bucket_policy", Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    )
    for variable in KEYS[:2]:
        monkeypatch.delenv(variable)

    assert len(rollmill.open(public)[0]["action"])
    with pytest.raises(StorageError, match=r"no credentials were found.*AWS_ACCESS_KEY_ID"):
        rollmill.open(private)
    assert len(rollmill.open(public)[0]["action"])


def assert_open_only_for_reading(url, options):
    assert len(rollmill.open(url, storage_options=options)[0]["action"])
    (driver,) = rollmill.doctor(url, storage_options=options)["machines"]
    found = {check["check"]: check for check in driver["checks"]}
    assert found["credentials"]["message"].startswith("no credentials, at 127.0.0.1")
    assert found["create-if-absent"]["outcome"] == "warning"
    with pytest.raises(StorageError, match="no credentials were found"):
        rollmill.delete(url, "true", storage_options=options)


def test_a_public_gcs_bucket_needs_no_credentials(gcs_server, request, monkeypatch):
    with place_in("gcs", request) as place:
        url = write_corpus(f"{place.url}/corpus").url
        # Only a client that knows of no emulator looks for credentials. NO_GCE_CHECK keeps it on this machine.
        assert os.environ["NO_GCE_CHECK"] == "true"
        options = {"endpoint_url": os.environ["STORAGE_EMULATOR_HOST"]}
        monkeypatch.delenv("STORAGE_EMULATOR_HOST")
        refusal = (401, "Anonymous")  # The emulator lets everyone do everything.
        place.proxy.fault = lambda request: refusal if request.method != "GET" else None
        assert_open_only_for_reading(url, options)

        place.proxy.fault = lambda request: refusal
        with pytest.raises(StorageError, match=r"no credentials were found.*gcloud auth"):
            rollmill.open(url, storage_options=options)


def test_a_public_azure_container_needs_no_credentials(azure_server, request, monkeypatch):
    from adlfs import spec

    private = write_corpus(new_bucket("azure", request) + "/corpus").url
    public = write_corpus(azure_server.new_bucket(public_access="container") + "/corpus").url
    # Only a client without a connection string looks for an identity. This keeps it on this machine.
    assert os.environ["AZURE_TOKEN_CREDENTIALS"] == "EnvironmentCredential"
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    connect = spec._create_aio_blob_service_client

    def without_tls(account_url, **settings):
        if not settings.get("credential"):
            account_url = account_url.replace("https:", "http:")
        return connect(account_url=account_url, **settings)

    monkeypatch.setattr(spec, "_create_aio_blob_service_client", without_tls)
    with Proxy(azure_server) as proxy:
        options = {"account_name": "test", "account_host": f"127.0.0.1:{proxy.port}/test"}
        assert_open_only_for_reading(public, options)

        # The emulator's own refusal, and the two of the real service.
        for refusal in (None, (404, "ResourceNotFound"), (409, "PublicAccessNotPermitted")):
            proxy.fault = lambda request, refusal=refusal: refusal
            with pytest.raises(StorageError, match=r"no credentials were found.*az login"):
                rollmill.open(private, storage_options=options)


@pytest.mark.skipif(Version(version("s3fs")) < Version("2026.6"), reason="s3fs drops the session that it is given")
def test_temporary_keys_never_displace_a_nodes_own(minio, bucket, monkeypatch, tmp_path):
    (Location.parse(bucket) / "file").write(b"data")
    for name in KEYS:
        monkeypatch.setenv(name, "lapsed")
    sent = handover.storage_variables()
    assert not sent.keys() & set(KEYS)

    keep_keys_in_a_file(monkeypatch, tmp_path / "credentials")
    assert (Location.parse(bucket) / "file").read() == b"data"  # The driver goes on with its machine's own.
    for name in KEYS:
        monkeypatch.delenv(name)
    for name, value in handover.taking_over(sent).items():
        if value is None:
            monkeypatch.delenv(name, raising=False)
        else:
            monkeypatch.setenv(name, value)
    assert (Location.parse(bucket) / "file").read() == b"data"

    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")
    with pytest.raises(StorageError, match="access was denied"):  # A node with nothing else uses them.
        (Location.parse(bucket, {"default_block_size": 2**23}) / "file").read()


def test_submitted_keys_are_never_paired_with_the_heads_session_token(monkeypatch, tmp_path):
    for name in KEYS:
        monkeypatch.setenv(name, "the head's")
    sent = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}
    job = {"steps": [], "time_limit": None, "dry_run": False}
    (tmp_path / "submitted").write_text(json.dumps({"job": job, "variables": sent}))
    submission.unpack(tmp_path / "submitted")
    assert [os.environ.get(name) for name in KEYS] == ["key", "secret", None]


def test_workers_get_the_endpoint_of_every_store():
    sent = handover.storage_variables()
    for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "AZURE_STORAGE_CONNECTION_STRING", "HF_ENDPOINT"):
        assert sent[name] == os.environ[name]


def test_expired_keys_are_read_again_and_then_explained(bucket, proxy, monkeypatch, tmp_path):
    file = Location.parse(f"{bucket}/file")
    file.write(b"data")
    proxy.fail((400, "ExpiredToken"), "GET", "file")
    assert file.read(0, 4) == b"data"
    proxy.fail((400, "ExpiredToken"), "GET", "file", times=9)
    with pytest.raises(StorageError, match="temporary keys have expired"):
        file.read(0, 4)


def test_archived_and_empty_objects_are_skipped_alone(bucket, proxy, tmp_path, url):
    demos = write_robomimic(tmp_path).path
    for name in ("cold", "warm"):
        proxy.upload(demos, f"{bucket}/{name}.hdf5")
    Location.parse(f"{bucket}/empty.hdf5").write(b"")
    proxy.fail((403, "InvalidObjectState"), "GET", "cold.hdf5", times=99)

    report = rollmill.convert(bucket, url, on_error="skip", workers=0, progress=False)

    assert [dataset["name"] for dataset in report["datasets"]] == ["warm.hdf5"]
    cold, empty = (each["reason"] for each in report["unreadable"])
    assert "it is archived. Restore it" in cold
    assert "is empty" in empty


def test_an_express_bucket_is_never_listed_from_a_name(s3, proxy):
    assert Location.parse("s3://lab--use1-az4--x-s3/corpus/manifest").files_after("0000000001.json", 10) is None
    assert proxy.requests == []


def test_azure_addresses_keep_their_container_and_account(azure_server, request, monkeypatch):
    monday, tuesday = (new_bucket("azure", request).removeprefix("az://") for _ in range(2))
    corpus = write_corpus(f"abfss://{monday}@test.dfs.core.windows.net/corpus")
    assert monday in corpus.url
    assert len(rollmill.open(f"az://{monday}/corpus")) == len(corpus)
    assert not Location.parse(f"abfs://{tuesday}@test.dfs.core.windows.net/corpus").exists()
    with pytest.raises(UsageError, match="names the Azure account 'other'"):
        rollmill.open(f"abfs://{monday}@other.dfs.core.windows.net/corpus")
    wrong = AzureServer(azure_server.port).environment["AZURE_STORAGE_CONNECTION_STRING"].replace("dGVz", "AAAA")
    with pytest.raises(StorageError, match="access was denied"):
        rollmill.open(f"az://{monday}/corpus", storage_options={"connection_string": wrong})


@pytest.mark.parametrize(
    ("place", "package", "extra"),
    [("gs://a/b", "gcsfs", "gs"), ("az://a/b", "adlfs", "azure"), ("hf://datasets/a/b", "huggingface_hub", "hub")],
)
def test_a_missing_package_is_named_before_any_work(place, package, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UsageError, match=rf"pip install 'rollmill\[{extra}\]'"):
        rollmill.convert([tmp_path, place], tmp_path / "corpus")
    assert list(tmp_path.iterdir()) == []
