"""LeRobot datasets whose `meta/` is stale or wrong while their rows and videos are whole."""

import json
import random
import re
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from support.sources import assert_same_episodes, convert
from support.sources.lerobot import CAMERA, TASKS, editing, episode_list, write_lerobot
from support.videos import moving_frames, packets_of, read_video, write_video

import rollmill
from rollmill.errors import RollmillError, SourceError
from rollmill.operators.model.columns import read_all
from rollmill.operators.sources.lerobot import LeRobotSource
from rollmill.operators.storage import Location

TOP = "observation/images/top"
START, STOP, VIDEO_FILE = (f"videos/{CAMERA}/{name}" for name in ("from_timestamp", "to_timestamp", "file_index"))
FIRST_VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"
FPS = 30


def small_frames(count, start=0):
    return moving_frames(count, 16, 16, start)


# Equal lengths let a mix-up pass every count. Spare frames leave nothing to count on.
DATASETS = {
    "v2.0": {"version": "v2.0", "lengths": (4, 6, 5)},
    "v2.1": {"version": "v2.1", "lengths": (5, 5, 5), "spare_frames": 2},
    "v3.0": {"lengths": (4, 6, 5, 7, 3), "per_file": (2, 3)},
    "v3.0-equal": {"lengths": (4, 4, 4, 4), "per_file": (3, 2)},
    "v3.0-spare": {"lengths": (4, 4, 4, 4), "per_file": (3, 2), "spare_frames": 4},
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {
        name: write_lerobot(tmp_path_factory.mktemp("lerobot"), frames=small_frames, **options)
        for name, options in DATASETS.items()
    }


def read_everything(root):
    """Each episode's values or the reason for its refusal, and all that the receipt would say."""
    results = {}
    with LeRobotSource(Location.parse(root)) as source:
        for entry in source.plan().entries:
            try:
                episode = source.read(entry)
                columns = {name: read_all(column) for name, column in episode.columns.items()}
                results[entry.key] = columns, episode.instruction
            except RollmillError as error:
                results[entry.key] = str(error)
        return results, " ".join(source.account.warnings + source.account.guesses)


def wrong_values(field, value, other):
    """What a field may hold in place of `value`. `other` is another episode's."""
    if field == "tasks":
        return [None, [], ["Unheard of"], other]
    step = 1
    if field in (START, STOP):
        step = 1 / FPS
    return [None, value + step, value - step, 0 * step, 1000 * step, other]


def disturbed_lists(records, rng):
    """The episode list with one thing wrong, and what that is."""
    for field in records[0]:
        place, other = rng.sample(range(len(records)), 2)
        for value in wrong_values(field, records[place][field], records[other][field]):
            changed = [*records[:place], records[place] | {field: value}, *records[place + 1 :]]
            yield f"{field} of episode {place} is {value}", changed
        yield f"no {field}", [{name: record[name] for name in record if name != field} for record in records]
        yield f"{field} is text", [record | {field: "x"} for record in records]
        if field != "tasks":
            for way in (1, 2):
                shifted = [record | {field: wrong_values(field, record[field], None)[way]} for record in records]
                yield f"every {field} is off by one ({way})", shifted
    for place in range(len(records)):
        yield f"no entry {place}", records[:place] + records[place + 1 :]
    record = rng.choice(records)
    yield "an entry twice", [*records, record]
    yield "an entry twice, differently", [*records, record | {"length": 9}]
    yield "an entry too many", [*records, record | {"episode_index": len(records)}]
    yield "an empty length", [each | {"length": 0} for each in records]
    yield "shuffled", rng.sample(records, len(records))
    yield "only the first entry", records[:1]


def check_outcome(sample, root, what, may_refuse):
    results, _ = read_everything(root)
    for number, expected in enumerate(sample.episodes):
        result = results.pop(f"episode_{number:06d}")
        if isinstance(result, str):
            assert may_refuse, f"{what}: {result}"
            assert re.search("timestamp|file_index|frames for the episode|is missing", result), f"{what}: {result}"
        else:
            result[0].pop("info/task", None)
            assert_same_episodes([result[0]], [expected])
            assert result[1] == sample.instructions[number], what
    for key, result in results.items():
        assert re.search("No data file has rows|is missing", str(result)), f"{what}: {key} was made up"


@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.slow
def test_each_field_of_the_episode_list_disturbed_in_turn(originals, tmp_path, name):
    sample = originals[name]
    root = shutil.copytree(sample.path, tmp_path / "arm")
    with episode_list(root) as records:
        sound = list(records)
    for what, wrong in disturbed_lists(sound, random.Random(name)):
        with episode_list(root) as records:
            records[:] = wrong
        try:
            check_outcome(sample, root, what, may_refuse=name == "v3.0-spare")
        except AssertionError as error:
            error.add_note(what)
            raise


def disturbed_infos(info):
    for field, value in info.items():
        yield field, {name: info[name] for name in info if name != field}
        wrong = [None, "x", 0, [], {}]
        if isinstance(value, int):
            wrong += [value + 1, value - 1, value * 2]
        yield from ((field, info | {field: each}) for each in wrong)
    for key, feature in info["features"].items():
        others = {name: each for name, each in info["features"].items() if name != key}
        yield key, info | {"features": others}
        for change in ({"shape": [9, 9]}, {"shape": None, "names": 3}, {"dtype": "int8"}):
            yield key, info | {"features": others | {key: feature | change}}
    for dtype in ("video", "image", "float32"):
        yield "ghost", info | {"features": info["features"] | {"ghost": {"dtype": dtype}}}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v2.0", "v3.0"])
def test_each_field_of_info_json_disturbed_in_turn(originals, tmp_path, name):
    sample = originals[name]
    root = shutil.copytree(sample.path, tmp_path / "arm")
    file = root / "meta/info.json"
    for field, wrong in disturbed_infos(json.loads(file.read_text())):
        file.write_text(json.dumps(wrong))
        try:
            results, notes = read_everything(root)
        except SourceError as error:
            assert {"codebase_version": "format"}.get(field, field) in str(error)  # noqa: PT017
            continue
        assert len(results) == len(sample.episodes), wrong
        for result, expected in zip(results.values(), sample.episodes, strict=True):
            if isinstance(result, str):
                assert field.endswith("_path"), result
                assert "is missing" in result
                continue
            if TOP not in result[0]:
                assert f"{CAMERA!r} is left out" in notes, wrong
                expected = {column: values for column, values in expected.items() if column != TOP}
            assert_same_episodes([result[0]], [expected])


@pytest.fixture
def sample(originals):
    return originals["v3.0"]


@pytest.fixture
def root(sample, tmp_path):
    return shutil.copytree(sample.path, tmp_path / "arm")


def notes_of(receipt):
    return receipt["warnings"] + receipt["guesses"]


def change_rows(path, change):
    pq.write_table(change(pq.read_table(path)), path)


def test_a_sound_dataset_gets_no_note_and_planning_reads_no_rows_or_video(sample, s3, proxy, bucket, url, monkeypatch):
    s3.upload(sample.path, f"{bucket}/arm")
    assert not notes_of(convert(bucket, url)[1])
    proxy.requests.clear()
    monkeypatch.delattr("rollmill.operators.sources.lerobot.episodes.count_all_rows")
    assert convert(bucket, url)[1]["already_there"] == 5
    assert any("info.json" in request.path for request in proxy.requests)
    opened = Counter(request.path for request in proxy.requests if re.search(r"(data|videos)/.*file-", request.path))
    assert all("/data/" in path and count <= 2 for path, count in opened.items())  # A footer's length, then itself.


def test_stale_files_lengths_and_times_are_each_told_once_and_packets_stay_copied(sample, root, tmp_path, url):
    with episode_list(root) as records:
        for record in records:
            record |= {"data/file_index": 0, "length": record["length"] + 1, START: record[START] + 1 / FPS}
    corpus, receipt = convert(root, url)
    assert_same_episodes(corpus, sample.episodes)
    stored = [packet for file in (tmp_path / "corpus").rglob("*.mp4") for packet in packets_of(file)]
    assert sorted(stored) == sorted(packet for file in root.rglob("*.mp4") for packet in packets_of(file))
    assert len(notes_of(receipt)) == 3
    for words in ("wrong data file", "another length", "paired by number"):
        assert sum(words in note for note in notes_of(receipt)) == 1
    assert convert(root, url)[1]["converted"] == 0


@pytest.mark.slow
def test_a_list_that_is_wrong_throughout_and_agrees_with_itself(sample, root, url):
    with episode_list(root) as records:
        rows = time = 0
        for number, record in enumerate(records):
            length, time = record["length"] + 1, time * (number != 3)
            record |= {"length": length, "dataset_from_index": rows, "dataset_to_index": rows + length}
            record |= {START: time, STOP: time + length / FPS}
            rows, time = rows + length, record[STOP]
    with editing(root / "meta/info.json") as info:
        info["total_frames"] = rows
    assert_same_episodes(convert(root, url, task_size=1)[0], sample.episodes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v2.0", "v3.0"])
def test_unlisted_episodes_are_read_unless_the_list_is_to_be_followed(originals, tmp_path, url, name):
    sample = originals[name]
    root = shutil.copytree(sample.path, tmp_path / "arm")
    with episode_list(root) as records:
        del records[1]
    corpus, receipt = convert(root, url)
    assert_same_episodes(corpus, sample.episodes)
    assert sum("lacks episode 1," in note for note in notes_of(receipt)) == 1
    corpus, _ = convert(root, tmp_path / "listed", format_options={"episode_list": "follow"})
    assert_same_episodes(corpus, sample.episodes[:1] + sample.episodes[2:])


def make_agree(root):
    """Give the list and the totals the numbers that follow from the listed lengths."""
    with episode_list(root) as records:
        rows = 0
        for number, record in enumerate(records):
            record |= {"episode_index": number, "dataset_from_index": rows, "dataset_to_index": rows + record["length"]}
            rows += record["length"]
    with editing(root / "meta/info.json") as info:
        info |= {"total_episodes": len(records), "total_frames": rows}


def change_numbers(root, change):
    """`change` takes the rows' `episode_index` and `frame_index`, and gives their new `episode_index`."""
    for path in root.glob("data/*/*.parquet"):
        rows = pq.read_table(path)
        numbers = change(rows["episode_index"].to_numpy(), rows["frame_index"].to_numpy())
        pq.write_table(rows.drop_columns("episode_index").append_column("episode_index", pa.array(numbers)), path)


@pytest.mark.slow
@pytest.mark.parametrize("in_first_file", [False, True])
def test_rows_that_nothing_in_meta_hints_at_are_read(tmp_path, url, in_first_file):
    sample = write_lerobot(tmp_path, lengths=(4, 5, 3, 4), per_file=(2, 4), frames=small_frames)
    if in_first_file:
        first, second = sorted(sample.path.glob("data/*/*.parquet"))
        change_rows(first, lambda rows: pa.concat_tables([rows, pq.read_table(second)[3:]]))
        change_rows(second, lambda rows: rows[:3])
    with episode_list(sample.path) as records:
        del records[3]
    make_agree(sample.path)
    corpus, receipt = convert(sample.path, url)
    assert_same_episodes(corpus, sample.episodes)
    assert sum("lacks episode 3," in note for note in notes_of(receipt)) == 1
    corpus, _ = convert(sample.path, tmp_path / "listed", format_options={"episode_list": "follow"})
    assert_same_episodes(corpus, sample.episodes[:3])


@pytest.mark.parametrize("name", ["v3.0", "v3.0-equal", "v3.0-spare"])
def test_rows_numbered_from_one_under_a_sound_list_keep_their_own_frames(originals, tmp_path, url, name):
    root = shutil.copytree(originals[name].path, tmp_path / "arm")
    change_numbers(root, lambda episodes, _: episodes + 1)
    corpus, receipt = convert(root, url)
    assert_same_episodes(corpus, originals[name].episodes)
    assert any("unlike the rows" in note for note in notes_of(receipt))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v3.0", "v3.0-equal"])
def test_an_episode_deleted_by_a_tool_that_renumbers_only_the_list_shifts_no_frames(originals, tmp_path, url, name):
    sample = originals[name]
    root = shutil.copytree(sample.path, tmp_path / "arm")
    change_rows(root / "data/chunk-000/file-000.parquet", lambda rows: rows.filter(pc.field("episode_index") != 1))
    with episode_list(root) as records:
        del records[1]
    make_agree(root)
    assert_same_episodes(convert(root, url)[0], sample.episodes[:1] + sample.episodes[2:])


@pytest.mark.slow
@pytest.mark.parametrize("is_renumbered", [False, True])
def test_an_episode_deleted_from_rows_and_video_but_still_listed_shifts_no_frames(sample, root, url, is_renumbered):
    change_rows(root / "data/chunk-000/file-000.parquet", lambda rows: rows.filter(pc.field("episode_index") != 0))
    change_numbers(root, lambda episodes, _: episodes - is_renumbered)
    frames = read_video(write_video(root / FIRST_VIDEO, small_frames(11, 4), fps=FPS))
    corpus, receipt = convert(root, url, on_error="skip")
    expected = [sample.episodes[1] | {TOP: frames[:6]}, sample.episodes[2] | {TOP: frames[6:]}, *sample.episodes[3:]]
    assert_same_episodes(corpus, expected)
    assert ["No data file has rows" in failure["reason"] for failure in receipt["failures"]] == [True]


def test_rows_renumbered_under_an_old_list_and_old_videos_take_no_other_episodes_frames(sample, root, url):
    change_rows(root / "data/chunk-000/file-000.parquet", lambda rows: rows.filter(pc.field("episode_index") != 1))
    change_numbers(root, lambda episodes, _: episodes - (episodes > 1))
    corpus, receipt = convert(root, url, on_error="skip")
    assert_same_episodes(corpus, sample.episodes[:1])
    assert sum("rows were renumbered" in failure["reason"] for failure in receipt["failures"]) == 3


def test_an_episode_with_a_row_of_no_number_fails_alone(sample, root, url):
    change_numbers(root, lambda episodes, frames: np.ma.array(episodes, mask=(episodes == 1) & (frames == 2)))
    corpus, receipt = convert(root, url, on_error="skip")
    assert_same_episodes(corpus, sample.episodes[:1] + sample.episodes[2:])
    assert "1 rows have no episode_index" in receipt["failures"][0]["reason"]


def test_what_a_killed_recorder_left_unlisted_and_unfinished_is_only_named(originals, tmp_path, url):
    root = shutil.copytree(originals["v2.0"].path, tmp_path / "arm")
    shutil.copy(root / "data/chunk-001/episode_000002.parquet", root / "data/chunk-001/episode_000003.parquet")
    corpus, receipt = convert(root, url)
    assert len(corpus) == 3
    assert "neither listed nor complete: episode 3" in receipt["warnings"][0]


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["entry", "rows", "videos"])
def test_a_dataset_that_comes_to_show_less_leaves_its_stored_episodes_whole(sample, root, url, loss):
    with episode_list(root) as records:
        for record in records:
            record["operator"] = "A"
    convert(root, url)
    if loss == "entry":
        with episode_list(root) as records:
            del records[4]
    elif loss == "rows":
        change_rows(root / "data/chunk-000/file-002.parquet", lambda rows: rows[:-1])
    else:
        shutil.rmtree(root / "videos")
    corpus, _ = convert(root, url)
    assert_same_episodes(corpus, sample.episodes)
    assert corpus[4].metadata["operator"] == "A"


@pytest.mark.parametrize(
    "empty",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: change_rows(path, lambda rows: rows[:0]),
    ],
)
def test_an_episode_that_is_listed_as_empty_and_is_needs_no_video(originals, tmp_path, url, empty):
    root = shutil.copytree(originals["v2.0"].path, tmp_path / "arm")
    with episode_list(root) as records:
        records[1]["length"] = 0
    empty(next(root.rglob("episode_000001.parquet")))
    next(root.rglob("episode_000001.mp4")).unlink()
    corpus, receipt = convert(root, url)
    assert_same_episodes(corpus, originals["v2.0"].episodes[::2])
    assert receipt["filtered"] == 1


@pytest.mark.slow
def test_a_torn_line_of_the_list_fails_alone(originals, tmp_path, url):
    root = shutil.copytree(originals["v2.0"].path, tmp_path / "arm")
    file = root / "meta/episodes.jsonl"
    file.write_text(file.read_text()[:-9])
    corpus, receipt = convert(root, url, on_error="skip")
    assert_same_episodes(corpus, originals["v2.0"].episodes[:2])
    assert "Line 3 of" in receipt["failures"][0]["reason"]


def test_an_episode_whose_rows_go_on_in_the_next_file_is_whole(sample, root, url):
    first, second = (root / f"data/chunk-000/file-00{number}.parquet" for number in (0, 1))
    moved = pq.read_table(first)[-2:]
    change_rows(second, lambda rows: pa.concat_tables([moved, rows]))
    change_rows(first, lambda rows: rows[:-2])
    assert_same_episodes(convert(root, url)[0], sample.episodes)


def test_a_stale_copy_of_a_data_file_doubles_no_rows(sample, root, url):
    shutil.copy(root / "data/chunk-000/file-001.parquet", root / "data/chunk-000/file-007.parquet")
    assert_same_episodes(convert(root, url)[0], sample.episodes)


def test_two_recordings_under_one_number_are_not_joined(sample, root, url):
    change_rows(root / "data/chunk-000/file-002.parquet", lambda rows: pa.concat_tables([rows, rows]))
    corpus, receipt = convert(root, url, on_error="skip")
    assert_same_episodes(corpus, sample.episodes[:4])
    assert "frame_index starts again" in receipt["failures"][0]["reason"]


@pytest.mark.parametrize("missing", [0, 1, 2])
def test_an_episode_without_video_fails_alone_and_takes_no_neighbours_frames(tmp_path, url, missing):
    sample = write_lerobot(tmp_path, lengths=(4, 4, 4), per_file=(3, 3), frames=small_frames)
    frames = read_video(write_video(sample.path / FIRST_VIDEO, small_frames(8), fps=FPS))
    with episode_list(sample.path) as records:
        for place, record in enumerate(records[:missing] + records[missing + 1 :]):
            record |= {START: place * 4 / FPS, STOP: (place + 1) * 4 / FPS}
        records[missing] |= {START: None, STOP: None, VIDEO_FILE: None}
    corpus, receipt = convert(sample.path, url, on_error="skip")
    assert_array_equal(np.concatenate([episode[TOP] for episode in corpus]), frames)
    assert [failure["key"] for failure in receipt["failures"]] == [f"episode_00000{missing}"]


@pytest.mark.parametrize("rate", [25, 60])
@pytest.mark.parametrize("listed_rate", [FPS, None])
def test_one_frame_a_row_pairs_by_number_whatever_the_clock(sample, root, url, rate, listed_rate):
    video = write_video(root / FIRST_VIDEO, small_frames(15), "h264-b-frames", rate, container={"use_editlist": "0"})
    with episode_list(root) as records:
        for record in records[:3]:
            record |= {name: record[name] * FPS / (listed_rate or rate) for name in (START, STOP)}
    corpus, _ = convert(root, url)
    assert_array_equal(np.concatenate([corpus[number][TOP] for number in range(3)]), read_video(video))


@pytest.mark.slow
@pytest.mark.parametrize("container", [{}, {"use_editlist": "0"}])
@pytest.mark.parametrize(("is_listed", "rate"), [(False, FPS), (True, FPS), (False, 25), (True, 60)])
def test_rows_trimmed_from_a_shared_file_keep_the_frames_of_their_timestamps(root, url, container, is_listed, rate):
    frames = read_video(write_video(root / FIRST_VIDEO, small_frames(15), "h264-b-frames", rate, container=container))
    change_rows(root / "data/chunk-000/file-000.parquet", lambda rows: rows.take([0, 1, 2, 3, 6, 7, 9]))
    with episode_list(root) as records:
        records[1]["length"] -= 3 * is_listed
    corpus, receipt = convert(root, url)
    assert_array_equal(corpus[1][TOP], frames[[6, 7, 9]])
    assert_array_equal(corpus[2][TOP], frames[10:])
    assert "nearest frame" in receipt["guesses"][0]


@pytest.mark.slow
@pytest.mark.parametrize("stamps", [np.zeros(5), 1.7e9 + np.arange(5) / FPS, np.full(5, np.nan)])
def test_timestamps_that_are_no_times_of_the_episode_choose_no_frames(originals, tmp_path, url, stamps):
    root = shutil.copytree(originals["v2.1"].path, tmp_path / "arm")
    for path in root.glob("data/*/*.parquet"):
        change_rows(path, lambda rows: rows.drop_columns("timestamp").append_column("timestamp", [stamps]))
    corpus, receipt = convert(root, url)
    assert_array_equal(corpus[1][TOP], originals["v2.1"].episodes[1][TOP])
    assert "chooses no frames" in receipt["guesses"][0]


@pytest.mark.slow
@pytest.mark.parametrize(("keyframe", "first_frame"), [(4, 4), (3, 3), (99, None)])
def test_keyframes_decide_where_the_list_and_the_rows_cut_a_video_differently(tmp_path, url, keyframe, first_frame):
    sample = write_lerobot(tmp_path, lengths=(4, 4, 4), per_file=(3, 2), frames=small_frames)
    keys = {"x264-params": f"keyint={keyframe}:scenecut=0"}
    frames = read_video(write_video(sample.path / FIRST_VIDEO, small_frames(8), fps=FPS, **keys))
    with episode_list(sample.path) as records:
        records[0][STOP] = records[1][START] = 3 / FPS
    corpus, receipt = convert(sample.path, url, on_error="skip")
    if first_frame is None:
        assert "starts this one at another frame" in receipt["failures"][1]["reason"]
    else:
        assert_array_equal(corpus[-2][TOP], frames[first_frame:][:4])


@pytest.mark.parametrize("files", [(0, 0, 1, 0), (1, 0, 1, 1), (1, 1, 2, 2), (-1, -1, 0, 0)])
def test_spare_frames_and_wrong_video_files_never_give_another_episodes_frames(originals, tmp_path, files):
    sample = originals["v3.0-spare"]
    root = shutil.copytree(sample.path, tmp_path / "arm")
    with episode_list(root) as records:
        for record, file in zip(records, files, strict=True):
            record[VIDEO_FILE] = file
    check_outcome(sample, root, files, may_refuse=True)


@pytest.mark.parametrize("order", [(1, 0, 2, 3), (3, 0, 1, 2), (2, 3, 1, 0)])
def test_videos_that_hold_their_episodes_in_another_order_are_read_as_listed(originals, tmp_path, url, order):
    sample = originals["v3.0-equal"]
    root = shutil.copytree(sample.path, tmp_path / "arm")
    with episode_list(root) as records:
        places = [{name: record[name] for name in (VIDEO_FILE, START, STOP)} for record in records]
        for record, number in zip(records, order, strict=True):
            record |= places[number]
    corpus, receipt = convert(root, url)
    assert_array_equal([episode[TOP] for episode in corpus], [sample.episodes[number][TOP] for number in order])
    assert not notes_of(receipt)


@pytest.mark.slow
def test_episodes_that_share_frames_need_the_users_word(originals, tmp_path, url):
    sample = originals["v3.0-spare"]
    root = shutil.copytree(sample.path, tmp_path / "arm")
    with episode_list(root) as records:
        records[1] |= {START: 0.0, STOP: 4 / FPS}
    with pytest.raises(SourceError, match=r"shares frames .* episode_list=follow"):
        convert(root, tmp_path / "checked")
    assert_array_equal(
        convert(root, url, format_options={"episode_list": "follow"})[0][1][TOP], sample.episodes[0][TOP]
    )


@pytest.mark.parametrize("name", ["v2.1", "v3.0"])
@pytest.mark.parametrize("blank", ["aborted", "zombie"])
def test_a_dataset_in_which_nothing_was_recorded_stops_no_other(originals, root, tmp_path, name, blank):
    (tmp_path / blank / "meta").mkdir(parents=True)
    with editing(shutil.copy(originals[name].path / "meta/info.json", tmp_path / blank / "meta/info.json")) as info:
        info |= {"total_episodes": 0, "total_frames": 0}
    report = rollmill.convert(tmp_path, tmp_path / "corpus", workers=0, progress=False)
    assert (report["status"], report["converted"], report["ignored"]) == ("done", 5, [str(tmp_path / blank)])
    with pytest.raises(SourceError, match="no episode has been recorded"):
        convert(tmp_path / blank, tmp_path / "alone")


@pytest.mark.parametrize("name", ["v2.0", "v3.0"])
def test_rows_are_read_though_meta_says_that_there_are_none(originals, tmp_path, url, name):
    root = shutil.copytree(originals[name].path, tmp_path / "arm")
    shutil.rmtree(root / "meta/episodes", ignore_errors=True)
    (root / "meta/episodes.jsonl").unlink(missing_ok=True)
    with editing(root / "meta/info.json") as info:
        info |= {"total_episodes": 0, "total_frames": 0}
    corpus, _ = convert(root, url)
    assert_same_episodes(corpus, originals[name].episodes)
    assert corpus[1].instruction == TASKS[1]
