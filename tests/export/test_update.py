"""`export --update`. The contract suite has what holds for every format."""

import itertools

import pytest
from support.episodes import make_episode
from support.export_contract import dying_at, files_of, litter

import rollmill
from rollmill.errors import ConflictError
from rollmill.operators.exports.contents import Contents
from rollmill.operators.storage import Location, local

pytestmark = pytest.mark.slow


def add(url, numbers):
    with rollmill.Writer(url, name="demo", images="video", metadata={"fps": 10}) as writer:
        for number in numbers:
            writer.add(make_episode(number, 3, picture=32), key=number, seed=number, instruction=f"task {number}")


def export(url, place, format="groot", **options):
    return rollmill.export(url, place.url, format=format, workers=0, progress=False, **options)


def versions(place):
    return {file.name: file.version for file in place.files()}


@pytest.fixture
def place(tmp_path):
    return Location.parse(tmp_path / "demo")


@pytest.fixture(autouse=True)
def a_piece_for_each_episode(monkeypatch):
    monkeypatch.setattr(Contents, "cut", lambda contents, *_: [range(n, n + 1) for n in range(len(contents))])


@pytest.mark.parametrize(("format", "files_each"), [("groot", 2), ("lerobot", 2), ("rlds", 1)])
def test_each_night_gives_the_files_of_a_new_export(url, tmp_path, place, format, files_each):
    fresh = Location.parse(tmp_path / "fresh/demo")

    def update():
        report = export(url, place, format, update=True)
        export(url, fresh, format, overwrite=True)
        ours, theirs = files_of(place), files_of(fresh)
        assert ours.keys() == theirs.keys()
        assert [name for name in ours if ours[name] != theirs[name] and "made-from.json" not in name] == []
        return report

    add(url, range(3))
    export(url, place, format)
    before = versions(place)
    with rollmill.Writer(url, name="demo"):
        pass
    assert export(url, place, format, update=True)["up_to_date"]
    assert versions(place) == before

    add(url, [3])
    assert update()["kept_files"] == 3 * files_each
    assert len(versions(place).items() & before.items()) == 3 * files_each

    with rollmill.edit(url) as edit:
        edit.relabel(where="seed = 3", instruction="another task")
    assert update()["kept_files"] == 3 * files_each

    with rollmill.edit(url) as edit:
        edit.delete(where="seed = 1")
    assert update()["kept_files"] == {"groot": 4, "lerobot": 2, "rlds": 3}[format]

    (place / max(place.files(), key=lambda file: (".tfrecord" in file.name, ".mp4" in file.name)).name).write(b"cut")
    assert update()["kept_files"] == 3 * files_each - 1


def test_records_follow_a_renamed_dataset(url, place):
    add(url, range(1))
    export(url, place, "rlds")
    rollmill.rename(url, "demo", "renamed")
    export(url, place, "rlds", update=True)

    assert b"renamed/0" in (place / "1.0.0/demo-train.tfrecord-00000").read()


def test_a_change_to_other_episodes_is_no_change(url, place):
    add(url, range(2))
    export(url, place, where="seed < 2")
    add(url, [2])

    assert export(url, place, where="seed < 2", update=True, dry_run=True)["up_to_date"]
    assert not export(url, place, where="seed < 2", fps=5, update=True)["kept_files"]


def test_a_bucket_keeps_the_files_that_stay(url, bucket):
    place = Location.parse(bucket) / "demo"
    add(url, range(2))
    export(url, place, "rlds")
    add(url, [2])
    copied, copy = [], Location.copy

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Location, "copy", lambda file, target: (copied.append(file.name), copy(file, target)))
        export(url, place, "rlds", update=True)

    assert [name for name in copied if "tfrecord" in name] == ["demo-train.tfrecord-00002"]
    assert (sum("tfrecord" in name for name in versions(place)), litter(place)) == (3, [])


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_step_is_mended_by_the_next_update(url, place, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(local, "exchange", lambda *_: False)
    add(url, range(4))
    states = {}
    for where in ("seed != 1", "seed < 3"):
        export(url, place, "rlds", where=where, overwrite=True)
        states[where] = files_of(place)
    for step in itertools.count(1, 5):
        with dying_at(step) as dead:
            export(url, place, "rlds", where="seed != 1", update=True)
        if can_exchange or (place / "1.0.0/dataset_info.json").exists():
            assert files_of(place) in states.values()
        for where, files in states.items():
            export(url, place, "rlds", where=where, update=True)
            assert (files_of(place), litter(place)) == (files, [])
        if not dead:
            break


def test_what_is_not_this_export_is_not_updated(url, place):
    add(url, range(2))
    export(url, place, "lerobot")
    with pytest.raises(ConflictError, match="was exported as lerobot"):
        export(url, place, update=True)
    (place / "meta/made-from.json").remove()
    with pytest.raises(ConflictError, match=r"another tool.*--overwrite"):
        export(url, place, "lerobot", update=True)

    assert export(url, place, update=True, overwrite=True)["finished"]
