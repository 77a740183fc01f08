"""TFDS folders, written from the format's description: TensorFlow is too large to install for tests."""

import json
import struct
import zlib

import google_crc32c
import imagecodecs
import numpy as np
import simplejpeg

from support.sources import Written, frames, numbers


def varint(value):
    value, out = int(value) % 2**64, bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def feature(values):
    """A list is byte strings, an array numbers, and bytes a message that is already encoded."""
    if isinstance(values, bytes):
        return values
    if isinstance(values, list):
        return field(1, b"".join(field(1, value) for value in values))
    if values.dtype.kind == "f":
        return field(2, field(1, values.astype("<f4").tobytes()))
    return field(3, field(1, b"".join(map(varint, values.flat))))


def example(features):
    entries = (field(1, field(1, key.encode()) + field(2, feature(values))) for key, values in features.items())
    return field(1, b"".join(entries))


def record(payload):
    def checksum(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)

    length = struct.pack("<Q", len(payload))
    return length + checksum(length) + payload + checksum(payload)


def tensor(dtype, *shape, kind="tensor", **settings):
    return {kind: {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))} if shape else {}, **settings}}


def group(features):
    return {"featuresDict": {"features": features}}


def sequence(node):
    return {"sequence": {"feature": node, "length": "-1"}}


def write_tfds(path, steps, splits, outer=None):
    """`steps` and `outer` are feature nodes by name. `splits` gives each split's shards, as lists of examples."""
    path.mkdir(parents=True)
    (path / "features.json").write_text(json.dumps(group({"steps": sequence(group(steps)), **(outer or {})})))
    listed = [{"name": name, "shardLengths": [str(len(shard)) for shard in shards]} for name, shards in splits.items()]
    (path / "dataset_info.json").write_text(json.dumps({"name": "toy", "version": path.name, "splits": listed}))
    for name, shards in splits.items():
        for number, shard in enumerate(shards):
            with open(path / f"toy-{name}.tfrecord-{number:05}-of-{len(shards):05}", "wb") as file:
                file.writelines(record(example(features)) for features in shard)
    return path


def write_rlds(folder, shards=(("val", 1), ("train", 2), ("train", 1)), steps=3, picture=(32, 48), version="1.0.0"):
    observation = {
        "image": tensor("uint8", *picture, 3, kind="image"),
        "depth": tensor("uint16", 16, 16, 1, kind="image"),
        "state": tensor("float64", 3, encoding="zlib") | {"description": "metres"},
    }
    described = {"observation": group(observation), "action": tensor("float32", 2), "reward": tensor("float32")}
    described |= dict.fromkeys(("is_first", "is_last", "is_terminal"), tensor("bool"))
    described |= {"language_instruction": {"text": {}}, "tick": tensor("int64")}
    splits, episodes = {}, []
    for split, count in shards:
        splits.setdefault(split, []).append(shard := [])
        for n in range(len(episodes), len(episodes) + count):
            rows = np.arange(steps + n % 3)
            columns = {
                "observation/image": frames(n, len(rows), *picture),
                "observation/depth": frames(n, len(rows), 16, 16)[..., :1].astype(np.uint16) * 250,
                "observation/state": numbers(n, len(rows), 3, dtype=float),
                "action": numbers(n + 1, len(rows), 2),
                "reward": numbers(n + 2, len(rows)),
                "terminated": (rows == rows[-1]) & (n % 2 == 0),
                "info/is_first": rows == 0,
                "info/is_last": rows == rows[-1],
                "info/language_instruction": np.array([f"task {n}"] * len(rows)),
                "info/tick": rows - 2**62 - 1,
            }
            stored = {name.removeprefix("info/"): values for name, values in columns.items()}
            stored["is_terminal"] = stored.pop("terminated")
            for name, encode in {
                "observation/image": lambda frame: simplejpeg.encode_jpeg(frame, 95),
                "observation/depth": lambda frame: imagecodecs.png_encode(frame[..., 0]),
                "observation/state": lambda row: zlib.compress(row.tobytes()),
                "language_instruction": str.encode,
            }.items():
                stored[name] = list(map(encode, stored[name]))
            shard.append({f"steps/{name}": values for name, values in stored.items()} | {"episode_id": np.array([n])})
            episodes.append(columns)
    path = write_tfds(folder / "toy" / version, described, splits, {"episode_id": tensor("int32")})
    said = [f"task {n}" for n in range(len(episodes))]
    return Written(path, episodes, min(path.glob("*train*")), ("observation/image",), instructions=said)
