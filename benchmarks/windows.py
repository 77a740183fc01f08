"""Reading training windows: 16 steps, with pictures for the first 2, at random and in batches.

Where `scripts/peers` has not installed LeRobot and zarr 2, the peers are the stated baselines.
"""

from __future__ import annotations

import itertools
import json
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import av
import imagecodecs
import numpy as np
import simplejpeg

import rollmill

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target
from .inputs import camera_frames, distant_s3, peer_python
from .video import CAMERA, COLUMN, bare_decoder, g1_dataset

HORIZON, FRAMES, BATCH = 16, 2, 64
LEROBOT_PYTHON, ZARR2_PYTHON = peer_python("lerobot"), peer_python("zarr2")
TORCHCODEC_PYTHON, TORCHCODEC = peer_python("torchcodec"), "LeRobot with torchcodec"
FLOOR = "decoding alone, from memory"
LEROBOT = "LeRobot with PyAV" if LEROBOT_PYTHON else "PyAV, opening and seeking for each window"
ZARR = f"zarr {2 if ZARR2_PYTHON else 3} slices of the source"
NUMPY, LOCAL = "NumPy slices, one window at a time", "rollmill from a local disk"
_PUSHT_COLUMNS = {"img": "observation/img", "state": "observation/state", "action": "action"}


def _picks(windows: Any, count: float, batch: int = BATCH) -> np.ndarray:
    return np.random.default_rng(0).integers(len(windows), size=(max(1, int(count / batch)), batch))


def _reading(windows: Any, picks: np.ndarray) -> Contender:
    def read(_: Path) -> Done:
        for batch in picks:
            windows[batch]
        return Done(picks.size)

    return read


def _flat_starts(corpus: rollmill.Corpus, windows: Any, picks: np.ndarray) -> list[int]:
    """Where windows start among all steps."""
    lengths = corpus.episodes["num_steps"].to_numpy()
    places, starts = windows.locate(picks.ravel())
    return ((np.cumsum(lengths) - lengths)[places] + starts).tolist()


def _peer(python: str, script: str, **request: Any) -> Contender:
    def run(_: Path) -> Done:
        command = [python, str(Path(__file__).parent / "peers" / script)]
        output = subprocess.run(command, input=json.dumps(request), stdout=subprocess.PIPE, text=True, check=True)
        return Done(len(request["starts"]), float(output.stdout.split()[-1]))

    return run


def _decoding(
    windows: Any, picks: np.ndarray, column: str, encode: Callable[..., bytes], decode: Callable[..., object]
) -> Contender:
    """The first batches' frames through the same codec, again and again, into one array that is reused."""
    batches = [[encode(frame) for window in windows[batch][column] for frame in window] for batch in picks[:16]]
    out = list(np.empty((picks.shape[1] * FRAMES, windows.columns[column].row_bytes), np.uint8))

    def floor(_: Path) -> Done:
        for chunks in itertools.islice(itertools.cycle(batches), len(picks)):
            for chunk, target in zip(chunks, out, strict=True):
                decode(chunk, target)
        return Done(picks.size)

    return floor


def _command(*arguments: Any) -> None:
    """In another process, so that its memory does not count as the reader's."""
    subprocess.run([sys.executable, "-m", "rollmill", *map(str, arguments)], check=True, capture_output=True)


def _pusht_like(steps: int, rng: np.random.Generator) -> np.ndarray:
    """Flat shapes with soft edges that drift over white."""
    y, x = np.mgrid[:96, :96]
    frames = np.full((steps, 96, 96, 3), 255.0, np.float32)
    for radius in (20, 14, 5):
        path = np.linspace(*rng.uniform(15, 80, (2, 2)), steps)[:, :, None, None]
        cover = np.clip(radius - np.hypot(y - path[:, 0], x - path[:, 1]), 0, 1)[..., None]
        frames += cover * (rng.uniform(0, 200, 3) - frames)
    return frames.round()


def _pusht(setting: Setting) -> tuple[Path, Path]:
    """diffusion-policy's PushT ReplayBuffer, or one laid out like it; and a corpus of it."""
    source, corpus = setting.scratch / "pusht.zarr", setting.scratch / "corpus"
    if setting.data:
        with zipfile.ZipFile(setting.data / "pusht.zarr.zip") as archive:
            archive.extractall(source)
        source = min(source.rglob(".zgroup"), key=lambda path: len(path.parts)).parent
    else:
        import numcodecs
        import zarr

        rng, episodes, steps = np.random.default_rng(0), max(2, int(100 * setting.scale)), 125
        root = zarr.open_group(source, mode="w", zarr_format=2)
        root.create_group("meta")["episode_ends"] = np.arange(1, episodes + 1) * steps
        data, compressor = root.create_group("data"), numcodecs.Blosc("zstd", 5, numcodecs.Blosc.BITSHUFFLE)
        for name, shape in (("img", (96, 96, 3)), ("state", (5,)), ("action", (2,))):
            layout = {"shape": (episodes * steps, *shape), "chunks": (161, *shape), "compressors": compressor}
            array = data.create_array(name, dtype="float32", **layout)
            for start in range(0, episodes * steps, steps):
                values = _pusht_like(steps, rng) if name == "img" else rng.normal(size=(steps, *shape))
                array[start : start + steps] = values
    _command("convert", source, corpus, "--workers", 0)
    return source, corpus


def _pusht_windows(corpus: rollmill.Corpus) -> Any:
    return corpus.windows(HORIZON, columns=list(_PUSHT_COLUMNS.values()), first={_PUSHT_COLUMNS["img"]: FRAMES})


@contextmanager
def _zstd(setting: Setting) -> Iterator[dict[str, Contender]]:
    source, path = _pusht(setting)
    corpus = rollmill.open(path)
    windows = _pusht_windows(corpus)
    picks = _picks(windows, 5000 * setting.scale)
    starts = _flat_starts(corpus, windows, picks)
    codec = partial(imagecodecs.zstd_encode, level=3), lambda chunk, out: imagecodecs.zstd_decode(chunk, out=out)
    request = {"source": str(source), "arrays": list(_PUSHT_COLUMNS), "horizon": HORIZON, "frames": FRAMES}
    yield {
        ROLLMILL: _reading(windows, picks),
        FLOOR: _decoding(windows, picks, _PUSHT_COLUMNS["img"], *codec),
        ZARR: _peer(ZARR2_PYTHON or sys.executable, "zarr_windows.py", starts=starts[::25], **request),
    }


@contextmanager
def _jpeg(shrink: int, count: int, setting: Setting) -> Iterator[dict[str, Contender]]:
    frames = np.ascontiguousarray(camera_frames(setting, 100)[:, ::shrink, ::shrink])
    action = np.random.default_rng(0).normal(size=(len(frames), 28)).astype(np.float32)
    with rollmill.Writer(setting.scratch / "corpus", images="jpeg:90") as writer:
        for _ in range(6):
            writer.add({"observation": frames, "action": action})
    corpus = rollmill.open(setting.scratch / "corpus")
    windows = corpus.windows(HORIZON, first={"observation": FRAMES})
    picks = _picks(windows, count * setting.scale, min(BATCH, 8 * shrink**2))
    encode = partial(simplejpeg.encode_jpeg, quality=90, colorsubsampling="420")
    floor = _decoding(
        windows, picks, "observation", encode, lambda chunk, out: simplejpeg.decode_jpeg(chunk, buffer=out)
    )
    yield {ROLLMILL: _reading(windows, picks), FLOOR: floor}


def _g1(setting: Setting, **options: Any) -> tuple[list[Path], rollmill.Corpus, Any, np.ndarray]:
    root, videos = g1_dataset(setting)
    rollmill.convert(root, setting.scratch / "corpus", workers=0, progress=False)
    corpus = rollmill.open(setting.scratch / "corpus")
    windows = corpus.windows(min(HORIZON, corpus[0].num_steps), first={COLUMN: FRAMES}, **options)
    return videos, corpus, windows, _picks(windows, 128 * setting.scale, 8)


def _located(windows: Any, picks: np.ndarray) -> list[list[int]]:
    return np.stack(windows.locate(picks.ravel()), axis=1).tolist()


@contextmanager
def _video(setting: Setting) -> Iterator[dict[str, Contender]]:
    videos, _, windows, picks = _g1(setting)
    located = _located(windows, picks)
    decode = bare_decoder(videos)

    def floor(_: Path) -> Done:
        for place, start in located:
            decode(place, start, FRAMES)
        return Done(len(located))

    yield {ROLLMILL: _reading(windows, picks), FLOOR: floor}


@contextmanager
def _video_as_floats(setting: Setting) -> Iterator[dict[str, Contender]]:
    """What LeRobot's reader gives: float32 from 0 to 1, channels first."""
    videos, corpus, windows, picks = _g1(setting, channels_first=True)

    def seeking(_: Path) -> Done:
        for place, start in _located(windows, picks):
            with av.open(str(videos[place])) as file:
                stream: Any = file.streams.video[0]
                time = round(start / stream.average_rate / stream.time_base)
                file.seek(time, stream=stream)
                frames = (frame for frame in file.decode(stream) if frame.pts >= time)
                pixels = np.stack([next(frames).to_ndarray(format="rgb24") for _ in range(FRAMES)])
                np.divide(pixels.transpose(0, 3, 1, 2).copy(), 255, dtype=np.float32)
        return Done(picks.size)

    contenders = {ROLLMILL: _reading(windows, picks), LEROBOT: seeking}
    if LEROBOT_PYTHON or TORCHCODEC_PYTHON:
        _command("export", corpus.url, source := setting.scratch / "lerobot", "--format", "lerobot", "--workers", 0)
        rows = {CAMERA: FRAMES} | dict.fromkeys(["observation.state", "action"], len(windows[0]["action"]))
        request = {"source": str(source), "fps": 30, "rows": rows, "starts": _flat_starts(corpus, windows, picks)}
    if LEROBOT_PYTHON:
        contenders[LEROBOT] = _peer(LEROBOT_PYTHON, "lerobot_windows.py", backend="pyav", **request)
    if TORCHCODEC_PYTHON:
        contenders[TORCHCODEC] = _peer(TORCHCODEC_PYTHON, "lerobot_windows.py", backend="torchcodec", **request)
    yield contenders


@contextmanager
def _low_dimensional(setting: Setting) -> Iterator[dict[str, Contender]]:
    """PushT's keypoints, states and actions, ten times over and in 20 shards."""
    rng = np.random.default_rng(0)
    shapes = {"observation/keypoint": (9, 2), "observation/state": (5,), "action": (2,)}
    arrays = {name: rng.normal(size=(250_000, *shape)).astype(np.float32) for name, shape in shapes.items()}
    with rollmill.Writer(setting.scratch / "corpus", shard_size="1250kB") as writer:
        for start in range(0, 250_000, 125):
            writer.add({name: values[start : start + 125] for name, values in arrays.items()})
    corpus = rollmill.open(setting.scratch / "corpus")
    windows = corpus.windows(HORIZON)
    picks = _picks(windows, 500_000 * setting.scale, 256)
    starts = _flat_starts(corpus, windows, picks)

    def slices(_: Path) -> Done:
        for start in starts:
            _window = {name: values[start : start + HORIZON] for name, values in arrays.items()}
        return Done(len(starts))

    yield {ROLLMILL: _reading(windows, picks), NUMPY: slices}


@contextmanager
def _streaming(copies: int, setting: Setting) -> Iterator[dict[str, Contender]]:
    """One epoch from cold, opening the corpus included. The buffer is cut so that it is refilled several times."""
    source, path = _pusht(setting)
    for copy in range(1, round(copies * min(1, setting.scale))):
        _command("convert", source, path, "--name", f"copy-{copy}", "--workers", 0)

    def epoch(url: Any, options: Any, _: Path) -> Done:
        corpus = rollmill.open(url, storage_options=options)
        windows = _pusht_windows(corpus[: max(2, int(len(corpus) * min(1, setting.scale)))])
        return Done(sum(len(batch["action"]) for batch in windows.stream(BATCH, buffer="16MB")))

    with distant_s3(0.03) as (near, far):
        near.upload(path, url := near.new_bucket() + "/corpus")
        yield {ROLLMILL: partial(epoch, url, far.options), LOCAL: partial(epoch, path, None)}


_AT_FLOOR = Target(FLOOR, 1.25)
_NEAR_LOCAL = (Target(LOCAL, 1 / 0.7),)
_AHEAD_OF_LEROBOT = (Target(LEROBOT, 1 / 3),) if LEROBOT_PYTHON else ()
BENCHMARKS = [
    Benchmark("windows of G1 video", "window", _video, (_AT_FLOOR,)),
    Benchmark("windows of G1 video, as floats", "window", _video_as_floats, _AHEAD_OF_LEROBOT),
    Benchmark("windows of PushT pictures, zstd", "window", _zstd, (_AT_FLOOR, Target(ZARR, 1 / 25))),
    Benchmark("windows of 640×480 JPEG", "window", partial(_jpeg, 1, 500), (_AT_FLOOR,)),
    Benchmark("windows of 128×96 JPEG", "window", partial(_jpeg, 5, 8000), (_AT_FLOOR,)),
    Benchmark("windows without pictures", "window", _low_dimensional, (Target(NUMPY, 1),)),
    Benchmark("windows of PushT from S3, 30 ms away", "window", partial(_streaming, 1), _NEAR_LOCAL, "wall"),
    Benchmark("windows of 8 PushTs from S3, 30 ms away", "window", partial(_streaming, 8), _NEAR_LOCAL, "wall"),
]
