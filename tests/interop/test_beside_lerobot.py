"""In one environment with LeRobot, what it records converts, and a model learns from it."""

import numpy as np
import pytest
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from numpy.testing import assert_array_equal
from support import cli
from torch.utils.data import DataLoader

import rollmill
from rollmill.operators.codecs.video.priority import keeping_priority

CAMERA = "observation.images.top"
EPISODES, STEPS = 2, 16

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A dataset that LeRobot writes and encodes. Each action is the colour that the camera sees."""
    root = tmp_path_factory.mktemp("lerobot") / "recorded"
    features = {
        CAMERA: {"dtype": "video", "shape": (64, 64, 3), "names": ["height", "width", "channels"]},
        "action": {"dtype": "float32", "shape": (3,), "names": None},
    }
    dataset = LeRobotDataset.create("local/recorded", 10, features=features, root=root, video_backend="pyav")
    for colours in np.random.default_rng(0).integers(30, 220, (EPISODES, STEPS, 3), np.uint8):
        for colour in colours:
            picture = np.full((64, 64, 3), colour)
            dataset.add_frame({CAMERA: picture, "action": colour / np.float32(255), "task": "name the colour"})
        with keeping_priority():
            dataset.save_episode()
    dataset.finalize()
    return root


@pytest.fixture(scope="module")
def windows(recorded):
    url = recorded.with_name("corpus")
    cli.run("convert", recorded, url, "--workers", 1)
    return rollmill.open(url).windows(1, channels_first=True)


def test_converted_video_holds_what_lerobot_reads(recorded, windows):
    theirs = next(iter(DataLoader(LeRobotDataset("local/recorded", root=recorded, video_backend="pyav"), 100)))
    ours = windows[...]

    assert len(theirs["action"]) == EPISODES * STEPS
    assert_array_equal(ours["action"][:, 0], theirs["action"])
    assert_array_equal(ours["observation/images/top"][:, 0], theirs[CAMERA])


def test_a_model_learns_from_video_in_a_data_loader(windows):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    loader = DataLoader(windows, 8, shuffle=True, num_workers=2, persistent_workers=True)

    for _ in range(60):
        for batch in loader:
            seen = batch["observation/images/top"][:, 0].mean((2, 3)) - 0.5
            loss = torch.nn.functional.mse_loss(model(seen), batch["action"][:, 0])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    assert loss.item() < 0.002  # Frames out of step with their actions would leave about 0.05.
