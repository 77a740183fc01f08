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


def tfds(path):
    """`path` is `<data_dir>/<name>`. Nothing is looked up in Google's buckets."""
    import tensorflow_datasets

    tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled = True
    data_dir, name = path.rsplit("/", 1)
    by_name = tensorflow_datasets.builder(name, data_dir=data_dir, try_gcs=False)
    builder = tensorflow_datasets.builder_from_directory(f"{path}/1.0.0")
    assert by_name.data_dir == builder.data_dir
    config = tensorflow_datasets.ReadConfig(interleave_cycle_length=1)
    episodes, steps = [], []
    for split in builder.info.splits:
        for episode in tensorflow_datasets.as_numpy(by_name.as_dataset(split=split, read_config=config)):
            steps += [flat(step, "steps/") for step in episode.pop("steps")]
            episodes.append(flat(episode) | {"split": split})
        skipping = {"steps": tensorflow_datasets.decode.SkipDecoding()}
        assert len(list(builder.as_dataset(split=split, decoders=skipping))) == builder.info.splits[split].num_examples
    return stacked(episodes) | stacked(steps)


def flat(tree, prefix=""):
    leaves = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            leaves |= flat(value, f"{prefix}{name}/")
        elif isinstance(value, bytes) or value.dtype == object:
            leaves[prefix + name] = np.vectorize(bytes.decode)(np.asarray(value, object))
        else:
            leaves[prefix + name] = value
    return leaves


if __name__ == "__main__":
    tool, export, out = sys.argv[1:]
    np.savez(out, **globals()[tool](export))
