"""The one way to take some rows of a column, or some steps of an episode. It decodes no picture."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..model.columns import BLOCK_BYTES, Array, Column, ColumnLike, LazyColumn, join
from ..model.episode import EpisodeData
from ..model.rows import equal_runs, has_final_row
from ..model.step_runs import StepRuns
from .encoded import EncodedColumn
from .video import VideoColumn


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


def take_rows(column: ColumnLike, rows: Array) -> ColumnLike:
    """Some rows, in rising order and perhaps repeated. JPEG files and video packets stay as they are."""
    if not isinstance(column, Column):
        return column[rows]
    if not len(rows):
        return column.slice(0, 0)
    if (np.diff(rows) == 1).all():
        return column.slice(int(rows[0]), int(rows[-1]) + 1)
    if isinstance(column, VideoColumn):
        return column.take(rows)
    source = column

    def gather(read: Callable[[int, int], Any], wanted: Array) -> Iterator[Any]:
        for start, stop in equal_runs(wanted // rows_per_block(source)):
            run = wanted[start:stop]
            block = read(int(run[0]), int(run[-1]) + 1)
            if isinstance(block, np.ndarray):
                yield block[run - run[0]]
            else:
                yield [block[row] for row in run - run[0]]

    if isinstance(source, EncodedColumn) and source.grid.chunk == (1, *(source.type.shape or ())):

        def fetch(start: int, stop: int) -> Sequence[bytes]:
            return [bytes(chunk) for run in gather(source.fetch, rows[start:stop]) for chunk in run]

        return EncodedColumn(source.type, len(rows), source.codec, fetch)
    return LazyColumn(source.type, len(rows), lambda a, b: join(list(gather(source.read, rows[a:b]))), gaps=source.gaps)


def rows_per_block(column: Column) -> int:
    return max(1, BLOCK_BYTES // max(1, column.type.row_bytes))
