import http.client
import json
import shutil
import signal
import time
from urllib.parse import urlsplit

import imagecodecs
import numpy as np
import pytest
from support import cli
from support.footage import red_at, write_filmed

import rollmill
import rollmill.pipelines.lint
from rollmill.errors import NotFoundError, UsageError
from rollmill.operators.corpus.commits.chain import Chain
from rollmill.operators.corpus.index.history import store_for_writing

JSON = {"Content-Type": "application/json"}
EDITS = {
    "/api/delete": {"id": "lab/e0"},
    "/api/success": {"id": "lab/e0", "success": True},
    "/api/vote": {"a": "lab/e0", "b": "lab/e1", "winner": "a"},
    "/api/instruction": {"id": "lab/e0", "instruction": "lift"},
    "/api/trim": {"id": "lab/e0", "start": 1, "stop": 9},
    "/api/split": {"id": "lab/e0", "spans": [[0, 9], [9, 40]]},
}


def ask(address, path, body=None, headers=JSON):
    connection = http.client.HTTPConnection(urlsplit(address).netloc)
    connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
    reply = connection.getresponse()
    content = reply.read()
    connection.close()
    return reply.status, json.loads(content) if reply.headers["Content-Type"] == "application/json" else content


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    return write_filmed(tmp_path_factory.mktemp("server") / "corpus")


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_without_edit_the_server_changes_nothing(serve, filmed):
    address, before = serve(filmed), files(filmed)
    for path, body in EDITS.items():
        assert ask(address, path, body) == (403, {"error": "This viewer changes nothing. Start it again with --edit."})
    for path in ("/api/overview", "/api/episodes", "/api/frames?id=lab/e0&column=observation/depth&start=0"):
        assert ask(address, path)[0] == 200
    assert files(filmed) == before


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "elsewhere.example"},
        {"Host": "127.0.0.1.example:80", "Origin": "http://127.0.0.1.example:80"},
        {"Origin": "https://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_other_web_pages_can_neither_read_nor_write(serve, filmed, headers):
    address = serve(filmed, edit=True)
    assert ask(address, "/api/episodes", headers=headers)[0] == 403
    assert ask(address, "/api/delete", EDITS["/api/delete"], JSON | headers)[0] == 403
    assert len(rollmill.open(filmed)) == 3


def test_a_link_or_a_tunnel_opens_the_page_but_a_form_cannot_post(serve, filmed):
    address = serve(filmed, edit=True)
    assert ask(address, "/episodes", headers={"Sec-Fetch-Site": "cross-site"})[0] == 200
    assert ask(address, "/api/corpus", headers={"Host": "localhost:9", "Origin": "http://localhost:9"})[0] == 200
    assert ask(address, "/api/delete", EDITS["/api/delete"], {"Content-Type": "text/plain"})[0] == 403


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/static/../server.py", None, 404),
        ("/api/delete?id=lab/e0", None, 404),
        ("/api/episode?id=lab/nope", None, 404),
        ("/api/episodes?page=x", None, 400),
        ("/api/episodes?sort=shard", None, 400),
        ("/api/series?id=lab/e0&column=nope", None, 404),
        ("/api/frames?id=lab/e0&column=action&start=0", None, 404),
        ("/api/delete", {"id": ["lab/e0"]}, 400),
        ("/api/success", {"id": "lab/e0"}, 400),
        ("/api/vote", {"a": "lab/e0", "b": "lab/e0", "winner": "a"}, 400),
        ("/api/vote", [1], 400),
        ("/api/trim", {"id": "lab/e0", "start": 1, "stop": 41}, 400),
        ("/api/split", {"id": "lab/e0", "spans": [[0, "x"]]}, 400),
        ("/api/delete", {"id": "lab/e0", "seen": "x"}, 400),
        ("/api/vote", {"a": "lab/e0", "b": "lab/e1", "winner": "a", "seen": ["x", "y"]}, 409),
    ],
)
def test_a_wrong_request_gets_a_message(serve, filmed, path, body, status):
    version = rollmill.open(filmed).version
    found, reply = ask(serve(filmed, edit=True), path, body)
    assert (found, list(reply)) == (status, ["error"])
    assert rollmill.open(filmed).version == version


@pytest.mark.slow
def test_frames_of_video_come_by_number_from_disk_and_s3(serve, any_url):
    address = serve(write_filmed(any_url, images="video"))
    _, data = ask(address, "/api/frames?id=lab/e2&column=observation/front&start=37&count=16")
    reds = []
    while data:
        size = int.from_bytes(data[:4], "little")
        reds.append(imagecodecs.png_decode(data[4 : 4 + size])[5, 5, 0])
        data = data[4 + size :]
    assert reds == rollmill.open(any_url)[2].read("observation/front", 37)[:, 5, 5, 0].tolist()
    assert reds == pytest.approx([red_at(step) for step in range(37, 41)], abs=4)


def test_a_long_plot_is_thinned_but_keeps_its_peaks_and_exact_values(serve, url):
    action = np.arange(100_000.0)
    action[54_321] = -7
    with rollmill.Writer(url, name="long") as writer:
        writer.add({"action": action}, key="e")
    address = serve(url)
    (line,) = ask(address, "/api/series?id=long/e&column=action")[1]["lines"]
    assert (len(line), min(line), max(line)) == (2000, -7, 99_999)
    assert ask(address, "/api/series?id=long/e&column=action&row=777")[1]["lines"] == [[777]]


def test_the_viewer_follows_new_commits_unless_it_shows_a_snapshot(serve, url):
    snapshot = f"{url}@{rollmill.open(write_filmed(url)).version}"
    following, pinned = serve(url), serve(snapshot)
    rollmill.delete(url, ids="lab/e1")
    assert [ask(address, "/api/episodes")[1]["total"] for address in (following, pinned)] == [2, 3]
    with pytest.raises(UsageError, match="names a snapshot"):
        serve(snapshot, edit=True)
    with pytest.raises(NotFoundError, match="no corpus"):
        serve(url + "-missing")


@pytest.mark.slow
def test_the_command_serves_saved_findings_until_it_is_stopped(url, tmp_path):
    with rollmill.Writer(url, name="lab") as writer:
        writer.add({"action": [1.0, np.inf]}, key="bad")
    rollmill.lint(url, output=tmp_path / "found.json", workers=0, progress=False)
    with cli.start("view", url, "--port", 0, "--findings", tmp_path / "found.json", "--json") as process:
        try:
            address = json.loads(process.stdout.readline())["url"]
            assert [row["episode"] for row in ask(address, "/api/findings")[1]["rows"]] == ["lab/bad"]
            assert "already in use" in cli.run("view", url, "--port", urlsplit(address).port, status=2).stderr
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.communicate(), process.returncode) == (("", ""), 0)


def test_an_episode_without_steps_is_not_drawn_for_a_vote(serve, url):
    with rollmill.Writer(url, name="lab") as writer:
        writer.add({"observation": [1.0], "action": []}, key="empty")
        writer.add({"observation": [1.0, 2.0], "action": [0]}, key="short")
    assert ask(serve(url), "/api/pair") == (200, None)


def test_the_table_leaves_out_columns_that_no_episode_has(serve, url):
    with rollmill.Writer(url) as writer:
        writer.add({"action": [0]})
        writer.add({"action": [0, 1]}, success=True)
    columns = ask(serve(url), "/api/episodes?where=num_steps=1")[1]["columns"]
    assert columns == ["id", "num_steps", "success", "added_at"]


def scanned(address):
    while ask(address, "/api/findings")[1]["running"]:
        time.sleep(0.02)
    return ask(address, "/api/findings")[1]


@pytest.mark.slow
def test_findings_follow_labels_names_and_moves_but_not_changed_steps(serve, url):
    def add(key, *actions):
        with rollmill.Writer(url, name="lab") as writer:
            writer.add({"action": list(actions)}, key=key)

    def state():
        reply = scanned(address)
        return [row["episode"] for row in reply["rows"]], reply["unscanned"]

    add("good", 1.0, 2.0)
    add("bad", np.nan, 3.0)
    address = serve(url)
    ask(address, "/api/lint", {"": ""})
    assert state() == (["lab/bad"], 0)
    add("new", 4.0, np.nan)
    assert state() == (["lab/bad"], 1)
    assert [row["rule"] for row in ask(address, "/api/episode-findings?id=lab/new")[1]] == ["non-finite"]
    with rollmill.edit(url) as edit:
        edit.relabel("lab/bad", success=False)
        edit.rename_dataset("lab", "shop")
    assert state() == (["shop/bad"], 1)
    ask(address, "/api/lint", {"": ""})
    assert state() == (["shop/bad", "shop/new"], 0)
    rollmill.optimize(url, workers=0, progress=False)
    with rollmill.edit(url) as edit:
        edit.trim("shop/bad", 1, 2)
    assert state() == (["shop/new"], 1)
    assert ask(address, "/api/episode-findings?id=shop/bad")[1] == []


def test_a_scan_shows_its_progress_and_can_be_cancelled(serve, filmed, monkeypatch):
    address, seen = serve(filmed), []
    scan_episode = rollmill.pipelines.lint.scan_episode

    def watched(*arguments):
        seen.append(ask(address, "/api/findings")[1]["progress"])
        if len(seen) == 2:
            ask(address, "/api/cancel-lint", {"": ""})
        return scan_episode(*arguments)

    monkeypatch.setattr(rollmill.pipelines.lint, "scan_episode", watched)
    ask(address, "/api/lint", {"": ""})
    reply = scanned(address)
    assert (reply["scanned"], reply["error"]) == (False, None)
    assert seen == [{"done": 0, "total": 3}, {"done": 1, "total": 3}]


def test_an_edit_that_names_no_revision_still_spares_another_corpus(serve, url):
    address = serve(write_filmed(url), edit=True)
    for success in (True, False):
        assert ask(address, "/api/success", {"id": "lab/e0", "success": success})[1]["relabelled"] == 1
    shutil.rmtree(url)
    assert "no corpus" in ask(address, "/api/episodes")[1]["error"]
    write_filmed(url, 2)
    assert ask(address, "/api/delete", {"id": "lab/e0"})[0] == 409
    assert ask(address, "/api/episodes")[1]["total"] == 2


def test_an_episode_outside_the_list_has_neighbours_and_a_rival_of_its_dataset(serve, url):
    with rollmill.Writer(write_filmed(url), name="other") as writer:
        writer.add({"action": [0]}, key="e0")
    address = serve(url)
    position = ask(address, "/api/episode?id=lab/e1&outcome=failure&sort=-total_reward")[1]["position"]
    assert position == {"number": None, "total": 2, "page": 1, "previous": "lab/e2", "next": "lab/e0"}
    for search in ("lab/e0", "e0"):
        assert ask(address, f"/api/pair?a=lab/e0&search={search}")[1]["b"] in ("lab/e1", "lab/e2")


def test_the_overview_leaves_out_a_nan_return_and_words_every_commit(serve, url):
    with rollmill.Writer(url, name="lab") as writer:
        for reward in (1.0, np.nan, 3.0):
            writer.add({"action": [0], "reward": [reward]})
    ended = {"job": "collect", "status": "stopped", "episodes": 9, "updated_at": 1.0}
    Chain(store_for_writing(url, None)).commit("collect", lambda draft: draft.put_runs({0: ended}))
    overview = ask(serve(url), "/api/overview")[1]
    assert (overview["datasets"][0]["mean_return"], overview["datasets"][0]["returns_not_finite"]) == (2, 1)
    assert all(commit["summary"] or commit["note"] for commit in overview["commits"])
    assert overview["commits"][0]["note"] == "the run of lab ended: stopped"
