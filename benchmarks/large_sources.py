"""Writing sources of very many short episodes in bulk. Each function returns the options that convert its source."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

import rollmill
from rollmill.operators.model.columns import Array

from .large_corpus import STEPS, Shape, build

EPISODES_PER_FILE = 1000  # Every size is a multiple of it.


def _flat(episodes: int) -> dict[str, Array]:
    rows = episodes * STEPS
    return {
        "observations": np.zeros((rows, 4), np.float32),
        "actions": np.zeros((rows, 1), np.float32),
        "rewards": np.zeros(rows, np.float32),
        "terminals": np.arange(rows) % STEPS == STEPS - 1,
    }


def _d4rl(path: Path, episodes: int) -> dict[str, Any]:
    path.mkdir()
    with h5py.File(path / "flat.hdf5", "w") as file:
        file.update(_flat(episodes))
    return {}


def _mapped(path: Path, episodes: int) -> dict[str, Any]:
    path.mkdir()
    for name, values in _flat(episodes).items():
        np.save(path / f"{name}.npy", values)
    columns = {"observation": "observations.npy", "action": "actions.npy"}
    return {"mapping": {"ends": "terminals.npy", "columns": columns}}


def _replay_buffer(path: Path, episodes: int) -> dict[str, Any]:
    root, flat = zarr.open_group(path, mode="w", zarr_format=2), _flat(episodes)
    arrays = {"data/state": flat["observations"], "data/action": flat["actions"]}
    arrays["meta/episode_ends"] = STEPS * np.arange(1, episodes + 1)
    for name, values in arrays.items():
        chunks = (STEPS * EPISODES_PER_FILE, *values.shape[1:])
        array = root.create_array(
            name, shape=values.shape, dtype=values.dtype, chunks=chunks, config={"write_empty_chunks": True}
        )
        array[:] = values
    return {}


def _rlds(path: Path, episodes: int) -> dict[str, Any]:
    """One exported record, many times."""
    model = path.with_name("model")
    build(model, Shape(episodes=2, shards=1))
    rollmill.export(model, path, format="rlds", workers=0, progress=False)
    (described,), (shard,) = path.rglob("dataset_info.json"), path.rglob("*.tfrecord*")
    info, records, count = json.loads(described.read_text()), shard.read_bytes(), episodes // EPISODES_PER_FILE
    shard.unlink()
    for number in range(count):
        name = shard.name.replace("00000-of-00001", f"{number:05d}-of-{count:05d}")
        shard.with_name(name).write_bytes(records * (EPISODES_PER_FILE // 2))
    info["splits"][0]["shardLengths"] = [str(EPISODES_PER_FILE)] * count
    described.write_text(json.dumps(info))
    return {}


def _write_table(path: Path, columns: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def _lerobot_rows(episodes: Array) -> dict[str, Array]:
    rows = len(episodes) * STEPS
    return {"action": np.zeros(rows), "episode_index": episodes.repeat(STEPS), "task_index": np.zeros(rows, int)}


def _lerobot_info(path: Path, episodes: int, version: str, data_path: str) -> None:
    info = {"codebase_version": version, "data_path": data_path, "fps": 10, "splits": {"train": f"0:{episodes}"}}
    features = {"action": {"dtype": "float64", "shape": [1]}}
    (path / "meta/info.json").write_text(json.dumps(info | {"total_episodes": episodes, "features": features}))


def _lerobot_v3(path: Path, episodes: int) -> dict[str, Any]:
    for file, numbers in enumerate(np.arange(episodes).reshape(-1, EPISODES_PER_FILE)):
        _write_table(path / f"data/chunk-000/file-{file:03d}.parquet", _lerobot_rows(numbers))
        same = {"tasks": ["lift"], "length": STEPS, "data/chunk_index": 0, "data/file_index": file}
        listed = {"episode_index": numbers, "dataset_from_index": numbers * STEPS}
        listed |= {"dataset_to_index": (numbers + 1) * STEPS}
        listed |= {name: [value] * len(numbers) for name, value in same.items()}
        _write_table(path / f"meta/episodes/chunk-000/file-{file:03d}.parquet", listed)
    _write_table(path / "meta/tasks.parquet", {"task_index": [0], "task": ["lift"]})
    _lerobot_info(path, episodes, "v3.0", "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet")
    return {}


def _lerobot_v2(path: Path, episodes: int) -> dict[str, Any]:
    """Every data file is a link to the first of its folder, which planning cannot tell."""
    template = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    for chunk, numbers in enumerate(np.arange(episodes).reshape(-1, EPISODES_PER_FILE)):
        first, *others = (path / template.format(episode_chunk=chunk, episode_index=each) for each in numbers)
        _write_table(first, _lerobot_rows(numbers[:1]))
        for file in others:
            file.hardlink_to(first)
    (path / "meta").mkdir()
    listed = ({"episode_index": number, "tasks": ["lift"], "length": STEPS} for number in range(episodes))
    (path / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, listed)))
    (path / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "lift"}))
    _lerobot_info(path, episodes, "v2.1", template)
    return {}


def _corpus(path: Path, episodes: int) -> dict[str, Any]:
    build(path, Shape(episodes, shards=episodes // EPISODES_PER_FILE))
    return {}


SOURCES: dict[str, Callable[[Path, int], dict[str, Any]]] = {
    "D4RL": _d4rl,
    "flat arrays by a mapping": _mapped,
    "ReplayBuffer": _replay_buffer,
    "RLDS": _rlds,
    "LeRobot v3": _lerobot_v3,
    "LeRobot v2": _lerobot_v2,
    "a corpus": _corpus,
}
