"""One order of statuses: what a job set aside is never hidden by its time limit."""

import json
import time

import gymnasium as gym
import numpy as np
import pytest
import zarr
from support.clocks import time_limit_held_until

import rollmill


class FirstSceneIsMissing(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    resets = 0

    def reset(self, seed=None, options=None):
        FirstSceneIsMissing.resets += 1
        if FirstSceneIsMissing.resets <= 2:  # A failed episode is tried once more.
            raise RuntimeError("no scene")
        return 0, {}

    def step(self, action):
        time.sleep(0.01)
        return 0, 0.0, True, False, {}


@pytest.mark.slow
def test_a_collection_with_failures_is_partial_at_its_time_limit(tmp_path):
    step = {"env": FirstSceneIsMissing, "episodes": 100_000, "max_failures": 5, "time_limit": 1}
    job = {"corpus": tmp_path / "corpus", "workers": 0, "steps": [{"collect": step}]}
    with time_limit_held_until(lambda: FirstSceneIsMissing.resets > 3):
        report = rollmill.run(job, progress=False)
    (collected,) = report["steps"]
    assert collected["failed"] > 0
    assert collected["remaining"] > 0
    assert (report["status"], collected["status"]) == ("partial", "partial")
    assert rollmill.status(tmp_path / "corpus")["runs"][0]["state"] == "partial"


@pytest.mark.slow
def test_a_rechunk_that_skips_an_array_is_partial_at_its_time_limit(tmp_path):
    store = tmp_path / "store.zarr"
    root = zarr.open_group(store, mode="w", zarr_format=2)
    for name in ("sound", "odd"):
        root.create_array(name, data=np.arange(100), chunks=(10,))
    metadata = json.loads((store / "odd/.zarray").read_text())
    (store / "odd/.zarray").write_text(json.dumps(metadata | {"compressor": {"id": "unheard-of"}}))
    report = rollmill.rechunk(store, chunks=50, time_limit=1e-9, workers=0, progress=False)
    assert (report["status"], report["skipped"], report["remaining"]) == ("partial", 1, 1)
