import os
import warnings
from unittest import mock

import numpy as np

from support.sources import Written, frames, numbers

SEEDS = [2**64 - 1, None, 7]


def write_minari(folder, data_format="hdf5", jpeg=True, episodes=3, steps=4, picture=(32, 48)):
    """Written by Minari itself."""
    import minari
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (*picture, 3), np.uint8),
        mission=spaces.Text(20),
        pose=spaces.Box(-np.inf, np.inf, (2, 3), np.float32),
    )
    action_space = spaces.Tuple([spaces.Discrete(4), spaces.Box(-9, 9, (1,), np.float32)])
    buffers, expected = [], []
    for n in range(episodes):
        rows = steps + n % 3
        seen = {"camera": frames(n, rows + 1, *picture), "mission": [f"öffne {n}"] * (rows + 1)}
        seen["pose"] = numbers(n, rows + 1, 2, 3)
        actions, force = (np.arange(rows) % 4, numbers(n + 1, rows, 1)), numbers(n + 2, rows + 1, 2, 2)
        ends = {"terminations": np.arange(rows) == rows - 1, "truncations": np.zeros(rows, bool)}
        rewards = numbers(n + 3, rows, dtype=float)
        buffers.append(
            EpisodeBuffer(n, SEEDS[n % 3], None, seen, actions, list(rewards), infos={"sim": {"force": force}}, **ends)
        )
        expected.append(
            {f"observation/{key}": np.asarray(values) for key, values in seen.items()}
            | {"action/0": actions[0], "action/1": actions[1], "reward": rewards, "info/sim/force": force}
            | {"terminated": ends["terminations"], "truncated": ends["truncations"]}
        )
    with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=str(folder)), warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(
            "door-v0",
            buffers,
            observation_space=observation_space,
            action_space=action_space,
            data_format=data_format,
            jpeg_encoding=jpeg,
        )
    path = folder / "door-v0"
    fragile = path / "data" / ("main_data.hdf5" if data_format == "hdf5" else f"1/part-0.{data_format}")
    seeds, said = [SEEDS[n % 3] for n in range(episodes)], [f"öffne {n}" for n in range(episodes)]
    return Written(path, expected, fragile, ("observation/camera",) * jpeg, seeds, said)
