import h5py
import numpy as np
import pytest


def write_demos(path, numbers=range(4), value=0, widths=None, picture=None, steps=3):
    """A robomimic file in which every action of `demo_<n>` is `n + value`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for number in numbers:
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"] = np.full((steps, (widths or {}).get(number, 2)), float(number + value))
            demo["rewards"] = np.full(steps, float(number))
            if picture:
                demo["obs/image"] = np.random.default_rng(number).integers(0, 60, (steps, picture, picture, 3), "uint8")
                demo["obs/depth"] = np.random.default_rng(number).integers(0, 60, (steps, picture, picture, 1), "uint8")
    return path


@pytest.fixture
def demos(tmp_path):
    return lambda name="demos.hdf5", *args, **options: write_demos(tmp_path / name, *args, **options)
