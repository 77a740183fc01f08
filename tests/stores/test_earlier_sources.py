"""Corpora of the first release, which recorded a Hub source with its revision, an Azure one without its container."""

import pytest
from support.clouds import new_bucket
from support.converting import convert
from support.hub import read_folder
from support.sources.robomimic import write_robomimic

import rollmill
from rollmill.errors import ConflictError
from rollmill.operators.sources.discovery import FoundDataset
from rollmill.operators.storage import Location

ACCOUNT = "test.dfs.core.windows.net"


def convert_as_the_first_release(source, url, record, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FoundDataset, "address", record)
        convert(source, url, **options)


def outcome(source, url, **options):
    report = convert(source, url, **options)
    return report["already_there"], report["converted"], list(rollmill.open(url).datasets)


def demos(folder, **settings):
    folder.mkdir()
    return write_robomimic(folder, **settings).path


@pytest.mark.parametrize(("revision", "name"), [("v1", None), ("refs/pr/1", "mine"), ("refs%2Fpr%2F1", None)])
def test_a_source_with_a_revision_continues_its_dataset(hub, tmp_path, url, revision, name):
    files = read_folder(demos(tmp_path / "demos"))
    for branch in ("main", "v1", "refs/pr/1"):
        hub.push("lab/arm", files, branch)
    source = f"hf://datasets/lab/arm@{revision}/can.hdf5"
    convert_as_the_first_release(source, url, source, limit=2, name=name)

    assert outcome(source, url, name=name) == (2, 1, [name or "can.hdf5"])
    assert outcome(source, url, name=name) == (3, 0, [name or "can.hdf5"])
    assert outcome("hf://datasets/lab/arm", url)[:2] == (0, 3)  # As in that release, it is another source.
    assert outcome(source, url, name=name)[:2] == (3, 0)


@pytest.mark.parametrize("name", [None, "lab"])
def test_two_revisions_in_one_command_stay_two_datasets(hub, tmp_path, url, name):
    hub.push("lab/arm", read_folder(demos(tmp_path / "old", demos=(1,))), "v1")
    hub.push("lab/arm", read_folder(demos(tmp_path / "new", demos=(2, 3))))
    sources = ["hf://datasets/lab/arm@v1", "hf://datasets/lab/arm"]
    names = ["/".join(filter(None, (name, each))) for each in ("can.hdf5@v1", "can.hdf5")]

    assert outcome(sources, url, name=name) == (0, 3, names)
    assert outcome(sources, url, name=name) == (3, 0, names)


@pytest.mark.parametrize("record", [ACCOUNT, "{container}"], ids=["a path", "a pattern"])
def test_an_azure_source_continues_its_dataset_and_another_container_does_not(
    azure_server, request, tmp_path, url, record
):
    containers = [new_bucket("azure", request).removeprefix("az://") for _ in range(2)]
    monday, tuesday = (f"abfs://{container}@{ACCOUNT}/can.hdf5" for container in containers)
    for source in (monday, tuesday):
        Location.parse(source).upload(demos(tmp_path / source[7:24]))
    convert_as_the_first_release(monday, url, f"abfs://{record.format(container=containers[0])}/can.hdf5", limit=2)

    if record == ACCOUNT:
        with pytest.raises(ConflictError, match=r"did not record the whole address.*--name can.hdf5 --overwrite"):
            convert(tuesday, url)
    assert outcome(monday, url, limit=2) == (2, 0, ["can.hdf5"])
    Location.parse(monday).upload(demos(tmp_path / "longer", demos=(1, 2, 10, 11)))
    assert outcome(monday, url) == (2, 2, ["can.hdf5"])
    assert outcome(tuesday, url)[:2] == (0, 3)
    assert len(rollmill.open(url)) == 7
    assert rollmill.verify(url, against_sources=True, workers=0)["ok"]
