"""The work of an actor: call the function on some episodes, and write the columns that it returns."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...operators.annotating.calling import Caller
from ...operators.annotating.changes import ColumnEdit, ColumnWriter, plain_rows
from ...operators.annotating.ledger import AnnotatedBatch
from ...operators.corpus.index.provenance import Provenance
from ...operators.corpus.reading.episode import Episode
from ...operators.corpus.reading.selection import Selection
from ...operators.errors import EpisodeError, reworded
from ...operators.model.patterns import matches
from ...operators.model.schema import check_names
from ..runtime import should_stop


@dataclass(frozen=True)
class AnnotateOutcome:
    batch: AnnotatedBatch
    skipped: int
    columns: list[str]
    seconds: float  # Without making the model.


@dataclass(frozen=True)
class Annotator:
    """Annotates a slice of the episodes that are to be done. It keeps the user's model from piece to piece."""

    selection: Selection
    caller: Caller
    name: str
    version: str
    reads: Sequence[str]
    overwrite: bool

    def __call__(self, piece: slice) -> AnnotateOutcome:
        self.caller.prepare()
        started = time.monotonic()
        rows = self.selection.take(piece).rows()
        changes: dict[int, ColumnEdit] = {}
        columns: dict[str, None] = {}
        skipped = 0
        with ColumnWriter(self.selection.index) as writer:
            for number, row in enumerate(plain_rows(rows)):
                if should_stop():
                    break
                if self._lacks_input(row):
                    skipped += 1
                    continue
                changes[number], names = self._annotate(writer, row)
                columns |= dict.fromkeys(names)
            shards = writer.finish()
        seen = rows.filter([number in changes for number in range(len(rows))])
        batch = AnnotatedBatch(seen, list(changes.values()), shards)
        return AnnotateOutcome(batch, skipped, list(columns), time.monotonic() - started)

    def _lacks_input(self, row: dict[str, Any]) -> bool:
        episode = Episode(self.selection.index, row)
        return not all(any(matches(name, pattern) for name in episode) for pattern in self.reads)

    def _annotate(self, writer: ColumnWriter, row: dict[str, Any]) -> tuple[ColumnEdit, list[str]]:
        """The change to an episode, and the columns that the function returned for it."""
        index = self.selection.index
        episode, provenance = Episode(index, row), Provenance.of(row)
        result = self.caller(index, row)
        names = list(result.columns)
        outdated = self._only_ours(provenance) - {*names}
        replaced = []
        try:
            if names:
                replaced = sorted(set(names).intersection(episode) - provenance.added_columns)
                check_names({*episode, *names} - outdated)
            if replaced and not self.overwrite:
                raise EpisodeError(
                    f"It came with a column {replaced[0]!r}. Give the new one another name, or replace it with "
                    "--overwrite."
                )
            change = writer.change(row, outdated, self.name, result.columns)
        except EpisodeError as error:
            message = f"What the function returned for episode {episode.id!r} cannot be stored. {error}"
            raise reworded(error, message) from error
        added = [name for name in names if name not in replaced]
        change.annotations[self.name] = {"version": self.version, "columns": added}
        change.labels, change.metadata = result.labels, result.metadata
        change.alters_source_columns = bool(replaced)
        return change, names

    def _only_ours(self, provenance: Provenance) -> set[str]:
        """The columns that an earlier version added, and no other annotation did."""
        columns = {name: done["columns"] for name, done in provenance.annotations.items()}
        return set(columns.pop(self.name, ())).difference(*columns.values())
