import json
from contextlib import contextmanager

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from support.sources import Written, numbers
from support.videos import moving_frames, read_video, write_video

CAMERA, TASKS = "observation.images.top", ["Wipe the table", "Open the drawer"]
V2_PATHS = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
V3_PATHS = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


def write_table(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


@contextmanager
def editing(path):
    """A JSON file's content, which is written back."""
    yield (document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


@contextmanager
def episode_list(root):
    """The entries of the episode list, which are written back."""
    lines = root / "meta/episodes.jsonl"
    if lines.exists():
        records = [json.loads(line) for line in lines.read_text().splitlines()]
        yield records
        write_lines(lines, records)
        return
    files = sorted(root.glob("meta/episodes/*/*.parquet"))
    tables = [pq.read_table(file).to_pylist() for file in files]
    records = [{name: row[name] for name in row if "stats/" not in name} for table in tables for row in table]
    yield records
    for file in files[1:]:
        file.unlink()
    write_table(files[0], pa.Table.from_pylist(records))


def _rows(index, steps, first, fps, frames):
    columns = {
        "action": numbers(index, steps, 3),
        "observation/state": numbers(index + 99, steps, 2, dtype=np.float64),
        "reward": numbers(index + 199, steps),
        "terminated": np.arange(steps) == steps - 1,
        "info/timestamp": (np.arange(steps) / fps).astype(np.float32),
    }
    table = {
        "action": pa.array(list(columns["action"]), pa.list_(pa.float32(), 3)),
        "observation.state": list(columns["observation/state"]),
        "next.reward": columns["reward"],
        "next.done": columns["terminated"],
        "timestamp": columns["info/timestamp"],
        "frame_index": np.arange(steps),
        "episode_index": np.full(steps, index),
        "index": first + np.arange(steps),
        "task_index": np.full(steps, index % 2),
    }
    if frames is not None:
        table[CAMERA] = [{"bytes": imagecodecs.png_encode(frame, level=1), "path": "gone.png"} for frame in frames]
        columns["observation/images/top"] = frames
    return pa.table(table), columns


def write_lerobot(
    folder,
    version="v3.0",
    lengths=(7, 5, 9, 6),
    kind="h264-b-frames",
    fps=30,
    *,
    per_file=(3, 2),
    frames=moving_frames,
    spare_frames=0,
):
    """`kind` is a video codec or "png". In v3.0, `per_file` episodes share a data file, and a video file.

    Each video file ends with `spare_frames` that belong to no row.
    """
    root, is_v3 = folder / "arm", version == "v3.0"
    (root / "meta").mkdir(parents=True)
    paths, (per_data, per_video) = (V3_PATHS, per_file) if is_v3 else (V2_PATHS, (1, 1))
    starts = np.cumsum([0, *lengths]).tolist()
    records = [{"episode_index": n, "tasks": [TASKS[n % 2]], "length": steps} for n, steps in enumerate(lengths)]
    episodes = []

    def path_of(name, first, per):
        fields = {"chunk_index": 0, "file_index": first // per, "episode_chunk": first // 2, "episode_index": first}
        return root / paths[name].format(video_key=CAMERA, **fields)

    for first in range(0, len(lengths), per_data):
        tables = []
        for n in range(first, min(first + per_data, len(lengths))):
            pictures = frames(lengths[n], start=starts[n]) if kind == "png" else None
            table, columns = _rows(n, lengths[n], starts[n], fps, pictures)
            tables.append(table)
            episodes.append(columns)
            if is_v3:
                records[n] |= {"data/chunk_index": 0, "data/file_index": first // per_data}
                records[n] |= {"dataset_from_index": starts[n], "dataset_to_index": starts[n + 1]}
        write_table(fragile := path_of("data_path", first, per_data), pa.concat_tables(tables))
    for first in range(0, len(lengths) if kind != "png" else 0, per_video):
        last, time = min(first + per_video, len(lengths)), 0.0
        fragile = path_of("video_path", first, per_video)
        footage = frames(starts[last] - starts[first] + spare_frames, start=starts[first])
        decoded = read_video(write_video(fragile, footage, kind, fps))
        for n in range(first, last):
            episodes[n]["observation/images/top"] = decoded[starts[n] - starts[first] :][: lengths[n]]
            place = {"chunk_index": 0, "file_index": first // per_video, "from_timestamp": time}
            time += lengths[n] / fps
            records[n] |= {f"videos/{CAMERA}/{k}": v for k, v in (place | {"to_timestamp": time}).items() if is_v3}
    features = {name: {"dtype": "float32", "shape": [1], "names": None} for name in table.column_names}
    features["action"] = {"dtype": "float32", "shape": [3], "names": ["x", "y", "grip"]}
    features["observation.state"]["shape"] = [2]
    features[CAMERA] = {"dtype": "image" if kind == "png" else "video", "shape": [3, 96, 96]}
    info = {"codebase_version": version, "fps": fps, "robot_type": "arm", "chunks_size": 2, "features": features}
    info |= {"total_episodes": len(lengths), "splits": {"train": "0:2", "test": f"2:{len(lengths)}"}, **paths}
    info["total_frames"] = starts[-1]
    (root / "meta/info.json").write_text(json.dumps(info))
    tasks = [{"task_index": number, "task": task} for number, task in enumerate(TASKS)]
    if is_v3:
        write_table(root / "meta/tasks.parquet", pa.Table.from_pylist(tasks))
        for number, part in enumerate((records[:2], records[2:])):
            rows = [record | {"stats/action/min": [0.0]} for record in part]
            write_table(root / f"meta/episodes/chunk-000/file-{number:03d}.parquet", pa.Table.from_pylist(rows))
    else:
        write_lines(root / "meta/tasks.jsonl", tasks)
        write_lines(root / "meta/episodes.jsonl", records)
    return Written(root, episodes, fragile, instructions=[TASKS[n % 2] for n in range(len(lengths))])
