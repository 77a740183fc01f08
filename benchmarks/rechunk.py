"""Rechunking camera frames from Blosc LZ4 to zstd, beside the codecs alone, zarr's own copy and TensorStore."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numcodecs
import numpy as np
import zarr

import rollmill
from rollmill.operators.transforms.resample import blend

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target
from .inputs import camera_frames

FLOOR, ZARR, TENSORSTORE = "codecs and files alone", "zarr.from_array", "TensorStore"
_CHUNK_BYTES = 2_000_000
_DISTINCT_FRAMES = 161
_LEVEL = 3


@contextlib.contextmanager
def _prepare(size: tuple[int, int], rows: int, old_rows: int, setting: Setting) -> Iterator[dict[str, Contender]]:
    import tensorstore

    numcodecs.blosc.use_threads = False
    frames = np.concatenate([blend(frame[None], *size) for frame in camera_frames(setting, _DISTINCT_FRAMES)])
    source = setting.scratch / "source.zarr"
    rows = max(1, round(rows * setting.scale / old_rows)) * old_rows
    old_codec, new_codec = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.NOSHUFFLE), numcodecs.Zstd(_LEVEL)
    old_chunks, new_chunks = ((count, *frames.shape[1:]) for count in (old_rows, _CHUNK_BYTES // frames[0].nbytes))
    old = zarr.create_array(
        source, shape=(rows, *old_chunks[1:]), chunks=old_chunks, dtype="u1", compressors=old_codec, zarr_format=2
    )
    for start in range(0, rows, old_rows):
        old[start : start + old_rows] = frames[np.arange(start, start + old_rows) % len(frames)]
    del frames
    options = {"chunk_size": _CHUNK_BYTES, "compression": f"zstd:{_LEVEL}", "workers": 0, "progress": False}

    def ours(output: Path) -> Done:
        rollmill.rechunk(source, output, **options)
        return Done(rows)

    def in_place(output: Path) -> Done:
        shutil.copytree(source, output, copy_function=os.link, dirs_exist_ok=True)
        started = time.process_time()
        rollmill.rechunk(output, **options)
        return Done(rows, time.process_time() - started)

    def floor(output: Path) -> Done:
        """Each old chunk is decoded straight into the one buffer that the new chunks are encoded from."""
        step, held, names = new_chunks[0], 0, itertools.count()
        buffer = np.empty((old_rows + step, *old_chunks[1:]), np.uint8)
        for number in range(rows // old_rows):
            old_codec.decode((source / f"{number}.0.0.0").read_bytes(), buffer[held : held + old_rows])
            held += old_rows
            done = held if number == rows // old_rows - 1 else held - held % step
            for start in range(0, done, step):
                (output / f"{next(names)}.0.0.0").write_bytes(new_codec.encode(buffer[start : min(start + step, done)]))
            if done:
                buffer[: held - done], held = buffer[done:held], held - done
        return Done(rows)

    def with_zarr(output: Path) -> Done:
        zarr.from_array(output, data=old, chunks=new_chunks, compressors=new_codec, zarr_format=2)
        return Done(rows)

    def with_tensorstore(output: Path) -> Done:
        def spec(folder: Path) -> dict[str, object]:
            context = {"data_copy_concurrency": {"limit": 1}}
            return {"driver": "zarr", "kvstore": {"driver": "file", "path": str(folder)}, "context": context}

        layout = {
            "shape": old.shape,
            "chunks": new_chunks,
            "dtype": "|u1",
            "compressor": {"id": "zstd", "level": _LEVEL},
        }
        new = tensorstore.open(spec(output) | {"metadata": layout}, create=True).result()
        stored, step = tensorstore.open(spec(source)).result(), 32 * new_chunks[0]
        for start in range(0, rows, step):  # In whole new chunks, so that none is written twice.
            part = slice(start, min(start + step, rows))
            new[part].write(stored[part].read().result()).result()
        return Done(rows)

    yield {
        ROLLMILL: ours,
        "rollmill in place, verified": in_place,
        FLOOR: floor,
        ZARR: with_zarr,
        TENSORSTORE: with_tensorstore,
    }


_TARGETS = (Target(FLOOR, 1.25), Target(ZARR, 1), Target(TENSORSTORE, 1))
BENCHMARKS = [
    Benchmark("rechunk 640×480", "frame", partial(_prepare, (480, 640), 1100, 5), _TARGETS),
    Benchmark("rechunk 84×84", "frame", partial(_prepare, (84, 84), 48_000, 161), _TARGETS),
]
