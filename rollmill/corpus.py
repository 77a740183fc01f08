"""Reading a corpus: a facade over the layers below."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, SupportsIndex, overload

import numpy as np
import pyarrow as pa

from .dataset import Dataset
from .operators.columns import Array
from .operators.corpus.pairs import Pairs
from .operators.corpus.selection import Selection
from .operators.corpus.stored_episode import Episode
from .operators.errors import NotFoundError
from .operators.storage import Options, Place
from .operators.training.steps import Steps


def open(url: Place, version: int | str | None = None, storage_options: Options | None = None) -> Corpus:
    """Open one snapshot of a corpus: the newest, or the one that `version` or `URL@VERSION` names."""
    return Corpus(Selection.open(url, version, storage_options))


class Corpus:
    """Episodes of one snapshot. It is read-only, never changes, and can be pickled."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection

    def __repr__(self) -> str:
        return f"<Corpus {self.url}@{self.version}: {len(self):,} episodes>"

    def _repr_html_(self) -> str:
        from .operators.corpus.notebook import corpus_html

        return corpus_html(self._selection)

    @property
    def url(self) -> str:
        return str(self._selection.index.store.root)

    @property
    def version(self) -> int:
        return self._selection.index.snapshot.version

    @property
    def datasets(self) -> dict[str, Dataset]:
        """The datasets by name, in order. A view has those of its episodes."""
        index = self._selection.index
        ids = (
            index.datasets if self._selection.is_whole else set(self._selection.rows()["dataset"].unique().to_pylist())
        )
        return {entry.name: Dataset(index, entry) for id, entry in index.datasets.items() if id in ids}

    @property
    def episodes(self) -> pa.Table:
        """The index, one row per episode."""
        return self._selection.table()

    @cached_property
    def steps(self) -> Steps:
        """The steps of all episodes end to end: `steps[index]`, `steps.read(column, index)` and `len(steps)`."""
        return Steps(self._selection)

    @cached_property
    def pairs(self) -> Pairs:
        """The preference pairs, as a map-style dataset. A view has those with both sides in it."""
        return Pairs(self._selection)

    def select(self, where: str) -> Corpus:
        """The episodes that meet a SQL condition over the columns of `episodes`."""
        return Corpus(self._selection.where(where))

    def sql(self, query: str) -> pa.Table:
        """Run DuckDB SQL over the tables `episodes` and `steps`, which hold these episodes only."""
        from .pipelines.query import run_sql

        return run_sql(self._selection, query)

    def __len__(self) -> int:
        return len(self._selection)

    def __iter__(self) -> Iterator[Episode]:
        return iter(self._selection)

    def __contains__(self, id: str) -> bool:
        try:
            self._selection.find(id)
        except NotFoundError:
            return False
        return True

    @overload
    def __getitem__(self, which: slice | Sequence[int] | list[str] | Array) -> Corpus: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, which: SupportsIndex | str) -> Episode: ...
    def __getitem__(self, which: Any) -> Corpus | Episode:
        """An episode by place or id; or a view by slice, mask, or list of places or ids."""
        if isinstance(which, str):
            return self._selection.find(which)
        if isinstance(which, slice):
            return Corpus(self._selection.take(which))
        if np.ndim(which) == 0:
            return self._selection.episode(operator.index(which))
        places = np.asarray(which) if len(which) else np.empty(0, int)
        if places.dtype.kind in "UO":
            places = self._selection.places_of(places.tolist())
        return Corpus(self._selection.take(places))
