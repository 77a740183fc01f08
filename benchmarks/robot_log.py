"""Converting a 1 GB MCAP log of two JPEG cameras and joints, beside rosbags reading and decoding it.

`python -m benchmarks.robot_log [GB]` checks memory and fetched bytes, from disk and from S3, at any size.
"""

from __future__ import annotations

import argparse
import multiprocessing
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg

import rollmill
from rollmill.operators.units import format_size

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target, own_peak_bytes
from .inputs import Proxy, camera_frames, running_server

_BYTES = 10**9
_MOST_MEMORY, _MOST_FETCHED = 10**9, 1.2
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
            now = 10**9 + tick * 10**9 // 120
            header = types["std_msgs/msg/Header"](types["builtin_interfaces/msg/Time"](*divmod(now, 10**9)), "")
            message = types[state](header, list("abcdefg"), *np.full((3, 7), float(tick)))
            writer.write(joints, now, store.serialize_cdr(message, state))
            if tick % 4 == 0:
                data = store.serialize_cdr(types[picture](header, "jpeg", files[tick // 4 % 10]), picture)
                for camera in cameras:
                    writer.write(camera, now, data)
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

    def copy(output: Path) -> Done:
        with AnyReader([path]) as reader, (output / "pictures").open("wb") as file:
            for connection, _time, data in reader.messages():
                message = reader.deserialize(data, connection.msgtype)
                file.write(getattr(message, "data", b""))
        return Done(steps)

    yield {ROLLMILL: convert, "rosbags": read, "rosbags, and write the pictures": copy}


BENCHMARKS = [Benchmark("convert a robot log", "step", _prepare, (Target("rosbags", 1.3),))]


def _convert_alone(source: str, output: Path, options: dict[str, str] | None) -> tuple[float, int]:
    """CPU seconds and peak bytes, of a process that does nothing else."""
    started = time.process_time()
    rollmill.convert(source, output, mapping=MAPPING, source_options=options, workers=0, progress=False)
    seconds = time.process_time() - started
    shutil.rmtree(output)
    return seconds, own_peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.robot_log", description=__doc__)
    parser.add_argument("gigabytes", type=float, nargs="?", default=1.0, help="needs four times that below TMPDIR")
    gigabytes, is_met = parser.parse_args().gigabytes, True
    with tempfile.TemporaryDirectory(prefix="rollmill-benchmark-") as folder, running_server() as server:
        path, steps = write_log(Setting(Path(folder), None, gigabytes))
        size = sum(file.stat().st_size for file in path.iterdir())
        print(f"{format_size(size)}, {steps:,} steps", flush=True)
        url = server.upload(path, f"{server.new_bucket()}/log")
        with Proxy(server) as proxy:
            for place, source, options in (("disk", str(path), None), ("S3", url, proxy.options)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, peak = pool.submit(_convert_alone, source, Path(folder, "corpus"), options).result()
                print(f"from {place}: {seconds:.1f} CPU seconds, peak memory {format_size(peak)}", flush=True)
                is_met &= peak < _MOST_MEMORY
        print(f"fetched {proxy.downloaded / size:.3f} times its size, in {len(proxy.requests):,} requests")
    if not is_met or proxy.downloaded > _MOST_FETCHED * size:
        sys.exit(f"Missed: expected under {format_size(_MOST_MEMORY)}, and at most {_MOST_FETCHED} times its size.")


if __name__ == "__main__":
    main()
