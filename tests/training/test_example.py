import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rollmill

EXAMPLE = Path(__file__).parents[2] / "examples/behaviour_cloning.py"


@pytest.mark.slow
def test_the_cloned_policy_beats_the_random_one(url):
    subprocess.run([sys.executable, EXAMPLE, url], check=True)

    corpus = rollmill.open(url)
    random, clone = (corpus.select(f"dataset = '{name}'").episodes["total_reward"] for name in ("random", "clone"))
    assert np.mean(clone) > 5 * np.mean(random)
