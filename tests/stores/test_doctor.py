"""`doctor` names what is wrong with a machine or a store, and leaves the store as it was."""

import time
from importlib import metadata

import pytest
from support import cli
from support.episodes import write_corpus
from support.s3 import SECRET

import rollmill
from rollmill.operators.storage import Location
from rollmill.operators.storage.stores.s3 import S3Store

pytestmark = pytest.mark.slow


def checks(url=None, **options):
    report = rollmill.doctor(url, **options)
    (driver,) = report["machines"]
    found = {check["check"]: check for check in driver["checks"]}
    assert (report["status"] == "fault") == any(check["outcome"] == "fault" for check in found.values())
    return found


def faults(found):
    return {name: check["message"] for name, check in found.items() if check["outcome"] == "fault"}


def test_a_sound_store_passes_and_keeps_no_trace(any_url):
    found = checks(any_url)

    assert faults(found) == {}
    assert {"versions", "extras", "credentials", "create-if-absent", "store's clock", "latency"} <= found.keys()
    assert found["read throughput"]["value"] > 0 < found["write throughput"]["value"]
    assert not Location.parse(any_url).exists()


def test_a_source_is_only_read_and_its_distance_is_measured(bucket, proxy):
    Location.parse(f"{bucket}/uploads/demo.hdf5").write(b"data")
    proxy.requests.clear()
    proxy.latency = 0.1

    found = checks(f"{bucket}/uploads/*.hdf5")

    assert {request.method for request in proxy.requests} <= {"GET", "HEAD"}
    assert found["latency"]["value"] >= 0.1
    assert "Run nearer" in found["latency"]["message"]


def test_a_store_that_ignores_the_condition_is_a_fault(bucket, monkeypatch):
    put = S3Store.put
    monkeypatch.setattr(S3Store, "put", lambda *arguments, exclusive: put(*arguments, exclusive=False))

    assert "8 of 8 rival writers" in faults(checks(f"{bucket}/corpus"))["create-if-absent"]


@pytest.mark.parametrize(("method", "check"), [("PUT", "create-if-absent"), ("DELETE", "removal")])
def test_a_corpus_with_fewer_rights_gets_a_warning(bucket, proxy, method, check):
    write_corpus(f"{bucket}/corpus")
    proxy.fail((403, "AccessDenied"), method, "/corpus/", times=100)

    found = checks(f"{bucket}/corpus@1")

    assert (faults(found), found[check]["outcome"]) == ({}, "warning")


def test_wrong_keys_are_a_fault_and_are_not_shown(minio, bucket):
    result = cli.run(
        "doctor", f"{bucket}/corpus", "--storage-option", "key=a", "--storage-option", "secret=not-it", status=1
    )

    assert "access was denied" in result.stdout
    assert "1 machine: 1 fault" in result.stdout
    assert not any(secret in result.stdout for secret in ("not-it", SECRET))


def test_a_clock_that_is_off_is_named(url, monkeypatch):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() - 1230)

    assert "behind the store's" in faults(checks(url))["store's clock"]


def test_an_old_package_and_a_missing_extra_are_named(monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: {"pyarrow": "9.0", "gcsfs": None}.get(name, version(name)))

    found = checks()

    assert "(found 9.0)" in faults(found)["versions"]
    assert "gs" in found["extras"]["message"].partition("not installed: ")[2].split(", ")


def test_a_cluster_that_is_not_there_is_a_fault():
    assert "nothing answers there" in faults(checks(address="127.0.0.1:9"))["cluster"]


def test_the_hub_is_only_read(hub):
    hub.push("lab/arm", {"meta/info.json": b"{}"})

    found = checks("hf://datasets/lab/arm")

    assert faults(found) == {}
    assert found["latency"]["value"] > 0
    assert len(hub.of_kind("file")) >= 5  # Each look is a request, though the file is small enough to keep.
    assert "hf auth login" in found["credentials"]["message"]
    assert list(faults(checks("hf://datasets/lab/absent"))) == ["access"]
    assert "no branch, tag or commit 'v9'" in faults(checks("hf://datasets/lab/arm@v9"))["access"]
