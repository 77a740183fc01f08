import json

import h5py
import numpy as np

from support.sources import Written, frames, numbers


def write_robomimic(folder, demos=(1, 2, 10), steps=5, picture=(32, 48), next_obs=True, compression="lzf"):
    """Demo n has `steps + n % 3` steps. They are stored in the order given, and expected in order of number."""
    path, episodes = folder / "can.hdf5", {}
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["env_args"] = json.dumps({"env_name": "Can", "type": 1, "env_kwargs": {"control_freq": 20}})
        data.attrs["total"] = 999  # Stale, as it is once demos have been removed.
        for n in demos:
            rows = steps + n % 3
            seen = {"eef_pos": numbers(n, rows + 1, 3, dtype=float)}
            if picture:
                seen["front_image"] = frames(n, rows + 1, *picture)
            dones = (np.arange(rows) >= rows - 2).astype(np.int64)
            stored = {"actions": numbers(n + 1, rows, 7), "rewards": dones * 0.5, "states": numbers(n + 2, rows, 4)}
            demo = data.create_group(f"demo_{n}")
            demo.attrs.update(num_samples=rows, model_file=f"<mujoco>{n}{' ' * 2000}</mujoco>")
            demo.update(stored, dones=dones)
            for key, values in seen.items():
                demo.create_dataset(f"obs/{key}", data=values[:-1], compression=compression)
                if next_obs:
                    demo.create_dataset(f"next_obs/{key}", data=values[1:], compression=compression)
            episodes[n] = {f"observation/{key}": values[: rows + next_obs] for key, values in seen.items()} | {
                "action": stored["actions"],
                "reward": stored["rewards"],
                "terminated": dones != 0,
                "info/states": stored["states"],
            }
    return Written(path, [episodes[n] for n in sorted(demos)], path)
