"""Plain Zarr stores, written and read by zarr itself."""

import warnings

import numcodecs
import numpy as np
import zarr

RNG = np.random.default_rng(0)
BUFFER = {
    "data/img": RNG.integers(0, 9, (12, 4, 4, 3), np.uint8),
    "data/action": RNG.normal(size=(12, 2)).astype(np.float32),
    "meta/episode_ends": np.array([5, 12]),
}


def write_buffer(place, format=2, consolidated=True):
    """A tiny ReplayBuffer in chunks of 3 rows."""
    root = zarr.open_group(place, mode="w", zarr_format=format, attributes={"task": "push"})
    for path, values in BUFFER.items():
        compressor = {"compressors": numcodecs.LZ4()} if format == 2 else {}
        array = root.create_array(path, data=values, chunks=(min(3, len(values)), *values.shape[1:]), **compressor)
        array.attrs["unit"] = path
    if consolidated:
        with warnings.catch_warnings(action="ignore"):
            zarr.consolidate_metadata(place)
    return place


def assert_holds_buffer(place, chunk_rows=None, consolidated=(True, False)):
    for use_consolidated in consolidated:
        root = zarr.open_group(place, mode="r", use_consolidated=use_consolidated)
        assert dict(root.attrs) == {"task": "push"}
        for path, values in BUFFER.items():
            np.testing.assert_array_equal(root[path][...], values, strict=True)
            assert dict(root[path].attrs) == {"unit": path}
        assert chunk_rows in (None, root["data/img"].chunks[0])


def files_of(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
