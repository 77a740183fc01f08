import h5py
import numpy as np

from support.sources import Written, numbers
from support.sources.replay_buffer import write_zarr

LENGTHS = [(6, 4), (3, 5), (6, 2)]
VOTES = np.array([[1, 0], [0.25, 3.5], [2, 2]], np.float32)


def write_preference(folder, hdf5=False, lengths=LENGTHS):
    """Three pairs in slots of six rows, padded by repeating; the last second side has zeros in front instead."""
    slots = {name: numbers(n, 3, 6, 2 + n // 2) for n, name in enumerate(("obs", "obs_2", "action", "action_2"))}
    episodes = []
    for pair, both in enumerate(LENGTHS):
        for suffix, length in zip(("", "_2"), both, strict=True):
            seen, action = slots[f"obs{suffix}"][pair], slots[f"action{suffix}"][pair]
            start = 4 if (pair, suffix) == (2, "_2") else 0
            for rows in (seen, action):
                rows[:start], rows[start + length :] = 0, rows[start + length - 1]
            episodes.append({"observation": seen[start : start + length], "action": action[start : start + length]})
    meta = {}
    for side, suffix in enumerate(("", "_2")):
        meta[f"length{suffix}"] = np.array(lengths, np.int64 if hdf5 else np.float32)[:, side, None]
        meta[f"votes{suffix}"] = VOTES[:, side, None]
        meta[f"beta_priori{suffix}"] = np.tile(np.float32([1 + side, 0.5]), (3, 1))
    if hdf5:
        with h5py.File(path := folder / "pairs.h5", "w") as file:
            file.update(slots | meta, episode_ends=np.zeros(0, np.int64))
        return Written(path, episodes, path)
    arrays = {f"data/{name}": values for name, values in slots.items()} | {f"meta/{k}": v for k, v in meta.items()}
    path = write_zarr(folder / "pairs.zarr", arrays | {"meta/episode_ends": np.zeros(0, int)}, {"data/obs": (2, 4, 2)})
    return Written(path, episodes, path / "data/obs/1.0.0")
