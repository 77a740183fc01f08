"""Built-in columns that follow from an episode's own steps."""

from __future__ import annotations

from itertools import accumulate

import numpy as np

from ..corpus.reading.episode import Episode, episode_data
from ..errors import EpisodeError, reworded
from ..model.columns import Array
from ..transforms.idle import IdleRule


def return_to_go(episode: Episode, gamma: float, reward: str, column: str) -> dict[str, Array]:
    """For each step, the discounted sum of its reward and all later ones. A gap counts as no reward."""
    stored = episode.read(reward, 0, episode.num_steps)
    if not isinstance(stored, np.ndarray) or stored.dtype.kind not in "biuf":
        raise EpisodeError(f"Expected {reward!r} of episode {episode.id!r} to be one column of numbers.")
    rewards = np.ma.filled(stored, 0).astype(np.float64)
    sums = list(accumulate(rewards[::-1], lambda later, now: now + gamma * later))
    return {column: np.array(sums[::-1], np.result_type(stored.dtype, np.float32)).reshape(rewards.shape)}


def idle_flags(episode: Episode, rule: IdleRule, column: str) -> dict[str, Array]:
    """For each step, whether `trim` would take it out by this rule."""
    try:
        return {column: rule.idle(episode_data(episode).columns, episode.num_steps)}
    except EpisodeError as error:
        raise reworded(error, f"Episode {episode.id!r}: {error}") from error
