"""A mix at 224 × 224, beside decoding and resizing its pictures alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import simplejpeg

import rollmill
from rollmill.operators.transforms.resample import with_padding

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target
from .inputs import camera_frames
from .video import COLUMN, bare_decoder, g1_dataset

SIZE, HORIZON, BATCH = (224, 224), 50, 32
FLOOR = "decoding and resizing alone, from memory"


@contextmanager
def _mixed(setting: Setting) -> Iterator[dict[str, Contender]]:
    """G1's video, and a robot with two JPEG cameras of 320 × 240, in openpi's shapes."""
    root, videos = g1_dataset(setting)
    rollmill.convert(root, setting.scratch / "g1", workers=0, progress=False)
    frames = np.ascontiguousarray(camera_frames(setting, 100)[:, ::2, ::2])
    vectors = np.random.default_rng(0).normal(size=(len(frames), 14)).astype(np.float32)
    with rollmill.Writer(setting.scratch / "arm", images="jpeg:90") as writer:
        for _ in range(12):
            writer.add({"observation": {"top": frames, "wrist": frames, "state": vectors}, "action": vectors})
    g1, arm = rollmill.open(setting.scratch / "g1"), rollmill.open(setting.scratch / "arm")
    shared = {"state": "observation/state", "action": "action", "image/right": None}
    cameras = {"image/base": "observation/top", "image/left": "observation/wrist"}
    parts = {
        "g1": rollmill.Part(g1, shared | {"image/base": COLUMN}, relative={"action": "state"}),
        "arm": rollmill.Part(arm, shared | cameras, relative={"action": "state"}),
    }
    shapes = {"first": {"state": 1, "image": 1}, "widths": {"*": 32}, "image_size": SIZE}
    mix = rollmill.mix(parts, HORIZON, pad_after=HORIZON - 1, normalize="quantile", **shapes)
    picks = np.random.default_rng(0).integers(len(mix), size=(max(1, int(10 * setting.scale)), BATCH))
    steps = [(place, step) for place, episode in enumerate(g1) for step in range(episode.num_steps)]
    decode = bare_decoder(videos)
    files = [simplejpeg.encode_jpeg(frame, quality=90, colorsubsampling="420") for frame in frames]

    def read(_: Path) -> Done:
        for batch in picks:
            mix[batch]
        return Done(picks.size)

    def floor(_: Path) -> Done:
        for number in picks.ravel().tolist():
            if number < len(steps):
                decoded = decode(*steps[number], 1)
            else:
                decoded = [simplejpeg.decode_jpeg(files[number % len(files)]) for _ in cameras]
            for frame in decoded:
                with_padding(frame[None], *SIZE)
        return Done(picks.size)

    yield {ROLLMILL: read, FLOOR: floor}


BENCHMARKS = [Benchmark("mix of two robots at 224×224", "sample", _mixed, (Target(FLOOR, 1.2),))]
