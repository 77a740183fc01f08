"""Functions to annotate with, and the corpus that `data/corpus-v2` was written as."""

import numpy as np

import rollmill
from support.episodes import write_corpus

QUIET = {"workers": 0, "progress": False}


def doubled(episode, factor=2):
    return {"value": factor * episode["reward"], "extra": {"pair": episode["observation/state"][:, :2]}}


def values(url, name="value", version=None):
    """Each episode's first row of a column, or None."""
    return [episode[name][0].tolist() if name in episode else None for episode in rollmill.open(url, version)]


def of_every_kind(episode):
    steps = np.arange(episode.num_steps)
    return {
        "mask": (episode["observation/image"][..., 0] > 100).astype(np.uint8),
        "wide": np.outer(steps, np.arange(1100, dtype=np.float32)),
        "caption": [f"step {step}" for step in steps],
        "sparse": [None if step % 2 else float(step) for step in steps],
        "boxes": [np.ones((step, 4), np.int16) for step in steps],
        "instruction": f"task {episode.seed}",
    }


def write_overlays(url):
    """Episodes with no overlay, with one, with two, and with one over a column that was folded in."""
    write_corpus(url, range(2), picture=16)
    rollmill.annotate(url, doubled, name="value", **QUIET)
    rollmill.optimize(url, **QUIET)
    write_corpus(url, range(2, 5), picture=16)
    newer = {"version": "2", "function_kwargs": {"factor": 3}}
    rollmill.annotate(url, doubled, name="value", where="seed IN (1, 2, 3)", **newer, **QUIET)
    rollmill.annotate(url, of_every_kind, where="seed = 3", **QUIET)
