"""Preference pairs as a map-style dataset."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..corpus.index.schemas import PAIR_SIDES, PAIRS, qualified_keys
from ..corpus.reading.episode import Episode, episode_data
from ..corpus.reading.selection import Selection
from ..errors import NotFoundError, UsageError
from ..model.columns import Array, as_column
from ..model.schema import is_under
from ..options import listed

_UNIFORM_PRIOR = (1.0, 1.0)


class Pairs:
    """The preference pairs whose two sides are both among some episodes.

    An item is a dict. It has each numeric column of the first side, padded with zeros to `max_length` rows, and that
    side's `length`, `votes` and `beta_priori`; the same for the second side with `_2` added; and the pair's `id`.
    """

    def __init__(self, selection: Selection, columns: Sequence[str] | None = None) -> None:
        self._selection, self._columns = selection, columns

    def __reduce__(self) -> tuple[object, ...]:
        return Pairs, (self._selection, self._columns)

    def __repr__(self) -> str:
        return f"<Pairs: {len(self):,}>"

    def with_columns(self, columns: Sequence[str]) -> Pairs:
        """The same pairs, reading only these columns or groups of columns."""
        return Pairs(self._selection, listed(columns))

    @cached_property
    def _rows(self) -> pa.Table:
        rows = self._selection.index.table(PAIRS).read()
        if len(rows) and not self._selection.is_whole:
            present = qualified_keys(self._selection.rows()).combine_chunks()
            rows = rows.filter(pc.and_(*(pc.is_in(qualified_keys(rows, side), present) for side in PAIR_SIDES)))
        return rows

    @cached_property
    def table(self) -> pa.Table:
        """`id`, then `episode`, `start`, `stop`, `votes` and `beta_priori`, then those again with `_2` added."""
        rows, datasets = self._rows, self._selection.index.datasets
        ids = pa.array(list(datasets), pa.int32())
        names = pa.array([entry.name for entry in datasets.values()], pa.string())
        columns = {"id": rows["id"]}
        for side in PAIR_SIDES:
            dataset = names.take(pc.index_in(rows["dataset" + side], ids))
            columns["episode" + side] = pc.binary_join_element_wise(dataset, rows["key" + side], "/")
            columns |= {name + side: rows[name + side] for name in ("start", "stop", "votes", "beta_priori")}
        return pa.table(columns)

    @cached_property
    def max_length(self) -> int:
        """The steps of the longest side."""
        lengths = (pc.subtract(self._rows["stop" + side], self._rows["start" + side]) for side in PAIR_SIDES)
        return max(pc.max(each).as_py() or 0 for each in lengths)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, place: SupportsIndex) -> dict[str, Any]:
        place = operator.index(place)
        if not -len(self) <= place < len(self):
            raise IndexError(f"There is no pair {place}: there are {len(self)}.")
        (pair,) = self._rows.slice(place % len(self), 1).to_pylist()
        index = self._selection.index
        item: dict[str, Any] = {}
        for side in PAIR_SIDES:
            (row,) = index.find(pair["dataset" + side], [pair["key" + side]]).drop_columns("added_at").to_pylist()
            start, stop = pair["start" + side], pair["stop" + side]
            values: dict[str, Any] = self._padded(Episode(index, row), start, stop)
            values["length"] = stop - start
            values["votes"] = pair["votes" + side]
            values["beta_priori"] = np.array(pair["beta_priori" + side] or _UNIFORM_PRIOR)
            item |= {name + side: value for name, value in values.items()}
        return item | {"id": pair["id"]}

    def _padded(self, episode: Episode, start: int, stop: int) -> dict[str, Array]:
        types = {name: as_column(column).type for name, column in episode_data(episode).columns.items()}
        for wanted in self._columns or ():
            if wanted not in episode:
                raise NotFoundError(f"Episode {episode.id!r} has no column {wanted!r}. It has {', '.join(types)}.")
            if wanted in types and not types[wanted].is_fixed_size:
                raise UsageError(f"{wanted!r} is {types[wanted]}, which cannot be padded. Read it from the episode.")
        padded = {}
        for name, type in types.items():
            if type.is_fixed_size and (self._columns is None or any(is_under(name, c) for c in self._columns)):
                padded[name] = np.zeros((self.max_length, *(type.shape or ())), type.numpy_dtype)
                padded[name][: stop - start] = np.ma.filled(episode.read(name, start, stop), 0)
        return padded
