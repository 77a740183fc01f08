"""Robot logs, written by rosbags."""

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore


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
