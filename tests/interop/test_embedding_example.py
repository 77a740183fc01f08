import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from support.peers import TOOLS

import rollmill

EXAMPLE = Path(__file__).parents[2] / "examples/similar_episodes.py"


def test_a_pretrained_model_finds_the_two_takes_of_one_scene(url):
    y, x = np.mgrid[:64, :64]
    scenes = {
        "stripes": x // 4 % 2,
        "squares": (x // 8 + y // 8) % 2,
        "disc": np.hypot(x - 28, y - 32) < 14,
        "ramp": y / 64,
        "disc-again": np.hypot(x - 36, y - 26) < 12,
    }
    with rollmill.Writer(url, name="lab", images="jpeg") as writer:
        for key, scene in scenes.items():
            frames = np.stack([np.roll(scene, step, axis=1)[..., None] * [250, 120, 40] for step in range(3)])
            writer.add({"observation/image": frames.astype(np.uint8), "action": np.zeros(2)}, key=key)

    command = [sys.executable, EXAMPLE, url, "observation/image", "--workers", "0"]
    lines = subprocess.check_output(command, text=True, env=os.environ | {"HF_HUB_CACHE": str(TOOLS / "models")})

    assert lines.splitlines()[1].split()[1:] == ["lab/disc", "lab/disc-again"]
    assert rollmill.open(url)["lab/disc"]["embedding"].shape == (3, 512)
