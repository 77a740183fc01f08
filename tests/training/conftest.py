import numpy as np
import pytest
from support.episodes import make_episode

import rollmill

LENGTHS = [12, 1, 20, 0, 3, 9, 14]


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Pictures and states in several shards, with a final observation in each episode."""
    url = tmp_path_factory.mktemp("training")
    with rollmill.Writer(url, name="demo") as writer:
        for number, steps in enumerate(LENGTHS):
            writer.add(make_episode(number, steps, picture=16), key=f"e{number}")
            if number % 3 == 1:
                writer.flush()
    return rollmill.open(url)


@pytest.fixture
def write(url):
    """Writes a dataset of the given episodes, and opens the corpus."""

    def write(episodes, name="demo", url=url, chunks=None, **options):
        with rollmill.Writer(url, name=name, **options) as writer:
            for episode in episodes:
                writer.add(episode)
        if chunks:
            rollmill.optimize(url, chunks=chunks, workers=0, progress=False)
        return rollmill.open(url)

    return write


@pytest.fixture
def noise():
    """Episodes of pictures that do not compress."""

    def noise(episodes, steps, size=32):
        rng = np.random.default_rng(0)
        return [
            {
                "observation": rng.integers(0, 256, (steps, size, size, 3), np.uint8),
                "action": np.arange(steps) + steps * number,
            }
            for number in range(episodes)
        ]

    return noise
