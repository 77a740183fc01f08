"""Steps with the observation that followed them, for offline RL."""

from __future__ import annotations

from typing import Literal, TypeAlias, get_args

import numpy as np

from ..corpus.reading.flat_index import FlatIndex
from ..corpus.reading.placements import Placements
from ..corpus.reading.selection import Selection
from ..errors import UsageError
from ..model.columns import Array
from ..model.schema import is_under
from ..options import ColumnPatterns
from .gather import column_readers
from .samples import SampleBatch, Samples

# What becomes of an episode's last step where the observation after it was not recorded.
LastStep: TypeAlias = Literal["terminal", "keep", "drop"]

_DEFAULT_GROUPS = ("observation", "action", "reward", "terminated", "truncated")


class Transitions(Samples):
    """Samples of one step each, with the observation after it."""

    def __init__(self, selection: Selection, columns: ColumnPatterns, last_step: LastStep) -> None:
        if last_step not in get_args(LastStep):
            raise UsageError(f"Expected last_step to be one of {', '.join(get_args(LastStep))}; found {last_step!r}.")
        placements = Placements.with_steps(selection)
        if columns is None:
            names = [name for name in placements.numeric() if name.partition("/")[0] in _DEFAULT_GROUPS]
        else:
            names = placements.matching(columns)
        types, steps = placements.types(names), placements.num_steps
        self._observations = [name for name in types if is_under(name, "observation")]
        if len(placements) and not self._observations:
            raise UsageError(f"Transitions need an observation, and the columns read are {', '.join(types) or 'none'}.")
        taken = set(types) & {"has_next", *(f"next_{name}" for name in self._observations)}
        if taken:
            raise UsageError(f"Transitions have their own {min(taken)!r}. Leave out the column of that name.")
        self._last_rows = np.minimum.reduce([steps, *(placements.lengths(name) - 1 for name in self._observations)])
        keeps_last = self._last_rows == steps
        if last_step == "keep":
            keeps_last[:] = True
        elif last_step == "terminal" and not keeps_last.all():
            keeps_last |= _ends_terminated(placements, np.flatnonzero(~keeps_last))
        super().__init__(placements, types, FlatIndex(np.where(keeps_last, steps, steps - 1), "transition"))

    def rows(self, places: Array, offsets: Array) -> dict[str, Array]:
        both = np.stack([offsets, np.minimum(offsets + 1, self._last_rows[places])], axis=1)
        return super().rows(places, offsets) | dict.fromkeys(self._observations, both)

    def arrange(self, values: dict[str, Array], places: Array, offsets: Array) -> SampleBatch:
        def column(name: str, position: int) -> Array | list[Array]:
            lines = values[name][:, position]
            if self.readers[name].type.shape is None:
                return list(lines)
            return np.require(lines, requirements="C")

        following = {f"next_{name}": column(name, 1) for name in self._observations}
        return {name: column(name, 0) for name in values} | following | {"has_next": offsets < self._last_rows[places]}


def _ends_terminated(placements: Placements, places: Array) -> Array:
    """Which of these episodes end in a terminal state, where no value is bootstrapped from the next observation."""
    ends = np.zeros(len(placements), bool)
    if "terminated" in placements.numeric():
        flagged = Placements(placements.selection, places[placements.lengths("terminated")[places] > 0])
        for name, reader in column_readers(flagged, flagged.types(flagged.matching("terminated"))).items():
            flags = np.ma.filled(reader.read(np.arange(len(flagged)), flagged.lengths(name)[:, None] - 1), 0)
            ends[flagged.given_places] = flags.reshape(len(flagged), -1).any(axis=1)
    return ends
