"""Copies of a vector environment's batches, on their way from the caller's loop to the assembler."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...model.columns import Array

# An episode's id is its slot, shifted by this, plus how many episodes that slot had before.
SLOT_SHIFT = 40
NO_ROW = -1

# A batch by column. What is no array of numbers is a list with one Python value, or None, for each row.
Leaves: TypeAlias = dict[str, Array | list[Any]]
# The columns of `Endings.labels`. Metadata is JSON.
SEED, INSTRUCTION, METADATA = range(3)


def first_episodes(slots: int) -> Array:
    return np.arange(slots, dtype=np.int64) << SLOT_SHIFT


def slot_and_turn(episodes: Array) -> tuple[Array, Array]:
    return episodes >> SLOT_SHIFT, episodes & (2**SLOT_SHIFT - 1)


class BatchEntry(NamedTuple):
    """Values, and the episode and row to which each belongs. Those with NO_ROW belong nowhere."""

    episodes: Array
    rows: Array
    leaves: Leaves
    has_final_row: bool  # Whether these columns have a row for the reset, and then one after each step.


class Endings(NamedTuple):
    """Episodes that get no further rows. One without steps is dropped."""

    episodes: Array
    steps: Array
    complete: Array
    labels: Array  # Python objects: SEED, INSTRUCTION and METADATA of each, or None.

    def take(self, places: Array | slice) -> Endings:
        return Endings(*(values[places] for values in self))


@dataclass
class VectorBlock:
    """What one call to the environment brought."""

    entries: list[BatchEntry] = field(default_factory=list)
    endings: list[Endings] = field(default_factory=list)
    bytes: int = 0
