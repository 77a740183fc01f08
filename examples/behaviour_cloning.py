"""Clone a CartPole controller from its demonstrations, with NumPy alone, and then collect with the clone.

python examples/behaviour_cloning.py my-corpus
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import rollmill

ENV = "CartPole-v1"


def teacher(observation_space, action_space):
    """Pushes the cart towards where the pole is falling."""
    return lambda observation: int(observation @ [0.1, 0.5, 10, 2] > 0)


def clone(observation_space, action_space, checkpoint):
    """The trained policy: one linear layer over normalised observations."""
    weights = np.load(Path(checkpoint, "weights.npy"))
    scaling = rollmill.Normalizer.load(Path(checkpoint, "normalizer.json"))["observation"]
    return lambda observation: int(scaling.normalize(observation) @ weights[:-1] + weights[-1] > 0)


def inputs_and_labels(batch):
    observations = batch["observation"][:, 0]
    return np.column_stack([observations, np.ones(len(observations))]), batch["action"][:, 0]


def train(demonstrations, checkpoint, epochs=10):
    """Logistic regression by stochastic gradient descent. Returns the accuracy on held-out episodes."""
    training, validation = demonstrations.split(0.2, seed=0)
    normalizer = training.normalizer({"observation": "gaussian"})
    options = {"horizon": 1, "columns": ["observation", "action"], "normalizer": normalizer}
    stream = training.windows(**options).stream(batch_size=128, seed=0)
    weights = np.zeros(5)
    for epoch in range(epochs):
        stream.set_epoch(epoch)
        for inputs, labels in map(inputs_and_labels, stream):
            probabilities = 0.5 + 0.5 * np.tanh(inputs @ weights / 2)
            weights -= inputs.T @ (probabilities - labels) / len(labels)
    np.save(Path(checkpoint, "weights.npy"), weights)
    normalizer.save(Path(checkpoint, "normalizer.json"))
    inputs, labels = inputs_and_labels(validation.windows(**options)[...])
    return np.mean((inputs @ weights > 0) == labels)


def main(url):
    def collect(name, **options):
        rollmill.collect(ENV, url, episodes=20, name=name, workers=0, progress=False, **options)
        episodes = rollmill.open(url).select(f"dataset = '{name}'")
        print(f"{name}: mean return {np.mean(episodes.episodes['total_reward']):.1f}")
        return episodes

    collect("random", seed=1)
    demonstrations = collect("teacher", policy=teacher, seed=2)
    with tempfile.TemporaryDirectory() as checkpoint:
        print(f"validation accuracy: {train(demonstrations, checkpoint):.1%}")
        collect("clone", policy=clone, checkpoint=checkpoint, seed=3, overwrite=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", help="a folder or URL for the demonstrations and the clone's episodes")
    main(parser.parse_args().corpus)
