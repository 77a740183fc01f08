"""Converting from the Hugging Face Hub and publishing to it, with the real client and a stand-in that counts."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest
from support.hub import TOKEN, read_folder
from support.sources.lerobot import write_lerobot
from support.sources.preference import write_preference
from support.sources.rlds import write_rlds
from support.sources.robomimic import write_robomimic

import rollmill
from rollmill.errors import ConflictError, SourceError, StorageError, UsageError
from rollmill.operators.storage import Location, failures, handover, waits
from rollmill.operators.storage.stores import hub as hub_store
from rollmill.operators.storage.stores import hub_limits

pytestmark = pytest.mark.slow

ARM = "hf://datasets/lab/arm"
EPISODES = 12
CARD = {"README.md": b"---\nlicense: cc-by-4.0\n---\n# Arm\n"}


def convert(source, url, **options):
    return rollmill.convert(source, url, **{"workers": 0, "progress": False} | options)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A one-camera v2.1 dataset, and its corpus as made from the disk."""
    folder = tmp_path_factory.mktemp("lerobot")
    write_lerobot(folder, "v2.1", [6 + number % 3 for number in range(EPISODES)])
    convert(folder / "arm", folder / "corpus")
    return folder


@pytest.fixture
def files(made):
    return read_folder(made / "arm") | CARD


def assert_whole(url, made):
    assert rollmill.diff(url, made / "corpus", workers=0, progress=False)["status"] == "done"


def data_files(hub):
    return sorted(request.path.rpartition("/")[2] for request in hub.of_kind("cdn") if request.method == "GET")


def assert_frugal(hub, files):
    assert hub.downloaded <= 1.1 * sum(map(len, files.values()))
    assert len(hub.of_kind("file")) <= 2.5 * EPISODES
    assert len(hub.of_kind("api")) == 4  # The commit, and three pages of its listing.


@pytest.mark.parametrize("small", [2**20, 0], ids=["small files", "larger files"])
def test_each_file_is_fetched_once_and_a_rerun_fetches_no_data(hub, files, made, url, monkeypatch, small):
    monkeypatch.setattr(hub_store, "_SMALL_BYTES", small)
    commit = hub.push("lab/arm", files)
    (receipt,) = convert(ARM, url)["datasets"]

    assert [receipt[key] for key in ("name", "source", "revision", "licence")] == ["arm", ARM, commit, "cc-by-4.0"]
    assert_frugal(hub, files)
    assert_whole(url, made)
    hub.be_forgotten()
    assert convert(ARM, url)["already_there"] == EPISODES
    assert data_files(hub) == []


@pytest.mark.parametrize("write", [write_lerobot, write_robomimic, write_preference])
def test_files_that_episodes_share_are_fetched_once_too(hub, write, tmp_path, url, monkeypatch):
    monkeypatch.setattr(hub_store, "_SMALL_BYTES", 0)
    written = write(tmp_path)
    files = read_folder(written.path)
    hub.push("lab/arm", files)
    converted = convert(ARM, url)["converted"]

    assert hub.downloaded <= 1.1 * sum(map(len, files.values()))
    convert(written.path, tmp_path / "reference", name=next(iter(rollmill.open(url).datasets)))
    assert rollmill.diff(url, tmp_path / "reference", workers=0, progress=False)["status"] == "done"
    hub.be_forgotten()
    assert convert(ARM, url)["already_there"] == converted
    assert hub.of_kind("file") == []


def test_workers_list_nothing_and_use_the_drivers_login(hub, files, made, url, shared_ray, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.push("lab/arm", files, private=True)
    assert convert(ARM, url, workers=2, task_size="600KB")["datasets"][0]["tasks"] > 2
    assert_frugal(hub, files)
    assert_whole(url, made)
    assert {request.token for request in hub.of_kind("cdn")} == {None}


def test_workers_do_not_fetch_again_what_planning_has_read(hub, tmp_path, url, shared_ray, monkeypatch):
    noise = np.random.default_rng(0)
    monkeypatch.setattr("support.sources.rlds.frames", lambda _, *shape: noise.integers(0, 255, (*shape, 3), np.uint8))
    files = read_folder(write_rlds(tmp_path, [("train", 3)], steps=16, picture=(160, 160)).path)
    assert max(map(len, files.values())) > hub_store._SMALL_BYTES
    hub.push("lab/arm", files)

    assert convert(ARM, url, workers=2)["converted"] == 3
    assert hub.downloaded <= 1.1 * sum(map(len, files.values()))


def test_a_push_in_mid_run_waits_for_the_next_run_which_converts_only_what_changed(hub, files, made, url):
    first = hub.push("lab/arm", files)
    videos = sorted(path for path in files if path.startswith("videos/"))
    later = files | {videos[7]: files[videos[1]]}

    def push(request):
        if request.kind == "cdn" and len(hub.repos["lab/arm"].commits) == 1:
            hub.push("lab/arm", later)

    hub.fault = push
    assert convert(ARM, url)["datasets"][0]["revision"] == first != hub.repos["lab/arm"].refs["main"]
    assert_whole(url, made)
    hub.be_forgotten()
    assert rollmill.verify(url, against_sources=True, workers=0, progress=False)["ok"]  # Against that commit.

    hub.be_forgotten()
    report = convert(ARM, url)
    assert (report["already_there"], report["replaced"]) == (EPISODES - 1, 1)
    assert report["datasets"][0]["revision"] == hub.repos["lab/arm"].refs["main"]
    assert len(data_files(hub)) == 2
    corpus = rollmill.open(url)
    np.testing.assert_array_equal(corpus[7]["observation/images/top"], corpus[1]["observation/images/top"])


def test_bursts_of_refusals_are_ridden_out(hub, files, made, url, monkeypatch):
    monkeypatch.setattr(failures, "pauses", lambda: itertools.repeat(0.001))
    hub.push("lab/arm", files)
    turns = itertools.cycle([429, 429, 429, None, None, None, 503, 503, "lose", None, None, None, None])
    hub.fault = lambda request: next(turns)
    assert convert(ARM, url)["converted"] == EPISODES
    assert {429, 503} <= {request.status for request in hub.requests}
    assert_whole(url, made)


def test_the_published_limit_is_kept_and_the_wait_is_shown(hub, files, made, url, capsys, monkeypatch):
    monkeypatch.setattr(failures, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(hub_limits, "time", hub)
    monkeypatch.setattr(waits, "_until", 0.0)  # So that later tests hear nothing of this wait.
    hub.push("lab/arm", files)
    hub.quota = (100, 300)
    for _ in range(93):  # Other workers.
        hub.spend()
    assert convert(ARM, url, progress=True, limit=4)["converted"] == 4
    assert 429 not in {request.status for request in hub.requests}
    assert "for the Hub's rate limit" in capsys.readouterr().err


def test_every_way_to_name_a_dataset(hub, files, tmp_path):
    nested = {f"sets/{path}": data for path, data in files.items()} | CARD
    main, proposed = hub.push("lab/arm", files), hub.push("lab/arm", nested, "refs/pr/1")
    other = hub.push("lab/arm2", files)
    hub.push("lab/hand", files)
    for source, expected in {
        f"{ARM}@{main}": [("arm", main)],
        f"{ARM}@refs/pr/1": [("sets", proposed)],
        "https://huggingface.co/datasets/lab/arm?library=datasets": [("arm", main)],
        "https://huggingface.co/datasets/lab/arm/tree/refs%2Fpr%2F1/sets": [("sets", proposed)],
        "hf://datasets/lab/ar*": [("arm", main), ("arm2", other)],
        "hf://datasets/lab/*@refs/pr/1/s*": [("arm/sets", proposed)],
    }.items():
        hub.be_forgotten()
        receipts = convert(source, tmp_path / "corpus", dry_run=True)["datasets"]
        assert [(each["name"], each["revision"]) for each in receipts] == expected, source
        assert {each["licence"] for each in receipts} == {"cc-by-4.0"}


def test_what_cannot_be_read_is_explained(hub, files, url):
    hub.push("lab/arm", files)
    hub.push("lab/secret", files, private=True)
    hub.push("lab/gated", files | {"meta/info.json": files["meta/info.json"] + b" "}, gated=True)
    for source, kind, message in [
        (f"{ARM}@v9", SourceError, "no branch, tag or commit 'v9'"),
        (f"{ARM}/nope/deeper", SourceError, "nothing is there"),
        ("hf://datasets/lab/secret", SourceError, "no such repository, or it is private.*hf auth login"),
        ("hf://lab/arm", SourceError, "a dataset would be hf://datasets/lab/arm"),
        ("hf://datasets/lab/gated", SourceError, "gated. Accept the terms"),
        ("hf://datasets/lab", UsageError, r"hf://datasets/lab/\*"),
        (f"{ARM}@", UsageError, "Expected hf://datasets/OWNER/NAME"),
        ("hf://datasets/*/arm", UsageError, "Expected hf://datasets/OWNER/NAME"),
    ]:
        with pytest.raises(kind, match=message):
            convert(source, url)
    with pytest.raises(SourceError, match="no branch, tag or commit"):
        convert(ARM, url, source_options={"revision": 2})  # As the command line gives it.
    report = convert("hf://datasets/lab/*", url, on_error="skip", limit=1)
    assert (report["converted"], len(report["unreadable"])) == (1, 1)


def test_a_corpus_to_write_to_is_refused_before_any_request(hub, made):
    place = "hf://datasets/me/none"
    for write in (
        lambda: convert(made / "arm", place),
        lambda: rollmill.collect("CartPole-v1", place, episodes=1, workers=0, progress=False),
        lambda: rollmill.Writer(place, name="arm"),
    ):
        with pytest.raises(StorageError, match="Hub cannot hold a corpus that is written to"):
            write()
    assert hub.requests == []


def test_a_logins_token_goes_only_to_its_own_endpoint(hub, request, monkeypatch):
    file = Path(os.environ["HF_HOME"], "token")
    file.parent.mkdir(exist_ok=True)
    file.write_text(TOKEN)
    request.addfinalizer(file.unlink)
    hub.push("lab/arm", CARD, private=True)

    assert "HF_TOKEN" not in handover.storage_variables("s3://lab/corpus")
    sent = handover.storage_variables(ARM)
    assert (sent["HF_TOKEN"], sent["HF_ENDPOINT"]) == (TOKEN, hub.endpoint)
    assert Location.parse(f"{ARM}/README.md").read() == CARD["README.md"]

    hub.be_forgotten()
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")
    assert not Location.parse(ARM, {"endpoint": hub.endpoint}).exists()
    for name, value in handover.taking_over({"HF_ENDPOINT": hub.endpoint}).items():  # As on a node with that login.
        monkeypatch.setenv(name, value or "")
    assert not Location.parse(ARM).exists()
    assert {request.token for request in hub.requests} == {None}


def test_an_export_is_one_commit_with_a_card(hub, files, url, tmp_path, monkeypatch, capsys):
    hub.push("lab/arm", files)
    convert(ARM, url, limit=3)
    place = "hf://datasets/me/mine"

    def export(**options):
        return rollmill.export(url, place, format="lerobot-v2.1", workers=0, progress=False, **options)

    with pytest.raises(StorageError, match="hf auth login"):
        export()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert export(dry_run=True)["destination"] == place
    assert "me/mine" not in hub.repos
    turns = iter(["lose"])
    hub.fault = lambda request: next(turns, None) if "/commit/" in request.path else None
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    report = export()

    assert "%|" not in capsys.readouterr().err  # The client's own bars.
    assert not pytest.importorskip("huggingface_hub.utils").are_progress_bars_disabled()
    repo = hub.repos["me/mine"]
    assert (len(repo.commits), repo.private) == (2, True)
    assert report["revision"] == repo.refs["main"] == repo.refs["v2.1"]
    card = repo.files["README.md"].decode()
    assert "license: cc-by-4.0" in card
    assert f"| arm | {ARM} | {hub.repos['lab/arm'].refs['main']} | cc-by-4.0 | 3 | 21 |" in card
    convert(place, tmp_path / "back")
    for ours, theirs in zip(rollmill.open(url), rollmill.open(tmp_path / "back"), strict=True):
        np.testing.assert_array_equal(ours["action"], theirs["action"])

    with pytest.raises(ConflictError, match="--overwrite"):
        export()
    hub.push("me/mine", repo.files | {"README.md": b"Mine.", "notes.txt": b"Too."})
    assert export(overwrite=True, where="num_steps = 6")["revision"] == repo.refs["v2.1"]
    assert (repo.files["README.md"], repo.files["notes.txt"]) == (b"Mine.", b"Too.")
    assert sum(path.endswith(".mp4") for path in repo.files) == 1


@pytest.mark.parametrize(
    ("format", "place"),
    [("lerobot-v2.1", "me/mine"), ("robomimic", "me/mine/demos.hdf5"), ("replay-buffer", "me/mine")],
)
def test_an_update_commits_only_when_the_corpus_has_changed(hub, made, url, monkeypatch, format, place):
    monkeypatch.setenv("HF_TOKEN", TOKEN)

    def update():
        hub.be_forgotten()
        options = {"format": format, "update": True, "workers": 0, "progress": False}
        return rollmill.export(url, f"hf://datasets/{place}", **options)["up_to_date"], len(
            hub.repos["me/mine"].commits
        )

    convert(made / "arm", url, limit=2)
    assert [update(), update()] == [(False, 2), (True, 2)]
    rollmill.delete(url, "num_steps = 6")
    assert [update(), update()] == [(False, 3), (True, 3)]
    assert convert(f"hf://datasets/{place}", url, name="back")["found"] == 1


@pytest.mark.parametrize("refused", ["DELETE", "POST"])
def test_an_update_moves_the_tag_that_a_failed_run_left_behind(hub, made, url, monkeypatch, refused):
    monkeypatch.setenv("HF_TOKEN", TOKEN)

    def update(**options):
        options |= {"format": "lerobot-v2.1", "update": True, "workers": 0, "progress": False}
        return rollmill.export(url, "hf://datasets/me/mine", **options)

    convert(made / "arm", url, limit=2)
    update()
    refs = hub.repos["me/mine"].refs
    rollmill.delete(url, "num_steps = 6")
    hub.fault = lambda request: 403 if request.method == refused and "/tag/" in request.path else None
    with pytest.raises(StorageError, match="Cannot tag"):
        update()
    hub.fault = lambda request: None
    update(dry_run=True)
    assert refs.get("v2.1") != refs["main"]

    assert update()["up_to_date"]
    assert refs["v2.1"] == refs["main"]
    hub.requests.clear()
    update()
    assert not any("/tag/" in request.path for request in hub.requests)
