"""Small episodes whose values say which episode and step they belong to."""

import numpy as np

import rollmill


def make_episode(number, steps=5, picture=None):
    rng = np.random.default_rng(number)
    observation = {"state": 1000.0 * number + np.arange((steps + 1) * 3, dtype=np.float32).reshape(-1, 3)}
    if picture:
        ramp = np.add.outer(np.arange(picture), np.arange(picture))[None, :, :, None] * 100 // (2 * picture)
        observation["image"] = (ramp + rng.integers(0, 150, (steps + 1, 1, 1, 3))).astype(np.uint8)
    return {
        "observation": observation,
        "action": rng.normal(size=(steps, 2)).astype(np.float32),
        "reward": np.full(steps, float(number)),
        "terminated": np.arange(steps) == steps - 1,
        "truncated": np.zeros(steps, bool),
    }


def write_corpus(url, numbers=range(4), name="demo", steps=5, picture=None, **options):
    with rollmill.Writer(url, name=name, **options) as writer:
        for number in numbers:
            writer.add(make_episode(number, steps, picture), key=f"e{number}", seed=number)
    return rollmill.open(url)


def ids(corpus):
    return corpus.episodes["id"].to_pylist()
