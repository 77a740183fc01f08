"""Converting raw frames from HDF5: on one core, on two workers, and from a distant bucket."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numcodecs
import numpy as np
import simplejpeg

import rollmill
from rollmill.pipelines.runtime.ray.session import ray_session

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target
from .inputs import camera_frames, distant_s3, psnr

COLUMN = "observation/camera"
_STEPS = 100
_DEMOS = 12  # 1.1 GB at 640×480.


def _write_source(setting: Setting) -> tuple[Path, int]:
    demos, frames = max(2, round(_DEMOS * setting.scale)), camera_frames(setting, _STEPS)
    with h5py.File(path := setting.scratch / "demos.hdf5", "w") as file:
        for number in range(demos):
            file[f"data/demo_{number}/actions"] = np.zeros((_STEPS, 14), "float32")
            file[f"data/demo_{number}/obs/camera"] = np.roll(frames, 16 * number, axis=2)
    return path, demos * _STEPS


def _jpeg(frame: np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(frame, 90, colorsubsampling="420")


def _first_frames(source: Path) -> np.ndarray:
    with h5py.File(source) as file:
        return file["data/demo_0/obs/camera"][:10]


@contextmanager
def _one_core(images: str, encode: Callable[[np.ndarray], bytes], setting: Setting) -> Iterator[dict[str, Contender]]:
    source, frames = _write_source(setting)
    sample = _first_frames(source) if images == "jpeg" else None

    def convert(output: Path) -> Done:
        rollmill.convert(source, output / "corpus", images=images, workers=0, progress=False)
        stored = partial(rollmill.open(output / "corpus")[0].read, COLUMN, 0, 10)
        return Done(frames, psnr=None if sample is None else lambda: psnr(sample, stored()))

    def floor(_: Path) -> Done:
        with h5py.File(source) as file:
            for demo in file["data"].values():
                camera = demo["obs/camera"]
                for start in range(0, _STEPS, 10):
                    for frame in camera[start : start + 10]:
                        encode(frame)
        if sample is None:
            return Done(frames)
        return Done(frames, psnr=lambda: psnr(sample, [simplejpeg.decode_jpeg(encode(frame)) for frame in sample]))

    yield {ROLLMILL: convert, "floor": floor}


def _converter(source: Any, frames: int, **options: Any) -> Contender:
    def convert(output: Path) -> Done:
        started = time.perf_counter()
        rollmill.convert(source, output / "corpus", progress=False, **options)
        return Done(frames, time.perf_counter() - started)

    return convert


def _encode_demo(source: Path, row: dict[str, Any]) -> list[dict[str, Any]]:
    with h5py.File(source) as file:
        demo, codec = file[f"data/demo_{row['id']}"], numcodecs.Zstd(3)
        steps = zip(demo["obs/camera"], demo["actions"][:], strict=True)
        return [{"camera": codec.encode(frame), "action": action} for frame, action in steps]


def _with_ray_data(source: Path, frames: int, output: Path) -> Done:
    """The same frames and codec into Parquet, with no checksums, index or commit."""
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    demos = ray.data.range(frames // _STEPS, override_num_blocks=frames // _STEPS)
    demos.flat_map(partial(_encode_demo, source)).write_parquet(str(output), compression="none", use_dictionary=False)
    return Done(frames)


@contextmanager
def _two_workers(setting: Setting) -> Iterator[dict[str, Contender]]:
    source, frames = _write_source(setting)
    with ray_session(None, 2):  # Ray's start-up is left out.
        yield {
            ROLLMILL: _converter(source, frames, workers=2),
            "one worker": _converter(source, frames, workers=1),
            "Ray Data on two": partial(_with_ray_data, source, frames),
        }


@contextmanager
def _distant(setting: Setting) -> Iterator[dict[str, Contender]]:
    source, frames = _write_source(setting)
    with distant_s3(seconds=0.03) as (near, far):
        url = near.upload(source, f"{near.new_bucket()}/demos.hdf5")
        yield {
            ROLLMILL: _converter(url, frames, workers=0, source_options=far.options),
            "from local disk": _converter(source, frames, workers=0),
        }


BENCHMARKS = [
    Benchmark(
        "convert HDF5, lossless",
        "frame",
        partial(_one_core, "lossless", numcodecs.Zstd(3).encode),
        (Target("floor", 1.25),),
    ),
    Benchmark("convert HDF5 to JPEG", "frame", partial(_one_core, "jpeg", _jpeg), (Target("floor", 1.25),)),
    Benchmark("convert HDF5 on two workers", "frame", _two_workers, (Target("one worker", 1 / 1.7),), "wall"),
    Benchmark("convert HDF5 from S3, 30 ms away", "frame", _distant, (Target("from local disk", 1 / 0.75),), "wall"),
]
