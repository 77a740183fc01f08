"""The docs' mix of five real robots, in PyTorch's own DataLoader."""

import re
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose
from support.samples import SAMPLES, SHARED
from torch.utils.data import DataLoader

import rollmill

SAMPLE_OF = {
    "groot": "public-lerobot-groot",
    "bridge": "public-rlds-bridge",
    "aloha": "aloha-compressed",
    "libero": "robomimic-libero",
}
SLOTS = ["image/base_0_rgb", "image/left_wrist_0_rgb", "image/right_wrist_0_rgb"]
CAMERAS_AND_WIDTH = {"g1": (1, 26), "groot": (1, 26), "bridge": (1, 7), "aloha": (3, 14), "libero": (2, 7)}


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
@pytest.mark.skipif(not (SHARED / "benchmarks/g1").exists(), reason="needs the sample datasets")
def test_five_robots_become_one_openpi_stream(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = {"g1": SHARED / "benchmarks/g1"} | {name: SAMPLES[sample].path for name, sample in SAMPLE_OF.items()}
    for name, source in sources.items():
        rollmill.convert(source, "robots", name=name, workers=0, progress=False)
    code = re.search(r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs/mix.md").read_text())[1]
    assert len(code.splitlines()) < 20

    exec(code, example := {})

    mix, seen = example["mix"], Counter()
    for batch in [*islice(example["loader"], 4), next(iter(DataLoader(mix, batch_size=4, sampler=[0, 2500, -20, -1])))]:
        count = len(batch["dataset"])
        assert (batch["state"].shape, batch["actions"].shape) == ((count, 1, 32), (count, 50, 32))
        assert batch["actions"].dtype == torch.float32
        assert batch["actions"].isfinite().all()
        for row, name in enumerate(batch["dataset"]):
            cameras, width = CAMERAS_AND_WIDTH[name]
            assert batch["present/actions"][row].sum() == width
            assert not batch["actions"][row, :, width:].any()
            for number, slot in enumerate(SLOTS):
                assert batch[slot][row].shape == (1, 224, 224, 3)
                assert bool(batch[f"present/{slot}"][row]) == bool(batch[slot][row].any()) == (number < cameras)
            assert isinstance(batch["instruction"][row], str)
        seen.update(batch["dataset"])
    assert set(seen) == set(sources)
    assert seen.most_common(1)[0][0] == "g1"
    episode = rollmill.open("robots").select("dataset = 'g1'")[0]
    state = {"observation/state": episode["observation/state"][7]}
    assert_allclose(mix.restore("g1", mix[7]["actions"], state, column="actions"), episode["action"][7:57], atol=1e-4)
    assert mix[7]["instruction"] == episode.instruction
