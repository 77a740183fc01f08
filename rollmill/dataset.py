"""A named group of episodes."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from .operators.corpus.datasets import DatasetEntry, DatasetRecord
from .operators.corpus.index import Index


class Dataset:
    """What a corpus knows about one of its datasets. `corpus.select("dataset = '…'")` gives its episodes."""

    def __init__(self, index: Index, entry: DatasetEntry) -> None:
        self._index, self._entry = index, entry
        self.name = entry.name
        self.source = entry.source  # Where it was converted from.

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r}>"

    @cached_property
    def _record(self) -> DatasetRecord:
        return self._entry.record(self._index.store)

    @property
    def metadata(self) -> dict[str, Any]:
        return self._record.metadata

    @property
    def settings(self) -> dict[str, Any]:
        """The options of the job that made it, which a job must repeat to add to it."""
        return self._record.settings

    @property
    def receipt(self) -> dict[str, Any] | None:
        """The account of the latest job that added to it."""
        return self._index.run(self._entry.id)
