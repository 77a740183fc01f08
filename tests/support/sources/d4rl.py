import h5py
import numpy as np

from support.sources import Written, numbers


def write_flat(path, datasets, compression="gzip"):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, compression=compression if np.ndim(values) else None)
    return path


def write_d4rl(folder, lengths=(5, 1, 7, 3), width=4, compression="gzip"):
    """Episodes end in turn by a terminal, a timeout and an unflagged reset. The last is unfinished."""
    episodes = []
    for n, steps in enumerate(lengths):
        last = (np.arange(steps) == steps - 1) & (n < len(lengths) - 1)
        episodes.append(
            {
                "observation": numbers(n, steps + 1, width),
                "action": numbers(n + 1, steps, 2),
                "reward": numbers(n + 2, steps),
                "terminated": last & (n % 3 == 0),
                "truncated": last & (n % 3 == 1),
                "info/qpos": numbers(n + 3, steps, 3, dtype=float),
            }
        )

    def joined(name, rows=slice(None)):
        return np.concatenate([episode[name][rows] for episode in episodes])

    datasets = {
        "observations": joined("observation", slice(-1)),
        "next_observations": joined("observation", slice(1, None)),
        "actions": joined("action"),
        "rewards": joined("reward")[:, None],
        "terminals": joined("terminated").astype(np.float32),
        "timeouts": joined("truncated"),
        "infos/qpos": joined("info/qpos"),
        "metadata/algorithm": np.bytes_("SAC"),
    }
    path = write_flat(folder / "hopper-v2.hdf5", datasets, compression)
    return Written(path, episodes, path)
