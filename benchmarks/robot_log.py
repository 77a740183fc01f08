"""Converting a 1 GB MCAP log of two JPEG cameras and joints, beside rosbags reading and decoding it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg

import rollmill

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target
from .inputs import camera_frames

_BYTES = 10**9
_COLUMNS = {"observation/front": "/front", "observation/wrist": "/wrist", "observation/state": "/joints.position"}
MAPPING = {"fps": 30, "columns": _COLUMNS}


def write_log(setting: Setting) -> tuple[Path, int]:
    """Cameras at 30 Hz, and seven joints at 120 Hz."""
    from rosbags.rosbag2 import StoragePlugin, Writer
    from rosbags.typesys import Stores, get_typestore

    store, path = get_typestore(Stores.ROS2_HUMBLE), setting.scratch / "log"
    types: Any = store.types
    files = [np.frombuffer(simplejpeg.encode_jpeg(frame, 90), np.uint8) for frame in camera_frames(setting, 10)]
    steps = max(2, round(_BYTES * setting.scale / 2 / np.mean([len(file) for file in files])))
    picture, state = "sensor_msgs/msg/CompressedImage", "sensor_msgs/msg/JointState"
    with Writer(path, version=9, storage_plugin=StoragePlugin.MCAP) as writer:
        cameras = [writer.add_connection(topic, picture, typestore=store) for topic in ("/front", "/wrist")]
        joints = writer.add_connection("/joints", state, typestore=store)
        for tick in range(4 * steps):
            time = 10**9 + tick * 10**9 // 120
            header = types["std_msgs/msg/Header"](types["builtin_interfaces/msg/Time"](*divmod(time, 10**9)), "")
            message = types[state](header, list("abcdefg"), *np.full((3, 7), float(tick)))
            writer.write(joints, time, store.serialize_cdr(message, state))
            if tick % 4 == 0:
                data = store.serialize_cdr(types[picture](header, "jpeg", files[tick // 4 % 10]), picture)
                for camera in cameras:
                    writer.write(camera, time, data)
    return path, steps


@contextmanager
def _prepare(setting: Setting) -> Iterator[dict[str, Contender]]:
    from rosbags.highlevel import AnyReader

    path, steps = write_log(setting)

    def convert(output: Path) -> Done:
        rollmill.convert(path, output / "corpus", mapping=MAPPING, workers=0, progress=False)
        return Done(steps)

    def read(_: Path) -> Done:
        with AnyReader([path]) as reader:
            for connection, _time, data in reader.messages():
                reader.deserialize(data, connection.msgtype)
        return Done(steps)

    yield {ROLLMILL: convert, "rosbags": read}


BENCHMARKS = [Benchmark("robot-log", "step", _prepare, (Target("rosbags", 1.3),))]
