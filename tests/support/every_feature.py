"""A small corpus with every codec, kind of column and table.

`python -m support.every_feature data/corpus-vN`, in `tests`, writes the copy that is kept for a new format version.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import fsspec
import imagecodecs
import numpy as np

import rollmill
from support.sources.aloha import write_aloha
from support.sources.lerobot import CAMERA, editing, write_lerobot
from support.sources.replay_buffer import add_pictures, write_zarr
from support.videos import moving_frames, write_video

QUIET = {"workers": 0, "progress": False}
VIDEO_CODECS = ("h264", "hevc", "av1", "vp9", "ffv1")
COMPRESSIONS = {"blosc": "blosc:lz4", "lz4": "lz4", "none": "none"}


def ramp(*shape, start=0, dtype="float32"):
    return (np.arange(np.prod(shape)).reshape(shape) % 251 + start).astype(dtype)


def columns_of_every_kind(number):
    return {
        "observation/joints": ramp(4, 2, 3, start=number),
        "observation/cloud": ramp(4, 400, 3, start=number),
        "observation/depth": ramp(4, 16, 16, start=number, dtype="uint16"),
        **{f"observation/{name}": ramp(4, 16, 16, 3, start=number, dtype="uint8") for name in ("zstd", *COMPRESSIONS)},
        "action/0": ramp(3, start=number, dtype="int8"),
        "action/1": ramp(3, 2, dtype="float16"),
        "reward": [0.0, 0.5, float(number)],
        "terminated": [False, False, True],
        "info/gaps": [None, 1, None, 3],
        "info/contacts": [ramp(rows, 2) for rows in range(3)],
        "info/text": ["", "grasp", "öffnen ✓"],
        "info/bytes": [b"", b"\x00\xff", b"raw"],
        "info/phase": ramp(3, dtype="complex64") * 1j,
        "info/day": np.array(["2020-01-01", "2020-01-02", "2020-01-03"], "datetime64[D]"),
    }


def _write_arrays(url):
    with rollmill.Writer(url, name="kinds", metadata={"fps": 20, "rig": {"arms": 2}}) as writer:
        for number in range(4):
            metadata = {"operator": number, "model": "<mujoco/>" * 200}
            described = {"seed": 2**64 - 1 - number, "instruction": "lift", "success": number > 1, "splits": ["train"]}
            writer.add(columns_of_every_kind(number), key=f"take/{number}", metadata=metadata, **described)
        writer.add({"observation/joints": ramp(1, 2, 3), "reward": []}, key="no steps")
    patterns = {f"observation/{name}": codec for name, codec in COMPRESSIONS.items()}
    rollmill.optimize(url, compression=patterns, chunks={"observation/cloud": "2,200"}, **QUIET)
    images = {"jpeg": "jpeg", "jpeg2000": "jpeg2000", **{codec: f"video:{codec}" for codec in VIDEO_CODECS}}
    with rollmill.Writer(url, name="codecs", images={f"observation/{k}": v for k, v in images.items()}) as writer:
        for rows in (3, 10):
            writer.add({"observation": dict.fromkeys(images, moving_frames(rows)), "action": ramp(rows)}, key=str(rows))


def _write_sources(folder):
    """For what only arrives encoded: exchanged colours, JPEG XL, B-frames and depth video."""
    write_aloha(folder, names=("episode_0", "episode_1", "episode_2"), compressed=True)
    (folder / "fold_towel/episode_1.hdf5").write_bytes(b"damaged")
    write_zarr(folder / "umi.zarr", {"data/action": ramp(3, 2), "meta/episode_ends": np.array([3])})
    add_pictures(folder / "umi.zarr", "data/camera", moving_frames(3), "imagecodecs_jpegxl", imagecodecs.jpegxl_encode)
    for name in ("b-frames", "depth"):
        (folder / name).mkdir()
    write_lerobot(folder / "b-frames", lengths=(7, 5))
    depth = write_lerobot(folder / "depth", "v2.1", lengths=(4,)).path
    lossless = {"x265-params": "log-level=none:lossless=1:pools=none", "pixels": "gray12le", "given": "gray12le"}
    write_video(next(depth.rglob("*.mp4")), ramp(4, 16, 80, dtype="uint16") * 16, "libx265", 30, **lossless)
    with editing(depth / "meta/info.json") as info:
        info["features"][CAMERA]["info"] = {"video.is_depth_map": True, "depth_unit": "m", "video.depth_max": 4}


def write_every_feature(url):
    rollmill.collect("CartPole-v1", url, 8, max_steps=20, where="num_steps > 18", **QUIET)
    _write_arrays(url)
    with tempfile.TemporaryDirectory() as folder:
        _write_sources(Path(folder))
        fsspec.filesystem("memory").put(f"{folder}/", "/sources", recursive=True)  # So that no local path is stored.
    rollmill.convert("memory://sources", url, on_error="skip", **QUIET)
    rollmill.tag(url, "before-edits")
    with rollmill.edit(url) as edit:
        edit.delete(["kinds/take/0"])
        edit.relabel(["kinds/take/1"], instruction="lower", metadata={"checked": True})
        edit.add_pair("kinds/take/2", ("kinds/take/3", 1, 3), votes=(2, 0.5), priors=((1, 2), (3, 4)))
        edit.set_capacity(episodes=len(rollmill.open(url)) - 2)
    rollmill.gc(url, older_than=0, force=True)


if __name__ == "__main__":
    with mock.patch(
        "rollmill.operators.corpus.index.sorted_table.MAX_PART_BYTES", 400
    ):  # So many parts that a page lists them.
        write_every_feature(sys.argv[1])


def write_later_codecs(url):
    """Differences and stacked frames, which `data/corpus-v2-codecs` was written with. Both are lossless here."""
    frames = np.random.default_rng(0).integers(0, 255, (8, 16, 16), np.uint8)
    stacks = np.stack([frames[start : start + 4] for start in range(5)])
    with rollmill.Writer(url, name="differences") as writer:
        writer.add({"observation": frames[:5], "action": np.arange(4)}, key="0")
    rollmill.optimize(url, chunks="4", compression="delta", **QUIET)
    with rollmill.Writer(url, name="stacks", images={"observation/stack": "video:ffv1"}) as writer:
        writer.add({"observation/stack": stacks, "action": np.arange(4)}, key="0")
    return frames[:5], stacks
