import json

import h5py
import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import simplejpeg

from support.sources import Written, numbers
from support.videos import moving_frames, write_video


def _space(leaves):
    if "" in leaves:
        values = leaves[""]
        box = {"type": "BoxSpace", "shape": values.shape[1:], "dtype": values.dtype.name, "high": float("inf")}
        return {"U": {"type": "TextSpace"}, "b": box | {"type": "BinarySpace", "dtype": None}}.get(
            values.dtype.kind, box
        )
    children = {}
    for name, values in leaves.items():
        children.setdefault(name.partition("/")[0], {})[name.partition("/")[2]] = values
    return {"type": "DictSpace", "spaces": {name: _space(child) for name, child in children.items()}}


def _write_storage(path, kind, leaves, slots, capacity, writes):
    """`leaves` are oldest first. `writes` are the rows of each video file."""
    in_slots = {}
    for name, values in leaves.items():
        in_slots[name or "data"] = np.zeros((capacity or len(slots), *values.shape[1:]), values.dtype)
        in_slots[name or "data"][slots] = values
    if kind == "HDF5":
        with h5py.File(path, "w") as file:
            file.update(
                {n: np.char.encode(v).astype(object) if v.dtype.kind == "U" else v for n, v in in_slots.items()}
            )
        return
    path.mkdir()
    values = next(iter(leaves.values()))
    if kind == "Parquet":
        table = pa.table({n: list(v.reshape(len(v), -1)) if v.ndim > 1 else v for n, v in in_slots.items()})
        size = max(8, len(table) // 10)
        for number, start in enumerate(range(0, len(table), size)):
            pq.write_table(table.slice(start, size), path / f"part-{number:06d}.parquet")
    elif kind == "NPZ":
        for slot, row in zip(slots, values, strict=True):
            np.savez_compressed(path / f"{slot}.npz", data=row)
    elif kind == "Video":
        is_depth = values.dtype == np.uint16
        extension, pixels = ("mkv", "gray16le") if is_depth else ("mp4", "rgb24")
        how = {"kind": "ffv1", "pixels": pixels, "given": pixels} if is_depth else {"kind": "h264-b-frames", "crf": "8"}
        for rows in writes:
            write_video(path / f"{slots[rows[0]]}_{slots[rows[-1]]}.{extension}", values[rows], **how)
        (path / f".active-{slots[0]}.{extension}").write_bytes(b"unfinished")
        settings = {"file_ext": extension, "fps": 10, "buffer_pixel_format": pixels}
        (path / "video_metadata.json").write_text(json.dumps(settings))
    else:
        for slot, row in zip(slots, values, strict=True):
            file = simplejpeg.encode_jpeg(row, 95) if kind == "JPEG" else imagecodecs.png_encode(row)
            (path / f"{slot}.{kind.lower()}").write_bytes(file)
        (path / "image_metadata.json").write_text(json.dumps({"format": kind}))


def _class_of(kind):
    return f"unienv_data.storages.{'Image' if kind in ('JPEG', 'PNG') else kind}Storage"


def write_buffer(root, leaves, storage="HDF5", capacity=None, offset=0, lengths=None, segments=False):
    """`storage` is a kind, or a dict from key to kind. `lengths` are those of the writes."""
    root.mkdir(parents=True)
    count = len(next(iter(leaves.values())))
    slots = (offset + np.arange(count)) % (capacity or count + 1)
    writes = np.split(np.arange(count), np.cumsum(lengths or [count])[:-1])
    if isinstance(storage, str):
        _write_storage(root / "storage", storage, leaves, slots, capacity, writes)
    else:
        (root / "storage").mkdir()
        left, children = dict(leaves), {}
        for key, kind in storage.items():
            prefix = key.removesuffix("*")
            own = {name.removeprefix(prefix): left.pop(name) for name in list(left) if name.startswith(prefix)}
            children[key] = {"type": _class_of(kind), "path": key.replace("/", ".").replace("*", "_default")}
            _write_storage(root / "storage" / children[key]["path"], kind, own, slots, capacity, writes)
        (root / "storage/dict_storage_metadata.json").write_text(json.dumps({"storage_map": children}))
    metadata = {"type": "ReplayBuffer", "count": count, "offset": offset, "capacity": capacity}
    metadata |= {
        "storage_cls": _class_of(storage if isinstance(storage, str) else "Dict"),
        "storage_path_relative": "storage",
    }
    metadata["single_instance_space"] = _space(leaves)
    metadata["physical_segments"] = [slots[rows[[0, -1]]].tolist() for rows in writes] if segments else None
    (root / "metadata.json").write_text(json.dumps(metadata))
    return root


def columns_of(leaves, rows):
    names = {name: name if name.startswith(("action", "reward", "term")) else f"info/{name}" for name in leaves}
    names |= {name: name.replace("obs", "observation", 1) for name in leaves if name.startswith("obs")}
    return {names[name]: values[rows] for name, values in leaves.items()}


def write_unienv_media(folder, lengths=(5, 7, 4)):
    """Every kind of storage, in a ring that has wrapped in the middle of the second episode."""
    count = sum(lengths)
    colours = moving_frames(count, 32, 48) // 4 + 90
    leaves = {
        "obs/front": colours,
        "obs/depth": colours[..., 0].astype(np.uint16) * 257,
        "obs/wrist": colours[::-1].copy(),
        "obs/mask": colours // 64,
        "obs/touch": numbers(0, count, 2, 3),
        "obs/arm/q": numbers(1, count, 4),
        "action": numbers(2, count, 2),
        "note": np.array([f"é{row}" for row in range(count)]),
    }
    kinds = {"front": "Video", "depth": "Video", "wrist": "JPEG", "mask": "PNG", "touch": "NPZ", "*": "Parquet"}
    storage = {f"obs/{key}": kind for key, kind in kinds.items()} | {"*": "HDF5"}
    root = write_buffer(folder / "ring", leaves, storage, count + 3, count - 5, lengths, segments=True)
    episodes = [columns_of(leaves, rows) for rows in np.split(np.arange(count), np.cumsum(lengths)[:-1])]
    return Written(root, episodes, root / "storage/obs.touch/0.npz", ("observation/front", "observation/wrist"))


def write_unienv_vector(folder, storage="Parquet", steps=9, row_shape=(2, 3), period=4):
    """Three environments, interleaved. Each ends an episode every `period` steps, and leaves one unfinished."""
    rows = np.arange(3 * steps)
    leaves = {"obs": numbers(0, len(rows), *row_shape), "action": numbers(1, len(rows), 2), "env_index": rows % 3}
    leaves["terminated"] = (rows // 3 + rows % 3) % period == period - 1
    cuts = [
        np.split(lane, np.flatnonzero(leaves["terminated"][lane[:-1]]) + 1) for lane in (rows[n::3] for n in range(3))
    ]
    episodes = [columns_of(leaves, own) for own in sorted((own for lane in cuts for own in lane), key=min)]
    root = write_buffer(folder / "vector", leaves, storage)
    return Written(root, episodes, root / ("storage/part-000001.parquet" if storage == "Parquet" else "storage"))
