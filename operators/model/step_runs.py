"""Some of an episode's steps, and the keys of the pieces that are made of them."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import UsageError
from ..options import is_whole_number
from .columns import Array, take_rows
from .episode import EpisodeData
from .rows import has_final_row

PIECE_SUFFIX = r"(\[[0-9]+:[0-9]+(~[0-9]+)?\])+$"  # What a piece adds to the key of its parent.


@dataclass(frozen=True)
class StepRuns:
    """Steps in rising order, as half-open spans that neither touch nor overlap."""

    spans: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, spans: Iterable[Sequence[int]]) -> StepRuns:
        return cls(tuple((start, stop) for start, stop in spans))

    @classmethod
    def of_steps(cls, steps: Array) -> StepRuns:
        if not len(steps):
            return cls(())
        breaks = np.flatnonzero(np.diff(steps) != 1)
        starts, lasts = steps[np.append(0, breaks + 1)], steps[np.append(breaks, -1)]
        return cls(tuple(zip(starts.tolist(), (lasts + 1).tolist(), strict=True)))

    @classmethod
    def of_mask(cls, mask: Array) -> StepRuns:
        return cls.of_steps(np.flatnonzero(mask))

    @classmethod
    def parse_span(cls, start: Any, stop: Any, num_steps: int, episode: str) -> StepRuns:
        """A user's span of an episode. None is its beginning or its end."""
        if start is None:
            start = 0
        if stop is None:
            stop = num_steps
        if not (is_whole_number(start) and is_whole_number(stop, start + 1, num_steps)):
            raise UsageError(
                f"Episode {episode!r} has {num_steps:,} steps, so a span needs whole numbers with 0 <= start < stop <= "
                f"{num_steps}; found {start!r:.40} and {stop!r:.40}. Steps count from the episode's first."
            )
        return cls(((operator.index(start), operator.index(stop)),))

    @classmethod
    def parse_mask(cls, mask: Any, num_steps: int, episode: str) -> StepRuns:
        """A user's choice of steps."""
        try:
            flags = np.asarray(mask)
        except ValueError:  # Rows of several lengths.
            flags = np.empty(0, object)
        if flags.dtype != bool or flags.shape != (num_steps,):
            raise UsageError(
                f"Episode {episode!r} has {num_steps:,} steps, so a mask needs as many values of True or False; found "
                f"{flags.dtype} of shape {flags.shape}. The final observation is not a step."
            )
        if not flags.any():
            raise UsageError(f"The mask keeps no step of episode {episode!r}. To be rid of it, delete it.")
        return cls.of_mask(flags)

    def __len__(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    @property
    def start(self) -> int:
        return self.spans[0][0]

    @property
    def stop(self) -> int:
        return self.spans[-1][1]

    def steps(self) -> Array:
        return np.concatenate([np.arange(*span) for span in self.spans])

    def then(self, later: StepRuns) -> StepRuns:
        """What is left once `later` has been taken of these steps."""
        return StepRuns.of_steps(self.steps()[later.steps()])

    def place_of(self, step: int) -> int:
        """How many of these steps come before one of the whole episode."""
        return sum(min(stop, step) - start for start, stop in self.spans if start < step)

    def piece_key(self, key: str, num_steps: int) -> str:
        """The key of these steps of an episode. It is padded, as pieces share a position and sort by key."""
        digits = len(str(num_steps))
        return f"{key}[{self.start:0{digits}}:{self.stop:0{digits}}]"


def take_steps(episode: EpisodeData, runs: StepRuns) -> EpisodeData:
    """The episode with only these steps, and the observation that followed the last of them.

    It keeps its labels. The seed leads to the first observation only, and no end flag is invented.
    """
    steps = runs.steps()
    with_final = np.append(steps, runs.stop)
    columns = {}
    for name, column in episode.columns.items():
        if has_final_row(column, episode.num_steps):
            columns[name] = take_rows(column, with_final)
        else:
            columns[name] = take_rows(column, steps)
    taken = replace(episode, columns=columns, num_steps=len(steps), success=episode.is_success())
    if runs.start > 0:
        taken.seed = None
    if runs.stop < episode.num_steps:
        taken.complete = None
    return taken


def lineage(key: str) -> Iterator[str]:
    """A key, and then those of the episodes that it was cut from, the nearest first."""
    yield key
    for _ in range(key.count("[", len(parent_key(key) or key))):
        key = key[: key.rindex("[")]
        yield key


def parent_key(key: str) -> str | None:
    """The key, or id, of the episode that this one is a piece of, however many splits ago."""
    if not key.endswith("]"):
        return None
    parent = re.sub(PIECE_SUFFIX, "", key)
    if parent in (key, ""):
        return None
    return parent
