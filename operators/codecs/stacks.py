"""Rows that each hold several frames, or one with its channels first, kept as a run of ordinary pictures."""

from __future__ import annotations

from array import array
from dataclasses import dataclass

import numpy as np

from ..model.columns import Array, Column, LazyColumn, empty, join
from ..model.schema import ColumnType
from .chunk import can_be_lossy


@dataclass(frozen=True)
class Stacking:
    """How frames lie in a row. Stored corpora depend on the rules of `of`."""

    type: ColumnType
    split: tuple[int, ...]  # The row's shape with four axes.
    order: tuple[int, ...]  # Which of those are the frame, its height, its width and its channel.

    @classmethod
    def of(cls, type: ColumnType) -> Stacking | None:
        """None for a plain picture, and for a row that holds none."""
        shape = type.shape or ()
        if can_be_lossy(type) or len(shape) not in (3, 4) or not all(shape):
            return None
        if len(shape) == 4 and shape[3] in (1, 3):
            stacking = cls(type, shape, (0, 1, 2, 3))
        elif len(shape) == 4:
            stacking = cls(type, shape, (0, 2, 3, 1))
        elif shape[0] <= shape[2]:
            stacking = cls(type, (*_frames_and_channels(shape[0]), *shape[1:]), (0, 2, 3, 1))
        else:
            stacking = cls(type, (*shape[:2], *_frames_and_channels(shape[2])), (2, 0, 1, 3))
        if not can_be_lossy(stacking.frame):
            return None
        return stacking

    @property
    def count(self) -> int:
        """The frames in a row."""
        return self.split[self.order[0]]

    @property
    def frame(self) -> ColumnType:
        return ColumnType(self.type.dtype, tuple(self.split[axis] for axis in self.order[1:]))

    def frames_of(self, rows: Array) -> Array:
        """A view of rows as row × frame × height × width × channel."""
        return rows.reshape(len(rows), *self.split).transpose(0, *(axis + 1 for axis in self.order))

    def rows_of(self, frames: Array) -> Array:
        split = frames.transpose(0, *(np.argsort(self.order) + 1))
        return np.ascontiguousarray(split).reshape(len(frames), *(self.type.shape or ()))


def _frames_and_channels(planes: int) -> tuple[int, int]:
    if planes % 3:
        return planes, 1
    return planes // 3, 3


class Unstacker:
    """Takes an episode's rows in order, and finds the frames that the row before did not have."""

    def __init__(self, stacking: Stacking) -> None:
        self.stacking = stacking
        self._firsts = array("q")
        self._frames = 0
        self._latest: Array | None = None

    @property
    def firsts(self) -> Array:
        """For each row so far, the number of its first frame among all that `add` has returned."""
        return np.array(self._firsts, np.int64)

    def add(self, row: Array) -> Array:
        """Its last frame if the others moved up by one place, and else all."""
        frames: Array = self.stacking.frames_of(row[np.newaxis])[0]
        new = frames
        if self._latest is not None and np.array_equal(self._latest, frames[:-1]):
            new = frames[-1:]
        self._latest = frames[1:].copy()
        self._frames += len(new)
        self._firsts.append(self._frames - len(frames))
        return new


class StackColumn(Column):
    """Row t holds consecutive rows of `frames`, from `firsts[t]` on."""

    def __init__(self, stacking: Stacking, frames: Column, firsts: Array) -> None:
        super().__init__(stacking.type, len(firsts))
        self.stacking, self.frames, self.firsts = stacking, frames, firsts
        self.codec = frames.codec

    @classmethod
    def of(cls, stacking: Stacking, column: Column) -> StackColumn:
        """The same rows. It reads them to find the repeats, and again whenever frames are asked for."""
        unstacker = Unstacker(stacking)
        for block in column.blocks():
            for row in np.asarray(block):
                unstacker.add(row)
        firsts = unstacker.firsts
        ends = firsts + stacking.count

        def read(start: int, stop: int) -> Array:
            blocks = []
            for first in range(start, stop, column.rows_per_block):
                numbers = np.arange(first, min(first + column.rows_per_block, stop))
                rows = ends.searchsorted(numbers, "right")
                stacks = stacking.frames_of(np.asarray(column.read(int(rows[0]), int(rows[-1]) + 1)))
                blocks.append(stacks[rows - rows[0], numbers - firsts[rows]])
            return np.asarray(join(blocks))

        return cls(stacking, LazyColumn(stacking.frame, int(ends.max(initial=0)), read), firsts)

    def read(self, start: int, stop: int) -> Array:
        if stop <= start:
            return np.asarray(empty(self.type))
        part = self.slice(start, stop)
        frames = np.asarray(part.frames.read(0, len(part.frames)))
        return self.stacking.rows_of(frames[part._numbers(part.firsts)])

    def slice(self, start: int, stop: int) -> StackColumn:
        firsts = self.firsts[start:stop]
        if not len(firsts):
            return StackColumn(self.stacking, self.frames.slice(0, 0), firsts)
        first, end = int(firsts.min()), int(firsts.max()) + self.stacking.count
        return StackColumn(self.stacking, self.frames.slice(first, end), firsts - first)

    def take(self, rows: Array) -> StackColumn:
        firsts = self.firsts[rows]
        needed = np.unique(self._numbers(firsts))
        return StackColumn(self.stacking, self.frames.take(needed), needed.searchsorted(firsts))

    def _numbers(self, firsts: Array) -> Array:
        return firsts[:, np.newaxis] + np.arange(self.stacking.count)
