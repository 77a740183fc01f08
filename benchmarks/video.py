"""Converting LeRobot video, beside a bare remux and beside decoding it."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from av.video.reformatter import VideoReformatter

import rollmill
from rollmill.operators.codecs.video.priority import keeping_priority

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target

CAMERA = "observation.images.cam_high"
COLUMN = CAMERA.replace(".", "/")
_MOST_GROWTH = 1.05
_PATHS = {"data_path": "data/{episode_index}.parquet", "video_path": "videos/{episode_index}.mp4"}


def _write_dataset(root: Path, episodes: int, steps: int) -> None:
    """Like the G1 data: LeRobot v2.1, 640×480 AV1 with a keyframe every second frame, and about 10 kB a frame."""
    os.environ.setdefault("SVT_LOG", "0")
    rng = np.random.default_rng(0)
    scene = rng.integers(0, 255, (30, 80, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    for folder in ("meta", "data", "videos"):
        (root / folder).mkdir(parents=True)
    with av.open(str(first := root / "videos/0.mp4"), "w") as file, keeping_priority():
        stream: Any = file.add_stream("libsvtav1", 30, {"g": "2", "crf": "30", "preset": "12"}, width=640, height=480)
        for step in range(steps):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, step, 1)[:, :640].copy(), "rgb24")))
        file.mux(stream.encode())
    for index in range(episodes):
        (root / f"videos/{index}.mp4").write_bytes(first.read_bytes())
        vectors = {name: list(rng.normal(size=(steps, 28)).astype("f4")) for name in ("action", "observation.state")}
        indices = {"episode_index": [index] * steps, "task_index": [0] * steps}
        table = pa.table({**vectors, **indices, "timestamp": np.arange(steps, dtype="f4") / 30})
        pq.write_table(table, root / f"data/{index}.parquet")
    records = [{"episode_index": index, "tasks": ["Pick it up"], "length": steps} for index in range(episodes)]
    features = {name: {"dtype": "float32"} for name in table.column_names} | {CAMERA: {"dtype": "video"}}
    (root / "meta/info.json").write_text(
        json.dumps({"codebase_version": "v2.1", "fps": 30, "features": features, **_PATHS})
    )
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "Pick it up"}')
    (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, records)))


def g1_dataset(setting: Setting) -> tuple[Path, list[Path]]:
    root = setting.data / "g1" if setting.data else setting.scratch / "g1"
    if not setting.data:
        _write_dataset(root, 6, max(4, int(340 * setting.scale)))
    return root, sorted(root.rglob("*.mp4"))


def _convert(root: Path, corpus: Path) -> None:
    rollmill.convert(root, corpus, workers=0, progress=False)


def _decoded(video: Path) -> Iterator[Any]:
    reformatter = VideoReformatter()
    with av.open(str(video)) as file:
        file.streams.video[0].thread_count = 1
        for frame in file.decode(video=0):
            yield reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()


def bare_decoder(videos: list[Path]) -> Callable[[int, int, int], list[Any]]:
    """What gives so many frames of a video from a start, with the packets in memory and one decoder kept open."""
    packets, reformatter = [], VideoReformatter()
    for video in videos:
        with av.open(str(video)) as file:
            decoder: Any = file.streams.video[0].codec_context
            packets.append([packet for packet in file.demux(video=0) if packet.size])
    decoder.thread_count = 1

    def decode(place: int, start: int, count: int) -> list[Any]:
        key = next(at for at in range(start, -1, -1) if packets[place][at].is_keyframe)
        decoder.flush_buffers()
        wanted = [*packets[place][key : start + count], None]
        frames = [frame for packet in wanted for frame in decoder.decode(packet)][-count:]
        return [reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray() for frame in frames]

    return decode


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _checked_corpus(root: Path, videos: list[Path], path: Path) -> rollmill.Corpus:
    """Speed counts only if the corpus is hardly larger, and holds the very same frames."""
    _convert(root, path)
    if (growth := _bytes_in(path) / _bytes_in(root)) > _MOST_GROWTH and _bytes_in(root) > 2**22:
        raise AssertionError(f"The corpus is {growth:.3f} times as large as its source.")
    corpus = rollmill.open(path)
    for episode, video in zip(corpus, videos, strict=True):
        for step, frame in zip(range(episode.num_steps), _decoded(video), strict=True):
            if not np.array_equal(episode.read(COLUMN, step, step + 1)[0], frame):
                raise AssertionError(f"Frame {step} of {episode.id} differs from the source's.")
    return corpus


def _repeated(root: Path, times: int, target: Path) -> tuple[Path, list[Path]]:
    """The same episodes again and again, as links."""
    shutil.copytree(root / "meta", target / "meta", copy_function=shutil.copyfile)
    lines = (root / "meta/episodes.jsonl").read_text().splitlines() * times
    records = [json.loads(line) | {"episode_index": index} for index, line in enumerate(lines)]
    (target / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, records)))
    (target / "meta/info.json").write_text(json.dumps(json.loads((root / "meta/info.json").read_text()) | _PATHS))
    for template in _PATHS.values():
        (target / template).parent.mkdir()
        for index, file in enumerate(sorted(root.rglob(f"*{Path(template).suffix}")) * times):
            (target / template.format(episode_index=index)).symlink_to(file.resolve())
    return target, sorted(target.rglob("*.mp4"))


@contextmanager
def _conversion(times: int, setting: Setting) -> Iterator[dict[str, Contender]]:
    root, videos = g1_dataset(setting)
    frames = sum(episode.num_steps for episode in _checked_corpus(root, videos, setting.scratch / "corpus"))
    once, times = videos, max(1, int(times * setting.scale))
    if times > 1:
        (root, videos), frames = _repeated(root, times, setting.scratch / "repeated"), frames * times

    def convert(output: Path) -> Done:
        _convert(root, output / "corpus")
        return Done(frames)

    def remux(output: Path) -> Done:
        for video in videos:
            with av.open(str(video)) as source, av.open(str(output / video.name), "w") as target:
                stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
                for packet in source.demux(video=0):
                    if packet.size:
                        packet.stream = stream
                        target.mux(packet)
        return Done(frames)

    def decode(_: Path) -> Done:
        return Done(sum(1 for video in once for _ in _decoded(video)))

    yield {ROLLMILL: convert, "bare PyAV remux": remux, "decoding alone": decode}


_CONVERSION_TARGETS = (Target("bare PyAV remux", 1.5), Target("decoding alone", 1 / 20))
BENCHMARKS = [
    Benchmark("convert LeRobot video, 6 episodes", "frame", partial(_conversion, 1), _CONVERSION_TARGETS),
    Benchmark("convert LeRobot video, 300 episodes", "frame", partial(_conversion, 50), _CONVERSION_TARGETS),
]
