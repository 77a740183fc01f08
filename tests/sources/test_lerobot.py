import json
import shutil
import struct

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from support.arrays import assert_close
from support.source_contract import SourceContract
from support.sources import assert_same_episodes, convert
from support.sources.lerobot import CAMERA, TASKS, editing, write_lerobot, write_lines
from support.videos import moving_frames, packets_of, read_video, write_video

from rollmill.errors import RollmillError, SourceError
from rollmill.operators.sources.lerobot.features import column_names

TOP = "observation/images/top"
DATA, VIDEO = "data/chunk-000/episode_000001.parquet", f"videos/chunk-000/{CAMERA}/episode_000001.mp4"
ONLY_LISTED = {"episode_list": "follow"}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


class TestV30Video(SourceContract):
    format = "lerobot"

    def write(self, folder):
        return write_lerobot(folder, kind="hevc-open-gop")


class TestV30Png(SourceContract):
    format = "lerobot"

    def write(self, folder):
        return write_lerobot(folder, kind="png")


class TestV21(SourceContract):
    format = "lerobot"

    def write(self, folder):
        return write_lerobot(folder, "v2.1")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_lerobot(tmp_path_factory.mktemp("lerobot"), "v2.0", lengths=(4, 6, 5), kind="h264")


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original.path, tmp_path / "arm")


def set_columns(root, make, features=None, drop=()):
    """Change every data file. `make(rows)` returns the new columns."""
    for path in root.glob("data/*/*.parquet"):
        table = pq.read_table(path).drop_columns(list(drop))
        pq.write_table(pa.table(dict(zip(table.column_names, table.columns, strict=True)) | make(len(table))), path)
    with editing(root / "meta/info.json") as info:
        info["features"] = {key: value for key, value in info["features"].items() if key not in drop} | (features or {})


@pytest.mark.slow
def test_fifty_episodes_in_one_file_keep_exactly_their_frames_and_packets(tmp_path, url):
    sample = write_lerobot(tmp_path, lengths=[6, 7] * 25, per_file=(50, 50))
    corpus, _ = convert(sample.path, url)
    assert_same_episodes(corpus, sample.episodes)
    (stored,) = (tmp_path / "corpus").rglob("*.mp4")
    assert packets_of(stored) == packets_of(sample.fragile)


@pytest.mark.slow
def test_a_merge_of_a_merge_still_points_at_the_right_video(tmp_path):
    sample = write_lerobot(tmp_path, kind="h264-open-gop")
    source = sample.path
    for name in ("first", "second", "third"):
        corpus, _ = convert(source, source := tmp_path / name)
        assert_same_episodes(corpus, sample.episodes)


def test_metadata_and_splits_are_kept(root, url):
    (root / "meta/modality.json").write_text('{"state": {"arm": {"start": 0}}}')
    records = [json.loads(line) for line in (root / "meta/episodes.jsonl").read_text().splitlines()]
    write_lines(root / "meta/episodes.jsonl", [record | {"operator": "A"} for record in reversed(records)])
    corpus, receipt = convert(root, url)
    metadata = corpus.datasets["arm"].metadata
    assert (metadata["fps"], metadata["robot_type"], metadata["modality"]["state"]) == (
        30,
        "arm",
        {"arm": {"start": 0}},
    )
    assert metadata["features"]["action"]["names"] == ["x", "y", "grip"]
    assert [episode.splits for episode in corpus] == [["train"], ["train"], ["test"]]
    assert corpus[2].metadata == {"episode_index": 2, "operator": "A"}
    assert receipt["fields"]["frame_index"]["fate"] == "dropped"


def test_wrong_totals_and_splits_and_a_camera_without_files_only_warn(root, original, url):
    with editing(root / "meta/info.json") as info:
        info |= {"total_episodes": 100, "splits": {"train": "0:100"}}
        info["features"]["observation.images.ghost"] = {"dtype": "video"}
    corpus, receipt = convert(root, url)
    assert_same_episodes(corpus, original.episodes)
    assert corpus[0].splits is None
    assert "'observation.images.ghost' is left out" in " ".join(receipt["warnings"])
    assert "counts 100 episodes, but the episode list has 3" in " ".join(receipt["warnings"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_meta_files_as_windows_tools_save_them(root, url, encoding):
    with editing(root / "meta/info.json") as info:
        info["chunks_size"] = 2.0
    for file in (root / "meta").iterdir():
        file.write_text(file.read_text().replace("Wipe", "Säubere"), encoding, newline="\r\n")
    corpus, receipt = convert(root, url)
    assert [episode.instruction for episode in corpus] == ["Säubere the table", TASKS[1], "Säubere the table"]
    assert not receipt["warnings"]


def test_slips_in_hand_edited_meta_files_are_pointed_at(root, url):
    (file := root / "meta/episodes.jsonl").write_text(file.read_text().replace("Wipe", "Clean"))
    assert "'Clean the table', which the list of tasks lacks" in convert(root, url)[1]["warnings"][0]
    file.write_bytes(file.read_text().replace("Open", "Öffne").encode("cp1252"))
    with pytest.raises(SourceError, match=r"Line 2 of .*episodes\.jsonl .* not UTF-8"):
        convert(root, url)
    (root / "meta/info.json").write_text('{\n"codebase_version": "v2.0"\n"fps": 30}')
    with pytest.raises(SourceError, match=r"info\.json is not valid JSON: .* at line 3, column 1, around .*fps"):
        convert(root, url)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("next.reward reward next.truncated", "reward info/reward truncated"),
        ("reward actions state image other.x", "reward action observation/state observation/image info/other/x"),
        ("actions.joint actions.left.grip", "action/joint action/left/grip"),
        ("actions actions.grip", "action info/actions.grip"),
        ("action actions.joint", "action info/actions/joint"),
        ("actions action.left observation state image", "info/actions action/left observation info/state info/image"),
        (
            "action action.grip observation.a observation.a.b",
            "action info/action.grip observation/a info/observation.a.b",
        ),
    ],
)
def test_features_map_onto_columns(keys, expected):
    assert list(column_names(keys.split(), {"image"}).values()) == expected.split()


def test_values_as_other_writers_store_them(root, url):
    def columns(rows):
        return {
            "next.done": [[0.0]] * (rows - 1) + [[1.0]],
            "next.success": [False] * (rows - 1) + [rows == 6],
            "grid": pa.array([[[1, 2], [3, 4]]] * rows, pa.list_(pa.list_(pa.int8()))),
            "language_events": [[{"role": "user", "content": "héj"}]] * rows,
        }

    set_columns(root, columns, {"grid": {"dtype": "float32", "shape": [2, 2]}}, drop=["frame_index"])
    corpus, _ = convert(root, url)
    assert_array_equal(corpus[0]["terminated"], np.arange(4) == 3, strict=True)
    assert_array_equal(corpus[0]["info/grid"], np.tile(np.int8([[1, 2], [3, 4]]), (4, 1, 1)), strict=True)
    assert json.loads(corpus[0]["info/language_events"][1]) == [{"role": "user", "content": "héj"}]
    assert [episode.success for episode in corpus] == [False, True, False]


def test_the_instruction_is_the_first_rows_task(root, url):
    set_columns(root, lambda rows: {"task_index": [1] + [0] * (rows - 1)})
    write_lines(root / "meta/episodes.jsonl", [{"episode_index": 0, "tasks": TASKS, "length": 4}])
    (episode,) = convert(root, url, format_options=ONLY_LISTED)[0]
    assert (episode.instruction, episode["info/task"].tolist()) == (TASKS[1], [TASKS[1], *[TASKS[0]] * 3])


def test_jittery_timestamps_are_data_and_move_no_frame(root, original, url):
    set_columns(root, lambda rows: {"timestamp": np.arange(rows) / 21 + 0.05})
    assert_array_equal(convert(root, url)[0][1][TOP], original.episodes[1][TOP])


@pytest.mark.parametrize("container", [{}, {"movflags": "frag_keyframe+empty_moov"}])
@pytest.mark.parametrize("matrix", [(0, 1, -1, 0), (-1, 0, 0, -1), (-1, 0, 0, 1)])
def test_a_tag_that_turns_or_mirrors_a_video_is_named(root, url, matrix, container):
    frames = read_video(write_video(root / VIDEO, moving_frames(6), fps=30, container=container))
    a, b, c, d = (value << 16 for value in matrix)
    content = bytearray((root / VIDEO).read_bytes())
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a, b, 0, c, d)
    (root / VIDEO).write_bytes(content)
    corpus, receipt = convert(root, url)
    assert_array_equal(corpus[1][TOP], frames)
    (warning,) = receipt["warnings"]
    assert "rotated or mirrored" in warning


def test_a_faster_video_gives_each_row_its_nearest_frame(root, url):
    frames = read_video(write_video(root / VIDEO, moving_frames(18), "h264-b-frames", fps=90))
    corpus, receipt = convert(root, url)
    assert_array_equal(corpus[1][TOP], frames[::3])
    assert "nearest frame" in receipt["guesses"][0]


@pytest.mark.parametrize("missing", [1, 2, 5])
def test_a_video_shorter_than_its_rows_is_refused(root, url, missing):
    write_video(root / VIDEO, moving_frames(6 - missing), fps=30)
    with pytest.raises(SourceError, match=rf"episode_000001\.mp4 has {6 - missing} frames for the episode's 6 rows"):
        convert(root, url)


def test_a_short_episode_does_not_take_the_next_ones_frames(tmp_path, url):
    sample = write_lerobot(tmp_path)
    table = pq.read_table(path := sample.path / "meta/episodes/chunk-000/file-000.parquet").to_pylist()
    table[0][f"videos/{CAMERA}/to_timestamp"] = table[1][f"videos/{CAMERA}/from_timestamp"] = 6 / 30
    pq.write_table(pa.Table.from_pylist(table), path)
    with pytest.raises(SourceError, match="has 6 frames for the episode's 7 rows"):
        convert(sample.path, url)


@pytest.mark.parametrize(("unit", "log"), [("mm", True), ("m", True), ("m", False)])
def test_depth_video_is_copied_and_read_as_depth(root, tmp_path, url, unit, log):
    codes = np.linspace(0, 4095, 6 * 16 * 80).astype(np.uint16).reshape(6, 16, 80)
    lossless = {"x265-params": "log-level=none:lossless=1:pools=none"}
    write_video(root / VIDEO, codes, "libx265", 30, pixels="gray12le", given="gray12le", **lossless)
    write_lines(root / "meta/episodes.jsonl", [{"episode_index": 1, "tasks": [TASKS[1]], "length": 6}])
    with editing(root / "meta/info.json") as info:
        settings = {"video.is_depth_map": True, "depth_unit": unit, "video.depth_max": 4, "video.use_log": log}
        info["features"][CAMERA]["info"] = settings
    depth = convert(root, url, format_options=ONLY_LISTED)[0][0][TOP]
    metres = 3.51 * (7.5 / 3.51) ** (codes / 4095) - 3.5 if log else 0.01 + 3.99 * codes / 4095
    expected = np.rint(metres * 1000).astype(np.uint16) if unit == "mm" else metres.astype(np.float32)
    assert_close(depth, expected[..., None], rtol=1e-6)
    assert [packets_of(file) for file in (tmp_path / "corpus").rglob("*.mp4")] == [packets_of(root / VIDEO)]


@pytest.mark.slow
def test_a_picture_without_bytes_is_looked_for_inside_the_dataset_only(root, tmp_path):
    (root / "inside.png").write_bytes(imagecodecs.png_encode(frame := moving_frames(1)[0]))
    shutil.copy(root / "inside.png", tmp_path / "outside.png")
    type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    set_columns(root, lambda rows: {"observation.side": pa.array([{"path": "inside.png"}] * rows, type)})
    assert_array_equal(convert(root, tmp_path / "a")[0][0]["observation/side"][3], frame)
    set_columns(root, lambda rows: {"observation.side": pa.array([{"path": "../outside.png"}] * rows, type)})
    with pytest.raises(SourceError, match="leads outside"):
        convert(root, tmp_path / "b")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codebase_version": "v1.6"}, "format 'v1.6'; expected v2.0"),
        ({"storage_format": "lance"}, "storage format 'lance'"),
        ({"fps": 0}, "'fps' above zero"),
        ({"features": []}, "describe each feature"),
        ({"data_path": "../{episode_index}.parquet"}, "leads outside"),
        ({"video_path": "/etc/{video_key}"}, "leads outside"),
        ({"data_path": "{episode_index.__class__}"}, "should be a path with the fields"),
        ({"data_path": "{episode_index:999999999d}"}, "should be a path with the fields"),
        ({"video_path": None}, "should be a path with the fields"),
    ],
)
def test_what_info_json_may_not_say(root, url, change, message):
    with editing(root / "meta/info.json") as info:
        info |= change
    with pytest.raises(SourceError, match=message):
        convert(root, url)


def test_v1_is_refused_by_name(root, url):
    (root / "meta").rename(root / "meta_data")
    with pytest.raises(SourceError, match="format 'v1'"):
        convert(root, url)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (DATA, lambda path: path.write_bytes(POINTER), "Git LFS pointer"),
        (VIDEO, lambda path: path.write_bytes(POINTER), "Git LFS pointer"),
        (DATA, lambda path: path.write_bytes(path.read_bytes()[:-9]), "without a readable footer"),
        (
            DATA,
            lambda path: pq.write_table(pq.read_table(path)[:0], path),
            "none of the rows of episode 1, whose listed length is 6",
        ),
        (DATA, lambda path: path.unlink(), "is missing"),
        (VIDEO, lambda path: path.unlink(), "is missing"),
    ],
)
def test_a_bad_file_costs_only_its_episode(root, original, url, file, damage, message):
    damage(root / file)
    with pytest.raises(RollmillError, match=f"{file} .*{message}"):
        convert(root, url)
    assert_same_episodes(convert(root, url, on_error="skip")[0], original.episodes[::2])


def test_a_recorder_killed_before_closing_its_episode_list_loses_only_that_part(tmp_path, url):
    sample = write_lerobot(tmp_path)
    (sample.path / "meta/episodes/chunk-000/file-001.parquet").write_bytes(b"PAR1" + bytes(99))
    corpus, receipt = convert(sample.path, url, on_error="skip")
    assert_same_episodes(corpus, sample.episodes[:2])
    assert receipt["failed"] == 1


@pytest.mark.slow
def test_only_episodes_whose_files_or_task_changed_are_read_again(root, url):
    convert(root, url)
    frames = read_video(write_video(root / VIDEO, moving_frames(6, start=50), fps=30))
    corpus, receipt = convert(root, url)
    assert (receipt["converted"], receipt["already_there"]) == (1, 2)
    assert_array_equal(corpus[1][TOP], frames)
    write_lines(root / "meta/tasks.jsonl", [{"task_index": 0, "task": "Wipe it"}, {"task_index": 1, "task": TASKS[1]}])
    corpus, receipt = convert(root, url)
    assert (receipt["converted"], corpus[2].instruction) == (2, "Wipe it")


@pytest.mark.parametrize("kind", ["h264", "png"])
def test_tasks_that_share_files_in_a_bucket_fetch_little_twice(tmp_path, s3, proxy, bucket, url, kind):
    def noise(count, start):
        return np.random.default_rng(start).integers(0, 255, (count, 128, 160, 3), np.uint8)

    sample = write_lerobot(tmp_path, lengths=[20] * 8, kind=kind, per_file=(2, 8), frames=noise)
    s3.upload(sample.path, f"{bucket}/arm")
    corpus, _ = convert(bucket, url, task_size="4MB")
    assert proxy.downloaded < 1.5 * sum(file.stat().st_size for file in sample.path.rglob("*.*"))
    assert_array_equal(corpus[7][TOP], sample.episodes[7][TOP])


def test_check_finds_damage_inside_a_copied_packet(root, original, url):
    packet = packets_of(root / VIDEO)[4]
    (root / VIDEO).write_bytes((root / VIDEO).read_bytes().replace(packet, packet[:5] + b"\xff" * (len(packet) - 5)))
    corpus, receipt = convert(root, url, check=True, on_error="skip")
    assert_same_episodes(corpus, original.episodes[::2])
    assert f"{VIDEO} cannot be read: packet 4 does not decode" in receipt["failures"][0]["reason"]
    assert receipt["frames_checked"] == 4 + 5
