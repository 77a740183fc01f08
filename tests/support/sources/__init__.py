"""Small generated datasets in each outside format, with the values that a correct import gives."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import rollmill


@dataclass
class Written:
    path: Path  # What a user passes to `convert`.
    episodes: list[dict]  # Each one's flat columns, in order.
    fragile: Path  # A file that cannot lose its second half unnoticed.
    lossy: tuple[str, ...] = ()  # Columns that are compared by their mean error.
    seeds: list | None = None
    instructions: list | None = None


def frames(seed, rows, height=32, width=48):
    """Smooth, mostly red pictures that differ from row to row, so that JPEG keeps them and a mix-up shows."""
    ramp = np.add.outer(np.arange(height), np.arange(width))[None, :, :, None] * 30 // (height + width)
    tint = np.random.default_rng(seed).integers(0, 60, (rows, 1, 1, 3))
    return (ramp + tint + [160, 40, 0]).astype(np.uint8)


def numbers(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def convert(source, url, **options):
    """Convert in this process. Returns the corpus and the receipt of its first dataset."""
    report = rollmill.convert(source, url, workers=0, progress=False, **options)
    return rollmill.open(url), report["datasets"][0]


def assert_same_values(found, expected, what="", lossy=False):
    assert found.shape == expected.shape, f"{what}: shape {found.shape}, expected {expected.shape}"
    same_type = found.dtype == expected.dtype or found.dtype.kind == expected.dtype.kind == "U"
    assert same_type, f"{what}: dtype {found.dtype}, expected {expected.dtype}"
    if lossy:
        assert (error := np.abs(found.astype(float) - expected).mean()) < 3, f"{what}: mean error {error}"
    else:
        np.testing.assert_array_equal(found, expected, what)


def assert_same_episodes(found, expected, lossy=()):
    """`found` is a corpus, or a list of dicts as `expected` is."""
    assert len(found) == len(expected), f"{len(found)} episodes, expected {len(expected)}"
    for number, (episode, columns) in enumerate(zip(found, expected, strict=True)):
        assert set(episode) == set(columns), f"episode {number}: columns {set(episode) ^ set(columns)} differ"
        for name, values in columns.items():
            assert_same_values(episode[name], values, f"episode {number}, {name}", name in lossy)
