import json
import zipfile

import numpy as np

from support.sources import Written, frames, numbers


def write_zarr(path, arrays, chunks=None, zarr_format=2, **settings):
    """A group written by zarr itself, from arrays by their paths."""
    import zarr

    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    for name, values in arrays.items():
        group.create_array(name, data=values, chunks=(chunks or {}).get(name, "auto"), **settings)
    return path


def add_pictures(path, name, pictures, codec, encode):
    """An array of one encoded picture a chunk, as diffusion-policy and UMI store cameras."""
    (path / name).mkdir()
    document = {"zarr_format": 2, "shape": pictures.shape, "chunks": (1, *pictures.shape[1:]), "order": "C"}
    document |= {"dtype": pictures.dtype.str, "fill_value": 0, "filters": None, "compressor": {"id": codec}}
    (path / name / ".zarray").write_text(json.dumps(document))
    for row, picture in enumerate(pictures):
        (path / name / f"{row}{'.0' * picture.ndim}").write_bytes(encode(picture))


def zip_folder(folder, path, top="", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, f"{top}{file.relative_to(folder)}")
    return path


def write_replay_buffer(folder, lengths=(5, 1, 9, 4), picture=(32, 48), zarr_format=2, **settings):
    """Chunks ignore episode ends, differ between arrays, and split a second axis."""
    ends = np.cumsum(lengths)
    rows = int(ends[-1])
    data = {"action": numbers(0, rows, 2), "state": numbers(1, rows, 5), "reward": numbers(2, rows, dtype=float)}
    data["img"] = frames(3, rows, *picture).astype(np.float32)
    chunks = {"data/action": (7, 2), "data/state": (4, 3), "data/reward": (2 * rows,), "data/img": (3, *picture, 3)}
    arrays = {f"data/{name}": values for name, values in data.items()} | {"meta/episode_ends": ends}
    path = write_zarr(folder / "push.zarr", arrays, chunks, zarr_format, **settings)
    episodes = [
        {
            name if name in ("action", "reward") else f"observation/{name}": values[end - length : end]
            for name, values in data.items()
        }
        for end, length in zip(ends, lengths, strict=True)
    ]
    return Written(path, episodes, path / ("data/img/2.0.0.0" if zarr_format == 2 else "data/img/c/2/0/0/0"))
