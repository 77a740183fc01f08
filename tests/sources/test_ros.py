"""Robot logs as a source."""

import json
import shutil
import sqlite3
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import simplejpeg
from mcap.writer import CompressionType, Writer
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore
from support.proxy import Proxy
from support.samples import SHARED
from support.source_contract import SourceContract
from support.sources import Written, convert
from support.sources.lerobot import write_lerobot
from support.sources.ros import write_log

import rollmill
from rollmill.errors import SourceError, UsageError
from rollmill.operators.sources.mapping.schema import EpisodeMapping
from rollmill.operators.sources.ros.source import RosSource

pytestmark = pytest.mark.slow
MAPPING = {"fps": 10, "columns": {"observation/state": "/joint_states.position", "action": "/cmd.data"}}


def expected(ticks):
    ticks = np.array(ticks)
    return {"observation/state": np.stack([ticks, -ticks], 1).astype(float), "action": ticks.astype("float32")}


class TestRos(SourceContract):
    format = "ros"

    @pytest.fixture(autouse=True)
    def mapping(self, monkeypatch):
        monkeypatch.setattr(RosSource, "mapping", EpisodeMapping.load(MAPPING))

    def write(self, folder):
        for name, kind in (("take_1.bag", "bag"), ("take_2", "sqlite3"), ("take_10", "mcap")):
            write_log(folder / name, kind)
        return Written(folder, [expected(range(30))] * 3, folder / "take_1.bag")

    def test_a_truncated_file_is_refused_by_name_and_converts_once_restored(self, sample, url):
        """A torn log is not refused: it gives what is whole."""
        whole = sample.fragile.read_bytes()
        sample.fragile.write_bytes(whole[: len(whole) * 2 // 3])
        corpus, receipt = convert(sample.path, url)
        actions = next(iter(corpus))["action"].tolist()
        assert 0 < len(actions) < 30
        assert actions == list(range(len(actions)))
        assert "take_1.bag is cut short" in str(receipt["warnings"])

        sample.fragile.write_bytes(whole)
        self.check(convert(sample.path, url, overwrite=True)[0], sample)


@pytest.mark.parametrize(
    ("cut", "ticks", "episodes"),
    [
        ({"marker": "/run.data"}, range(30), [range(5, 15), range(20, 30)]),
        ({"gap": 0.5}, [*range(10), *range(20, 30)], [range(10), range(20, 30)]),
        ({"ranges": [[0, 0.5], [1, 9]]}, range(30), [range(5), range(10, 30)]),
    ],
)
def test_a_log_is_cut_and_keeps_its_latched_topics(tmp_path, url, cut, ticks, episodes):
    columns = MAPPING["columns"] | {"observation/tool": {"from": "/tf", "frames": ["world", "tool"]}}
    mapping = {"fps": 10, "instruction": "/task.data", "columns": columns} | cut
    corpus, _ = convert(write_log(tmp_path / "log", ticks=ticks), url, mapping=mapping)
    for episode, own in zip(corpus, episodes, strict=True):
        assert (episode["action"].tolist(), episode.instruction) == (list(own), "stack")
        poses = [[1, tick, 0, 0, 0, 0.5**0.5, 0.5**0.5] for tick in own]
        np.testing.assert_allclose(episode["observation/tool"], poses, atol=1e-9)
    assert rollmill.verify(url, against_sources=True, workers=0)["ok"]


@pytest.mark.parametrize("layout", [("1.bag", "2.bag"), ("a/1.bag", "z/2.bag")])
def test_logs_hide_no_dataset_beside_them(tmp_path, url, layout):
    (lab := tmp_path / "lab/m").mkdir(parents=True)
    write_lerobot(lab)
    for name in (*layout, "m/3.bag"):
        (lab.parent / name).parent.mkdir(exist_ok=True)
        write_log(lab.parent / name, "bag")
    (lab / "notes.txt").write_text("none")
    receipt = rollmill.convert(lab.parent, url, mapping=MAPPING, workers=0, progress=False)
    assert [(each["name"], each["format"]) for each in receipt["datasets"]] == [("lab", "ros"), ("m/arm", "lerobot")]
    assert (receipt["datasets"][0]["converted"], receipt["ignored"]) == (3, [str(lab / "notes.txt")])

    receipt = rollmill.convert(lab.parent, tmp_path / "unmapped", workers=0, progress=False)
    assert ([each["name"] for each in receipt["datasets"]], receipt["ignored_files"]) == (["m/arm"], 2)


def test_a_corpus_among_its_logs_gains_only_the_new_one(tmp_path):
    for count in (1, 2):
        write_log(tmp_path / f"take_{count}")
        corpus, receipt = convert(tmp_path, tmp_path / "corpus", mapping=MAPPING)
        assert (len(corpus), len(corpus.datasets), receipt["converted"]) == (count, 1, 1)


@pytest.mark.parametrize("kind", ["sqlite3", "mcap"])
def test_a_folder_that_lost_power_gives_what_is_whole(tmp_path, url, kind):
    log = write_log(tmp_path / "log", kind, range(3000))
    (log / "metadata.yaml").unlink()
    (part,) = log.iterdir()
    part.rename(part := log / f"log_0{part.suffix}")
    part.write_bytes(part.read_bytes()[: part.stat().st_size * 4 // 5])
    (episode,), receipt = convert(log, url, mapping=MAPPING)
    assert 500 < len(episode["action"]) < 3000
    assert episode["action"].tolist() == list(range(len(episode["action"])))
    assert "cut short" in str(receipt["warnings"])


def test_rows_that_wait_in_a_journal_are_read(tmp_path, url):
    (part,) = write_log(tmp_path / "live", "sqlite3").glob("*.db3")
    with closing(sqlite3.connect(part, isolation_level=None)) as database:
        database.executescript(
            "CREATE TABLE late AS SELECT * FROM messages WHERE timestamp >= 2e9;"
            "DELETE FROM messages WHERE timestamp >= 2e9;"
            "PRAGMA journal_mode = WAL; INSERT INTO messages SELECT * FROM late"
        )
        log = shutil.copytree(part.parent, tmp_path / "log")
    (episode,), _ = convert(log, url, mapping=MAPPING)
    assert episode["action"].tolist() == list(range(30))


def test_the_draft_converts_and_has_the_joints_of_both_publishers(tmp_path, url):
    log = write_log(tmp_path / "log", "sqlite3")
    report = rollmill.scan(log)
    assert {"name": "/cmd", "type": "std_msgs/msg/Float32", "count": 30, "rate": 10} in report["fields"]
    (episode,) = convert(log, url, mapping=report["mapping"])[0]
    assert (episode["observation/state"][4].tolist(), episode.instruction) == ([4, -4, 2], "stack")


@pytest.mark.parametrize(
    ("column", "definition", "message"),
    [
        ("/joint_state.position", None, "Did you mean '/joint_states'"),
        ("/joint_states.positon", None, "Did you mean 'position'"),
        ({"from": "/joint_states.position", "joints": ["grp"]}, None, "Did you mean 'grip'"),
        ("/cmd.data", "std_msgs/Float32 data", "contain themselves"),
        ("/cmd.data", "string[999999999] data", "more than 100,000 fields"),
    ],
)
def test_bad_input_is_explained(tmp_path, url, column, definition, message):
    log = write_log(tmp_path / "log.bag", "bag", definition=definition)
    with pytest.raises(SourceError, match=message):
        convert(log, url, mapping={"fps": 10, "columns": {"action": column}})


@pytest.mark.parametrize("name", ["pr2-joints", "rosbag2-arrays", "turtlesim-lz4"])
def test_a_public_log_scans_to_its_counts_and_its_draft_converts(name, url):
    if not SHARED or not (folder := SHARED / f"datasets-next/public-ros-{name}").exists():
        pytest.skip("there are no sample datasets: set ROLLMILL_TEST_DATA")
    about = json.loads((folder / "about.json").read_text())
    report = rollmill.scan(folder / about["path"])
    assert {each["name"]: {"type": each["type"], "messages": each["count"]} for each in report["fields"]} == about[
        "topics"
    ]
    assert len(convert(folder / about["path"], url, mapping=report["mapping"])[0]) == 1


def test_the_draft_takes_the_widest_command_as_the_action(tmp_path):
    with (tmp_path / "log.mcap").open("wb") as file:
        (writer := Writer(file)).start()
        channel = writer.register_channel("/command", "json", 0)
        for tick in range(1, 10):
            data = json.dumps({"mode": 1, "target": [tick, 2, 3], "grip": 0.5}).encode()
            writer.add_message(channel, tick * 10**8, data, 0)
        writer.finish()
    assert rollmill.scan(tmp_path / "log.mcap")["mapping"]["columns"] == {
        "info/command_mode": "/command.mode",
        "action": "/command.target",
        "info/command_grip": "/command.grip",
    }


@pytest.mark.parametrize("encoding", ["ros1", "cdr", "big-endian cdr"])
def test_messages_that_look_alike_keep_their_own_joints_stamps_and_pictures(tmp_path, url, encoding):
    """Every third has its joints in another order, in as many bytes. The recorder's clock runs twice as fast."""
    is_ros1 = encoding == "ros1"
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    serialize = store.serialize_ros1 if is_ros1 else partial(store.serialize_cdr, little_endian=encoding == "cdr")
    state, picture = "sensor_msgs/msg/JointState", "sensor_msgs/msg/CompressedImage"
    frames = np.random.default_rng(0).integers(0, 256, (20, 16, 16, 3), np.uint8)
    files = [simplejpeg.encode_jpeg(frame, 50 + tick) for tick, frame in enumerate(frames)]
    log = tmp_path / "log.bag" if is_ros1 else tmp_path / "log"
    with rosbag1.Writer(log) if is_ros1 else rosbag2.Writer(log, version=9) as writer:
        topics = {kind: writer.add_connection(f"/{kind[16:]}", kind, typestore=store) for kind in (state, picture)}
        for tick, file in enumerate(files):
            stamp = store.types["builtin_interfaces/msg/Time"](5 + tick // 10, tick % 10 * 10**8)
            header = store.types["std_msgs/msg/Header"](*[tick] * is_ros1, stamp, "base")
            way = -1 if tick % 3 == 2 else 1
            values = np.array([tick, -tick], float)[::way].copy()
            fields = {state: (["a", "b"][::way], values, values * 2, values[:0])}
            fields[picture] = "jpeg", np.frombuffer(file, np.uint8)
            for kind, topic in topics.items():
                writer.write(topic, (5 + tick) * 2 * 10**8, serialize(store.types[kind](header, *fields[kind]), kind))
    columns = {"observation/state": "/JointState.position", "observation/image": "/CompressedImage"}
    columns["action"] = {"from": "/JointState.velocity", "joints": ["b"]}

    (episode,), _ = convert(log, url, mapping={"fps": 10, "columns": columns})

    assert episode["observation/state"].tolist() == [[tick, -tick] for tick in range(20)]
    assert episode["action"].tolist() == [[-2 * tick] for tick in range(20)]
    np.testing.assert_array_equal(episode["observation/image"], list(map(simplejpeg.decode_jpeg, files)))


def test_a_long_log_is_fetched_once(tmp_path, url, s3, bucket):
    with (path := tmp_path / "log.mcap").open("wb") as file:
        (writer := Writer(file, chunk_size=2**14, compression=CompressionType.NONE)).start()
        command, task = (writer.register_channel(topic, "json", 0) for topic in ("/command", "/task"))
        for tick in range(1, 1001):
            writer.add_message(command, tick * 10**8, json.dumps({"x": tick, "note": " " * 4000}).encode(), 0)
        writer.add_message(task, 10**11, b'{"data": "stack"}', 0)
        writer.finish()
    mapping = {"fps": 10, "instruction": "/task.data", "columns": {"action": "/command.x"}}
    with Proxy(s3) as proxy:
        source = s3.upload(path, f"{bucket}/log.mcap")
        (episode,), receipt = convert(source, url, mapping=mapping, source_options=proxy.options)
    assert (episode["action"].tolist(), episode.instruction) == (list(range(1, 1001)), "stack")
    assert (list(receipt["fields"]), receipt["warnings"]) == (["/command.x", "/task.data"], [])
    assert 1 <= proxy.downloaded / path.stat().st_size < 1.2


def test_one_element_of_a_shared_topic_is_always_the_same_joint(tmp_path, url):
    mapping = {"fps": 10, "columns": {"action": "/joint_states.position.0"}}
    (episode,), receipt = convert(write_log(tmp_path / "log", ticks=range(5)), url, mapping=mapping)
    assert episode["action"].tolist() == [0, 1, 2, 3, 4]
    assert "list other joints" in str(receipt["warnings"])


def test_chosen_joints_join_other_topics_and_keep_every_sample(tmp_path, url):
    columns = {
        "action": {"from": ["/joint_states.position", "/cmd.data"], "joints": ["grip", "b"]},
        "info/fast": {"from": "/joint_states.position", "joints": ["b", "a"], "sample": "all"},
        "info/tool": {"from": "/tf", "frames": ["base", "tool"], "optional": True},
    }
    (episode,), _ = convert(write_log(tmp_path / "a.bag", "bag", range(5)), url, mapping={"fps": 5, "columns": columns})
    assert episode["action"].tolist() == [[0, 0, 0], [1, -2, 2], [2, -4, 4]]
    assert episode["info/fast"][1].tolist() == [[-1, 1], [-2, 2]]
    assert "info/tool" not in episode


def test_a_topic_that_speaks_once_does_not_silently_end_the_episode(tmp_path, url):
    mapping = {"fps": 10, "columns": {"action": "/cmd.data", "info/task": "/task.data"}}
    (warning,) = convert(write_log(tmp_path / "log"), url, mapping=mapping)[1]["warnings"]
    assert "under half of the time of 'action'" in warning
    assert "'info/task' is the shortest" in warning


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"instruction": "tsak.data"}, "no topic 'tsak'. Did you mean '/task'"),
        ({"columns": {"action": "/joint_states.position[0:1]"}}, "Choose joints with `joints`"),
        ({"columns": {"action": {"from": "/cmd.data", "joints": ["a"]}}}, "/cmd has no joint 'a'"),
        ({"columns": {"action": {"from": "/tf", "frames": ["base", "tool"], "sample": "interpolate"}}}, "quaternion"),
    ],
)
def test_what_a_log_cannot_give_is_refused_with_the_way_round(tmp_path, url, keys, message):
    with pytest.raises((SourceError, UsageError), match=message):
        convert(write_log(tmp_path / "log", ticks=range(3)), url, mapping=MAPPING | keys)
