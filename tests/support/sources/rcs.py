import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import simplejpeg

from support.sources import Written, frames, numbers

UUIDS = [letter * 32 for letter in "c0a"]


def record(number, count, layout="today", pictures=frames):
    """An episode's rows as the wrapper writes them, and its columns. Action k and its result are [k, number]."""
    actions = np.stack([np.arange(count), np.full(count, number)], 1).astype(float)
    colours, rewards = pictures(number, count), numbers(number, count, dtype=np.float64)
    depths = colours[..., :1].astype(np.uint16) * 200
    poses = numbers(number, count, 2, 3, dtype=np.float64)
    rows = []
    for step in range(count):
        camera = {
            "rgb": {"data": simplejpeg.encode_jpeg(colours[step], 95), "intrinsics": None},
            "depth": {"data": imagecodecs.tiff_encode(depths[step, ..., 0])},
        }
        seen = {"joints": actions[step], "pose": poses[step].ravel(), "pose_shape": [2, 3], "frames": {"wrist": camera}}
        row = {"obs": seen, "reward": rewards[step], "step": step, "success": step == count - 1, "instruction": "wave"}
        row["action"] = {"joints": actions[step - 1]} if step else None
        if layout != "by-uuid":
            row |= {"uuid": UUIDS[number % 3][:28] + f"{number:04x}", "timestamp": 1000 * (number + 1) + step / 20}
        rows.append(
            row | ({"env_action": {"joints": actions[step]}, "info": {"hit": False}} if layout == "today" else {})
        )
    columns = {
        "observation/joints": actions,
        "observation/pose": poses,
        "observation/frames/wrist/rgb/data": colours,
        "observation/frames/wrist/depth/data": depths,
        "info/prior_action/joints": actions,
        "info/prior_reward": rewards,
        "info/success": np.arange(count) == count - 1,
    }
    if layout != "by-uuid":
        columns["info/timestamp"] = np.array([row["timestamp"] for row in rows])
    if layout == "today":
        columns["info/env/hit"] = np.zeros(count, bool)
    columns = {name: values if layout == "today" else values[:-1] for name, values in columns.items()}
    return rows, columns | {
        "action/joints": columns["info/prior_action/joints"][1:],
        "reward": columns["info/prior_reward"][1:],
    }


def write_rows(path, rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return path


def write_rcs(folder, layout="today", counts=(23, 4, 6), batch=2, shuffled=False, pictures=frames):
    """`layout` is "today", "no-env-action" or "by-uuid". With `shuffled`, one file holds all rows in any order."""
    (root := folder / "recordings").mkdir()
    recorded = [record(number, count, layout, pictures) for number, count in enumerate(counts)]
    rng = np.random.default_rng(0)
    every = [row for rows, _ in recorded for row in rows]
    if shuffled:
        rng.shuffle(every)
        fragile = write_rows(root / "2026-03-01_part-0.parquet", every, row_group_size=batch)
    elif layout == "by-uuid":
        for uuid, (rows, _) in zip(sorted(UUIDS), recorded, strict=True):
            for part, start in enumerate(range(0, len(rows), batch)):
                fragile = write_rows(root / f"{uuid}_part-{part}.parquet", rows[start : start + batch])
    else:
        for start in range(0, len(every), batch):
            fragile = write_rows(root / f"2026-05-01_part-0-{rng.bytes(4).hex()}.parquet", every[start : start + batch])
    lossy = ("observation/frames/wrist/rgb/data",)
    return Written(root, [columns for _, columns in recorded], fragile, lossy, instructions=["wave"] * len(counts))
