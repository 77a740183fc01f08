"""Runs in another tool's environment: `read_with.py TOOL EXPORT OUT.npz` saves every step as that tool reads it."""

import sys

import numpy as np


def stacked(items):
    return {key: np.stack([np.asarray(item[key]) for item in items]) for key in items[0]}


def zarr2(path):
    import imagecodecs.numcodecs
    import zarr

    assert zarr.__version__.startswith("2.")
    imagecodecs.numcodecs.register_codecs()
    root = zarr.open(zarr.ZipStore(path, mode="r") if path.endswith(".zip") else path, mode="r")
    return {f"{group}/{key}": array[:] for group in ("data", "meta") for key, array in root[group].items()}


def lerobot(path):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset("local/export", root=path, video_backend="pyav")
    return stacked([dataset[row] for row in range(len(dataset))]) | {
        "action mean": dataset.meta.stats["action"]["mean"]
    }


def robomimic(path):
    from robomimic.utils import obs_utils
    from robomimic.utils.dataset import SequenceDataset

    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": ["state"], "rgb": ["image"]}})
    dataset = SequenceDataset(path, ("state", "image"), ("actions", "rewards", "dones"), filter_by_attribute="train")
    items = [dataset[row] for row in range(len(dataset))]
    nested = {
        f"{top}/{key}": values
        for top in ("obs", "next_obs")
        for key, values in stacked([i.pop(top) for i in items]).items()
    }
    return {key: values[:, 0] for key, values in (nested | stacked(items)).items()}


if __name__ == "__main__":
    tool, export, out = sys.argv[1:]
    np.savez(out, **globals()[tool](export))
