"""Compacting small shards of JPEG frames, beside a plain copy of the same files that checksums them."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash

import rollmill
from rollmill.operators.codecs.chunk import Codec, encode
from rollmill.operators.codecs.encoded import jpeg_column
from rollmill.operators.model.schema import ColumnType

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target

_FLOOR = "copy and checksum"
_EPISODES, _EPISODES_PER_SHARD, _STEPS = 80, 2, 300
_SHAPE = (480, 640, 3)


def _jpegs() -> list[bytes]:
    """Frames that take about as many bytes as a camera's do. Neither contender decodes them."""
    random = np.random.default_rng(0)
    y, x = np.mgrid[: _SHAPE[0], : _SHAPE[1]]
    scenes = (np.stack([np.sin(x / 40 + t), np.cos(y / 30 - t), np.sin((x + y) / 60)], -1) for t in range(16))
    frames = (128 + 90 * scene + random.normal(0, 3, (*_SHAPE[:2], 1)) for scene in scenes)
    return [encode(Codec("jpeg").with_defaults(), frame.astype(np.uint8)) for frame in frames]


def _write_small_shards(url: Path, episodes: int) -> None:
    jpegs, random = _jpegs(), np.random.default_rng(0)
    frames = jpeg_column(
        ColumnType("uint8", _SHAPE), _STEPS + 1, lambda start, stop: [jpegs[n % len(jpegs)] for n in range(start, stop)]
    )
    with rollmill.Writer(url, name="camera") as writer:
        for number in range(episodes):
            state, action = (random.normal(size=(rows, 14)).astype(np.float32) for rows in (_STEPS + 1, _STEPS))
            writer.add({"observation/image": frames, "observation/state": state, "action": action})
            if (number + 1) % _EPISODES_PER_SHARD == 0:
                writer.flush()


@contextmanager
def _prepare(setting: Setting) -> Iterator[dict[str, Contender]]:
    source, episodes = setting.scratch / "corpus", max(4, round(_EPISODES * setting.scale))
    _write_small_shards(source, episodes)
    frames = episodes * (_STEPS + 1)

    def compact(output: Path) -> Done:
        corpus = shutil.copytree(source, output / "corpus", copy_function=os.link)
        started = time.process_time()
        report = rollmill.optimize(corpus, workers=0, progress=False)
        seconds = time.process_time() - started
        assert report["moved"] == episodes
        rollmill.gc(corpus, older_than=0, force=True)  # So that only the result counts as stored.
        return Done(frames, seconds)

    def copy(output: Path) -> Done:
        buffer = memoryview(bytearray(2**20))
        for number, path in enumerate(path for path in (source / "shards").rglob("*") if path.is_file()):
            digest = xxhash.xxh3_64()
            with path.open("rb", buffering=0) as reader, (output / str(number)).open("wb", buffering=0) as writer:
                while size := reader.readinto(buffer):
                    digest.update(buffer[:size])
                    writer.write(buffer[:size])
                os.fsync(writer.fileno())
        return Done(frames)

    yield {ROLLMILL: compact, _FLOOR: copy}


BENCHMARKS = [Benchmark("compact JPEG shards", "frame", _prepare, (Target(_FLOOR, 1 / 0.6),))]
