"""Finding and naming datasets, wherever they are."""

import functools
import http.server
import json
import os
import re
import shutil
import ssl
import threading

import pytest
import trustme
from support.cli import run_json
from support.s3 import running_server
from support.sources.aloha import write_aloha
from support.sources.lerobot import write_lerobot
from support.sources.rcs import write_rcs
from support.stores import RangeHandler

import rollmill
from rollmill.errors import ConflictError, CorpusError, SourceError, StorageError, UsageError

convert = functools.partial(rollmill.convert, workers=0)


def names(url):
    return list(rollmill.open(url).datasets)


@pytest.mark.slow
@pytest.mark.parametrize("on_s3", [False, True])
def test_a_prefix_is_searched_and_what_is_broken_is_set_aside(demos, tmp_path, url, request, on_s3):
    for name in ("lab/day10/can.hdf5", "lab/day2/can [1].hdf5", "lab/.trash/old.hdf5"):
        demos(name)
    broken = demos("lab/day3/cut.hdf5")
    broken.write_bytes(broken.read_bytes()[:2000])
    (tmp_path / "lab/README.md").write_text("notes")
    source = tmp_path / "lab"
    if on_s3:
        source = request.getfixturevalue("s3").upload(source, request.getfixturevalue("bucket") + "/lab")

    with pytest.raises(SourceError, match=r"(?s)day3/cut\.hdf5.*--on-error skip"):
        convert(source, url)
    report = convert(source, url, on_error="skip")

    assert names(url) == ["day2/can [1].hdf5", "day10/can.hdf5"]
    assert (report["status"], report["converted"], report["ignored"]) == ("partial", 8, [f"{source}/README.md"])
    assert [each["source"] for each in report["unreadable"]] == [f"{source}/day3/cut.hdf5"]


@pytest.mark.slow
@pytest.mark.parametrize("on_s3", [False, True])
def test_a_glob(demos, tmp_path, url, request, on_s3):
    for name in ("lab/a/low.hdf5", "lab/a/image.hdf5", "lab/b/low.hdf5"):
        demos(name)
    source = tmp_path / "lab"
    if on_s3:
        source = request.getfixturevalue("s3").upload(source, request.getfixturevalue("bucket") + "/lab")

    convert(f"{source}/*/low.hdf5", url)

    assert names(url) == ["a/low.hdf5", "b/low.hdf5"]


@pytest.mark.slow
def test_two_sources_never_share_a_name_by_accident(demos, url):
    can, lift, square = (demos(f"{task}/low.hdf5") for task in ("can", "lift", "square"))
    convert([can, lift, can], url)
    convert(square, url)
    convert(demos("x/square/low.hdf5"), url)

    assert convert([square, lift], url)["converted"] == 0
    assert names(url) == ["can/low.hdf5", "lift/low.hdf5", "low.hdf5", "square/low.hdf5"]
    with pytest.raises(ConflictError, match=r"source: stored .*square.*now .*lift"):
        convert(lift, url, name="low.hdf5")


def test_options_for_one_source_and_a_name_as_prefix(demos, url):
    a, b = demos("a.hdf5"), demos("b.hdf5")
    convert([a, b, {"path": demos("c.hdf5"), "name": "few", "limit": 1}], url, name="lab")

    assert names(url) == ["lab/a.hdf5", "lab/b.hdf5", "few"]
    assert len(rollmill.open(url)) == 9
    with pytest.raises(UsageError, match="limt"):
        convert({"path": a, "limt": 1}, url)


def test_a_destination_inside_the_source_and_a_loop_of_links_are_passed_over(demos, tmp_path):
    demos("lab/a.hdf5")
    (tmp_path / "lab/again").symlink_to(tmp_path / "lab")

    for _ in range(2):
        assert convert(tmp_path / "lab", tmp_path / "lab/corpus")["found"] == 4


def test_arguments_in_the_wrong_order_change_nothing(demos, url):
    convert(source := demos(), url)
    before = source.read_bytes()
    with pytest.raises(CorpusError, match="is a file"):
        convert(url, source)
    assert source.read_bytes() == before


def test_a_missing_bucket_and_wrong_credentials_are_no_missing_source(demos, url, bucket, minio):
    source = minio.upload(demos(), f"{bucket}/demos.hdf5")
    with pytest.raises(StorageError, match="bucket does not exist"):
        convert("s3://no-such-bucket/demos.hdf5", url)
    with pytest.raises(StorageError, match="access was denied"):
        convert(source, url, source_options={"key": "testkey", "secret": "wrong"})


def test_a_public_source_and_a_destination_on_another_server(demos, bucket, minio):
    source = minio.upload(demos(), f"{bucket}/demos.hdf5")
    name = bucket.removeprefix("s3://")
    resources = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
    public = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": resources}
    minio.fs.call_s3(
        "put_bucket_policy", Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [public]})
    )
    no_credentials = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}

    with running_server() as other:
        destination = other.new_bucket()
        options = [f"--storage-option={key}={value}" for key, value in other.options.items()]
        report = run_json("convert", source, destination, "--source-option=anon=true", *options, env=no_credentials)

        assert len(rollmill.open(destination, storage_options=other.options)) == report["converted"] == 4
        assert not any(b"testsecret" in other.fs.cat_file(path) for path in other.fs.find(destination))


@pytest.fixture
def https(tmp_path):
    """Serves `tmp_path/www`. Gives its URL, and an environment that trusts its certificate."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(RangeHandler, directory=tmp_path / "www")
    )
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield f"https://127.0.0.1:{server.server_port}", os.environ | {"SSL_CERT_FILE": str(tmp_path / "authority.pem")}
    server.shutdown()
    server.server_close()


@pytest.mark.slow
def test_a_signed_https_url_converts_and_its_signature_is_not_kept(demos, url, https):
    address, environment = https
    demos("www/my demos.hdf5", picture=16)

    for signature, converted in (("secret-one", 4), ("secret-two", 0)):
        report = run_json("convert", f"{address}/my%20demos.hdf5?sig={signature}", url, env=environment)
        assert (report["converted"], names(url)) == (converted, ["my demos.hdf5"])
        assert signature not in str(report)
    assert rollmill.open(url).datasets["my demos.hdf5"].source == f"{address}/my%20demos.hdf5"


@pytest.mark.slow
def test_a_listed_https_folder_converts_like_the_local_one(tmp_path, url, https):
    import zarr

    address, environment = https
    buffer = zarr.open_group(tmp_path / "www/lab/push t.zarr", mode="w", zarr_format=2)
    buffer.create_array("data/action", shape=(6, 2), dtype="f4", chunks=(4, 2))[:] = 3
    buffer.create_array("meta/episode_ends", shape=(2,), dtype="i8")[:] = [2, 6]

    run_json("convert", f"{address}/lab/", url, env=environment)

    convert(tmp_path / "www/lab", tmp_path / "local")
    assert rollmill.diff(url, tmp_path / "local")["equal"]


def test_a_source_reached_through_a_link_is_not_added_twice(demos, tmp_path, url):
    demos("lab/can.hdf5")
    (tmp_path / "latest").symlink_to("lab")

    assert convert([tmp_path / "latest", tmp_path / "lab"], url)["converted"] == 4
    assert convert(tmp_path / "lab/can.hdf5", url)["already_there"] == len(rollmill.open(url)) == 4


def test_a_moved_source_is_pointed_out(demos, tmp_path, url):
    convert(demos("old/can.hdf5"), url)
    (tmp_path / "old").rename(tmp_path / "new")

    (receipt,) = convert(tmp_path / "new", url, dry_run=True)["datasets"]
    assert "--name can.hdf5 --overwrite" in receipt["warnings"][0]

    convert(tmp_path / "new", url, name="can.hdf5", overwrite=True)
    assert (names(url), len(rollmill.open(url))) == (["can.hdf5"], 4)


def test_a_file_url_may_be_percent_encoded(demos, url):
    assert convert(demos("my démos.hdf5").as_uri(), url)["converted"] == 4


@pytest.mark.parametrize("write", [write_aloha, write_lerobot, write_rcs])
def test_a_dataset_kept_inside_another_is_found(demos, tmp_path, url, write):
    sample = write(tmp_path)
    demos(sample.path / "older/can.hdf5")
    (sample.path / "older/labels.parquet").write_text("no dataset")

    report = convert(sample.path, url)

    assert (report["converted"], report["ignored_files"]) == (len(sample.episodes) + 4, 1)


@pytest.mark.slow
def test_a_dataset_that_lies_among_the_files_of_another_is_found(demos, tmp_path, url):
    sample = write_rcs(tmp_path)
    demos(sample.path / "can.hdf5")

    assert convert(sample.path, url)["converted"] == len(sample.episodes) + 4


def test_upper_case_files_count_and_a_file_beside_its_folder_counts_once(tmp_path, url):
    sample = write_aloha(tmp_path)
    first, second, *_ = sorted(sample.path.glob("*.hdf5"))
    first.rename(first.with_suffix(".HDF5"))

    assert convert([second, sample.path], url)["converted"] == len(sample.episodes)


@pytest.mark.slow
def test_a_near_miss_says_what_to_give(demos, tmp_path, url):
    root = write_lerobot(tmp_path).path
    (tmp_path / "links").mkdir()
    (tmp_path / "links/gone.hdf5").symlink_to("nowhere")
    misses = [
        (root / "meta/info.json", None, f"inside the lerobot dataset {root}"),
        (root / "data", None, f"inside the lerobot dataset {root}"),
        (demos(), "minari", "looks like robomimic"),
        (shutil.make_archive(tmp_path / "packed", "zip", root), None, "Unpack it"),
        (tmp_path / "links", None, "link to a missing file"),
    ]
    for source, format, advice in misses:
        with pytest.raises(SourceError, match=re.escape(advice)):
            convert(source, url, format=format)
