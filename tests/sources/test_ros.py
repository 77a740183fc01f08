"""Robot logs, written by rosbags."""

import json

import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore
from support.samples import SHARED
from support.source_contract import SourceContract
from support.sources import Written, convert

import rollmill
from rollmill.errors import SourceError
from rollmill.operators.sources.mapping.schema import EpisodeMapping
from rollmill.operators.sources.ros.source import RosSource

pytestmark = pytest.mark.slow
MAPPING = {"fps": 10, "columns": {"observation/state": "/joint_states.position", "action": "/cmd.data"}}


def write_log(path, kind="mcap", ticks=range(30), definition=None):
    """Ten ticks a second. An arm and a gripper share a topic, and /run is true in ticks 5 to 14 and from 20."""
    store = get_typestore(Stores.ROS1_NOETIC if kind == "bag" else Stores.ROS2_HUMBLE)
    types = {name.rpartition("/")[2]: type for name, type in store.types.items() if "_msgs" in name}
    if kind == "bag":
        writer, serialize = rosbag1.Writer(path), store.serialize_ros1
        writer.chunk_threshold = 1000
    else:
        plugin = rosbag2.StoragePlugin[kind.upper()]
        writer, serialize = rosbag2.Writer(path, version=9, storage_plugin=plugin), store.serialize_cdr
    connections = {}

    def say(topic, tick, message):
        if topic not in connections:
            how = {"typestore": store}
            if definition and topic == "/cmd":
                how = {"msgdef": definition, "md5sum": "0"}
            connections[topic] = writer.add_connection(topic, message.__msgtype__, **how)
        writer.write(connections[topic], 10**9 + tick * 10**8, serialize(message, message.__msgtype__))

    def header(frame=""):
        stamp = store.types["builtin_interfaces/msg/Time"](0, 0)
        return types["Header"](*[0] * (kind == "bag"), stamp, frame)

    def link(parent, child, x, turn):
        pose = types["Transform"](types["Vector3"](x, 0, 0), types["Quaternion"](*turn))
        return types["TFMessage"]([types["TransformStamped"](header(parent), child, pose)])

    with writer:
        say("/task", 0, types["String"]("stack"))
        if kind != "bag":
            say("/tf_static", 0, link("world", "base", 1, (0, 0, 0.5**0.5, 0.5**0.5)))
        for tick in ticks:
            for names, values in ((["a", "b"], [tick, -tick]), (["grip"], [tick / 2])):
                state = types["JointState"](header(), names, np.array(values, float), np.empty(0), np.empty(0))
                say("/joint_states", tick, state)
            say("/cmd", tick, types["Float32"](tick))
            say("/run", tick, types["Bool"](5 <= tick < 15 or tick >= 20))
            if kind != "bag":
                say("/tf", tick, link("base", "tool", tick, (0, 0, 0, 1)))
    return path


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
