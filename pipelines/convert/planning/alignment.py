"""Going through a source's entries and a dataset's ledger side by side, holding only the rows where they differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from ....operators.corpus.index.index import Index
from ....operators.corpus.index.provenance import Row
from ....operators.corpus.index.schemas import LIVE, live
from ....operators.corpus.writing.replacement import as_outdated, outdated_rows
from ....operators.long_lists import PackedList, in_batches
from ....operators.model.step_runs import lineage
from ....operators.sources.source import Entry
from ....operators.sources.watch import Listing

_ROWS_AT_ONCE = 1024
_FIELDS = ["key", "state", "source_version", "position"]


class Alignment:
    """A dataset's rows, held against the listing of its source."""

    def __init__(self, index: Index, dataset: int, listing: Listing) -> None:
        self._index, self._dataset, self._listing = index, dataset, listing
        self.episodes = 0  # The live ones.
        self.moves: PackedList[tuple[str, int]] = PackedList()  # After `walk`: the new place of keys that stay.
        self.is_in_order = True  # After `walk`: whether the ledger has the listed keys in the source's order.
        self._unlisted: list[pa.RecordBatch] = []
        self._followers: dict[str | None, list[tuple[str, int]]] = defaultdict(list)  # By the listed key before them.
        self._is_stored = np.zeros(len(listing), bool)  # By the listing's slots.
        before = None
        for rows in self._batches():
            before = self._note(rows, before)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        for rows in self._index.ledger(self._dataset):
            yield from filter(len, rows.select(_FIELDS).to_batches(_ROWS_AT_ONCE))

    def _note(self, rows: pa.RecordBatch, before: str | None) -> str | None:
        """Returns the last listed key so far."""
        keys: list[str] = rows["key"].to_pylist()
        slots = self._listing.slots(keys)
        self._is_stored[slots[slots >= 0]] = True
        self.episodes += len(live(rows))
        if (slots >= 0).all():
            return keys[-1]
        self._unlisted.append(rows.filter(pa.array(slots < 0)))
        for row, slot in zip(rows.to_pylist(), slots.tolist(), strict=True):
            if slot >= 0:
                before = row["key"]
            elif row["state"] == LIVE:
                self._followers[before].append((row["key"], row["position"]))
        return before

    @property
    def lists_every_row(self) -> bool:
        return not self._unlisted

    def unlisted(self, *, outdated: bool) -> Iterator[Row]:
        """The rows whose keys the source does not list. With `outdated`, as an overwrite will have marked them."""
        return _rows(self._unlisted, outdated)

    def has_changed_episodes(self) -> bool:
        """Whether the source lists another version of a live episode that is not outdated."""
        for batch in self._batches():
            rows = live(pa.table(batch))
            keys, versions = rows["key"].to_pylist(), rows["source_version"].fill_null("").to_pylist()
            differing = rows.filter(self._listing.lists_otherwise(keys, versions))
            if len(outdated_rows(differing)) < len(differing):
                return True
        return False

    def walk(self, entries: Iterable[Entry], *, outdated: bool) -> Iterator[tuple[int, Entry, Row | None]]:
        """Each entry, with its place in the dataset and its row. An unlisted one stays behind what it follows."""
        rows = _rows(map(self._only_listed, self._batches()), outdated)
        passed: dict[str, Row] = {}  # On the way to a row that the source lists earlier.
        position = self._place_followers(None, -1)
        for batch in in_batches(entries, _ROWS_AT_ONCE):
            are_stored = self._is_stored[self._listing.slots([entry.key for entry in batch])]
            for entry, is_stored in zip(batch, are_stored.tolist(), strict=True):
                position += 1
                row = passed.pop(entry.key, None)
                if is_stored and row is None:
                    row = self._advance(rows, entry.key, passed)
                if row and row["position"] != position:
                    self.moves.append((entry.key, position))
                yield position, entry, row
                position = self._place_followers(entry.key, position)

    def _only_listed(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        if self.lists_every_row:
            return rows
        return rows.filter(pa.array(self._listing.slots(rows["key"].to_pylist()) >= 0))

    def _advance(self, rows: Iterator[Row], key: str, passed: dict[str, Row]) -> Row | None:
        """Keys are compared here, so two that share a hash cannot be taken for each other."""
        for row in rows:
            if row["key"] == key:
                return row
            passed[row["key"]], self.is_in_order = row, False
        return None

    def _place_followers(self, key: str | None, position: int) -> int:
        """Returns the last place that is taken."""
        for follower, stored in self._followers.get(key, ()):
            if key is None or key not in lineage(follower):  # Pieces share the place of their whole.
                position += 1
            if stored != position:
                self.moves.append((follower, position))
        return position


def _rows(batches: Iterable[pa.RecordBatch], outdated: bool) -> Iterator[Row]:
    for rows in map(pa.table, batches):
        if outdated:
            rows = as_outdated(rows)
        yield from rows.to_pylist()
