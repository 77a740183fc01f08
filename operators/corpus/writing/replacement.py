"""The one rule for what may replace or remove an episode.

An episode gives way only to a whole read of other content. Its labels and votes pass to what replaces it. Whatever
would cost more than that needs `prune` or an overwrite, and is counted. A task that has read an episode again applies
`Terms.judge`, and the commit applies `Succession`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from ...model.episode import EpisodeData
from ...model.step_runs import lineage, parent_key
from ...units import counted
from ..index.datasets import UNFINISHED
from ..index.index import Index
from ..index.provenance import Provenance, Row
from ..index.schemas import (
    DELETED,
    EVICTED,
    FAILED,
    FILTERED,
    LIVE,
    PAIR_SIDES,
    PAIRS,
    UNSETTLED,
    live,
    with_values,
)
from ..shards.layout import Layout
from .likeness import Likeness, has_same_summary, likeness

Span: TypeAlias = Callable[[int, int], tuple[int, int]]

# The kinds of curation that can be lost, each with the noun for one of it.
LOSSES = {"deletions": "deletion", "labels": "relabelling", "pairs": "preference pair", "edits": "edit"}
_OUTDATED = "outdated:"  # Leads the source version of each row that an overwrite has yet to replace.
_MOST_REMOVED = 0.1  # Of a dataset's episodes, without `prune`.


class RereadVerdict(Enum):
    """What a second read of a key means for its row."""

    REPLACE = "the same episode, with new content"
    OTHER = "another episode under the same key, which inherits nothing"
    SAME = "nothing but the source's version has changed"


class Kept(Enum):
    """Why an episode stays although its source no longer agrees with it."""

    LESS = "The source lacks chunks, columns or steps of it. If that is meant, use --prune."
    EDITED = "Its source has changed, but its steps were edited or re-encoded here. To replace it, use --overwrite."
    VOTED = "Its length has changed, and votes refer to some of its steps. To give those up, use --prune."
    CURATED = "The source no longer gives it, but it has labels, edits or votes. To remove it, use --prune."
    MANY = "The source no longer gives over a tenth of the dataset. If that is meant, use --prune."
    HIDDEN = "The source is damaged, and may still hold it. Mend the source."
    UNREPLACED = "Some of the episodes that are to replace it failed. Mend them, or use --prune."


def is_outdated(row: Row) -> bool:
    return str(row["source_version"]).startswith(_OUTDATED)


def version_of(row: Row) -> str | None:
    """The version of the source that the row was read from."""
    return (row["source_version"] or "").removeprefix(_OUTDATED) or None


def pieces_left(index: Index, row: Row) -> list[Row]:
    """The rows of the pieces as which a split episode lives on. An overwrite gives them up, so then there are none."""
    if row["state"] != DELETED or row["reason"] is None or is_outdated(row):
        return []
    neighbours = live(index.rows_at(row["dataset"], row["position"])).drop_columns("added_at").to_pylist()
    return [piece for piece in neighbours if row["key"] in lineage(piece["key"])]


def outdated_rows(rows: pa.Table) -> pa.Table:
    return rows.filter(pc.starts_with(rows["source_version"], _OUTDATED))


def count_outdated(index: Index) -> Counter[str]:
    """By dataset, the episodes that an unfinished overwrite has yet to replace."""
    counts: Counter[str] = Counter()
    for entry in index.datasets.values():
        if entry.source and UNFINISHED in entry.record(index.store).settings:
            for rows in index.ledger(entry.id):
                counts.update(_outdated_datasets(index, rows))
    return counts


def unfinished_note(index: Index, rows: pa.Table) -> str | None:
    """A warning for those who are about to use these rows, if an overwrite has yet to replace some."""
    names = _outdated_datasets(index, rows)
    if not names:
        return None
    return (
        f"An overwrite of {', '.join(map(repr, sorted(set(names))))} is unfinished: it has yet to replace "
        f"{counted(len(names), 'selected episode')}, which may have other settings. Run that `convert` again."
    )


def _outdated_datasets(index: Index, rows: pa.Table) -> list[str]:
    return [index.datasets[id].name for id in live(outdated_rows(rows))["dataset"].to_pylist()]


def curation_of(index: Index, dataset: int) -> Counter[str]:
    """What would be lost with the whole of a dataset."""
    succession = Succession(index, dataset)
    for rows in index.ledger(dataset):
        succession.expect(rows["key"].to_pylist())
        for row in rows.drop_columns("added_at").to_pylist():
            succession.give_up(row)
    return succession.lost


def loss_warnings(lost: Counter[str], *, dry_run: bool) -> list[str]:
    losses = ", ".join(counted(lost[name], noun) for name, noun in LOSSES.items() if lost[name])
    if not losses:
        return []
    if dry_run:
        return [f"Curation that may not outlive this run: {losses}."]
    return [f"Curation that could not be kept: {losses}. `rollback` brings back the version before."]


def as_outdated(rows: pa.Table) -> pa.Table:
    versions = as_current(rows)["source_version"].fill_null("")
    return with_values(rows, source_version=pc.binary_join_element_wise(_OUTDATED, versions, ""))


def as_current(rows: pa.Table) -> pa.Table:
    versions = pc.replace_substring_regex(rows["source_version"], f"^{_OUTDATED}", "")
    return with_values(rows, source_version=pc.if_else(pc.equal(versions, ""), None, versions))


@dataclass(frozen=True)
class Terms:
    """What a job may do to a dataset's stored episodes, and how they relate to those that it reads."""

    prune: bool = False
    positional_keys: bool = False
    other_source: bool = False  # The outdated rows came from another place.
    other_settings: bool = False  # They were made with other options.
    cut: frozenset[str] = frozenset()  # Outdated keys that live on as pieces. They come back whole.

    @property
    def mixes(self) -> bool:
        """Whether outdated episodes are of another kind than their replacements."""
        return self.other_source or self.other_settings

    def trusts_key(self, old: Row, version: str) -> bool:
        """Whether the key is sure to name the episode that it named before."""
        if version_of(old) == version:
            return True
        return not self.positional_keys and not (self.other_source and is_outdated(old))

    def spares(self, old: Row, version: str, absent: Sequence[str], *, shows_less: bool) -> bool:
        """Whether a live episode stays because this read of it is not known to be as full as the stored one."""
        if self.prune or version_of(old) == version:
            return False
        return shows_less or not set(Provenance().lacking(absent).absent) <= set(Provenance.of(old).absent)

    def judge(
        self, index: Index, old: Row, episode: EpisodeData, version: str, absent: Sequence[str], layout: Layout
    ) -> RereadVerdict | Kept:
        """What becomes of a row, now that its key was read again, less the `absent` parts."""
        redone, trusted = is_outdated(old), self.trusts_key(old, version)
        if old["key"] in self.cut:
            return RereadVerdict.OTHER
        pieces = pieces_left(index, old)
        if pieces and (trusted or has_same_summary(old, episode)):
            if all(likeness(index, piece, episode, layout) is Likeness.SAME for piece in pieces):
                return RereadVerdict.SAME
            return Kept.EDITED
        if old["state"] == DELETED or (old["state"] == EVICTED and not redone):
            if has_same_summary(old, episode):
                return RereadVerdict.SAME
            return RereadVerdict.OTHER
        if old["state"] != LIVE or version_of(old) == version:
            return RereadVerdict.REPLACE

        provenance, found = Provenance.of(old), None
        if not (redone and self.other_settings):
            found = likeness(index, old, episode, layout)
        if found is Likeness.SAME and redone:
            return RereadVerdict.REPLACE
        if found is Likeness.SAME:
            return RereadVerdict.SAME
        if self.spares(old, version, absent, shows_less=found is Likeness.LESS and (trusted or not redone)):
            return Kept.LESS
        if provenance.has_step_edits and not redone:
            return Kept.EDITED
        values_tell = found is not None and not provenance.has_step_edits
        if trusted or (not values_tell and has_same_summary(old, episode)):
            return RereadVerdict.REPLACE
        return RereadVerdict.OTHER


class Succession:
    """One commit's decisions about a dataset's stored episodes, with its account of them.

    `others` are the keys that now name other episodes than their rows do. `span` says where the job's transforms put
    a range of the source's steps.
    """

    def __init__(
        self, index: Index, dataset: int, *, prune: bool = False, others: Container[str] = (), span: Span | None = None
    ) -> None:
        self._span = span
        self._index, self._dataset, self._prune, self._others = index, dataset, prune, others
        self.kept: dict[str, Kept] = {}
        self.lost: Counter[str] = Counter()  # By the names in LOSSES.
        self.carried: list[str] = []  # Keys whose labels or votes now describe new content.
        self.dropped_pairs: dict[int, dict[str, Any]] = {}
        self.changed_pairs: dict[int, dict[str, Any]] = {}
        self._pairs: dict[str, list[dict[str, Any]]] = {}  # By the keys that were looked up.

    def expect(self, keys: Iterable[str]) -> None:
        """Look up the pairs of many episodes at once, before asking about them one by one."""
        found: dict[str, list[dict[str, Any]]] = {key: [] for key in keys if key not in self._pairs}
        if not (found and self._index.count(PAIRS)):
            return
        episodes = pa.table({"dataset": pa.repeat(self._dataset, len(found)), "key": list(found)})
        pairs = self._index.pairs_naming(episodes).to_pylist()
        for side in PAIR_SIDES:
            for pair in pairs:
                if pair["dataset" + side] == self._dataset and pair["key" + side] in found:
                    found[pair["key" + side]].append(pair)
        self._pairs |= found

    def gives_way(self, old: Row, new: Row) -> bool:
        """A settled key gives way only to a changed source, and an episode only to an episode."""
        if old["state"] in UNSETTLED:
            return new["state"] != FAILED or not old["edited"]  # A lost episode's labels wait for it.
        if new["state"] == FAILED or new["source_version"] is None:
            return False
        if old["source_version"] in (None, new["source_version"]):
            return False
        if old["state"] == DELETED:
            return old["key"] in self._others
        if old["state"] == EVICTED:
            return is_outdated(old)
        if old["state"] == FILTERED:
            return True
        if new["state"] != LIVE:
            return False
        if is_outdated(old):
            return True
        if Provenance.of(old).has_step_edits:
            self.kept[old["key"]] = Kept.EDITED
        elif not self._prune and any(self._moved(pair, old, new) is None for pair in self._pairs_of(old)):
            self.kept[old["key"]] = Kept.VOTED
        return old["key"] not in self.kept

    def hand_over(self, old: Row, new: Row) -> bool:
        """Move the pairs of a row that gives way. Says whether the new row is the same episode, and gets its labels."""
        if old["key"] in self._others or new["state"] != LIVE:
            self.give_up(old)
            return False
        if old["state"] == LIVE:
            provenance = Provenance.of(old)
            self.lost["edits"] += provenance.has_step_edits
            if not is_outdated(old) and (provenance.has_labels or self._pairs_of(old)):
                self.carried.append(old["key"])
        for pair in self._pairs_of(old):
            moved = self._moved(self.changed_pairs.get(pair["id"], pair), old, new)
            if moved is None:
                self._drop(pair)
            elif moved != pair:
                self.changed_pairs[pair["id"]] = moved
        return True

    def give_up(self, old: Row) -> None:
        """Count what goes with a row."""
        if old["state"] == DELETED and old["reason"] is None:
            self.lost["deletions"] += 1
        if old["state"] == LIVE:
            provenance = Provenance.of(old)
            self.lost["labels"] += provenance.has_labels
            self.lost["edits"] += provenance.has_step_edits
        for pair in self._pairs_of(old):
            self._drop(pair)

    def removable(self, rows: Sequence[Row], episodes: int) -> list[Row]:
        """Which of the rows that a source no longer gives may go, from a dataset of so many episodes."""
        too_many = sum(row["state"] == LIVE for row in rows) > max(1, _MOST_REMOVED * episodes)
        self.expect(row["key"] for row in rows)
        going = []
        for row in rows:
            if row["state"] == DELETED:
                continue  # It stays known, in case it returns.
            if self._prune or not (too_many or row["edited"] or self._pairs_of(row)):
                going.append(row)
            elif row["state"] == LIVE and too_many:
                self.kept[row["key"]] = Kept.MANY
            elif row["state"] == LIVE:
                self.kept[row["key"]] = Kept.CURATED
        # An episode whose pieces go was never deleted, so it may return.
        wholes = {parent_key(row["key"]) for row in going if version_of(row) is None}
        going += [row for row in rows if row["state"] == DELETED and not wholes.isdisjoint(lineage(row["key"]))]
        return going

    def _drop(self, pair: dict[str, Any]) -> None:
        self.lost["pairs"] += pair["id"] not in self.dropped_pairs
        self.dropped_pairs[pair["id"]] = pair

    def _moved(self, pair: dict[str, Any], old: Row, new: Row) -> dict[str, Any] | None:
        """A vote on a whole episode holds at any length; one on some steps, only if it is known where they went."""
        moved, before, now = dict(pair), old["num_steps"], new["num_steps"]
        for side in PAIR_SIDES:
            if (pair["dataset" + side], pair["key" + side]) != (self._dataset, old["key"]) or before == now:
                continue
            steps = pair["start" + side], pair["stop" + side]
            if steps == (0, before):
                steps = 0, now
            elif self._span and is_outdated(old) and self._span(0, before) == (0, now):
                steps = self._span(*steps)
            else:
                return None
            if steps[0] == steps[1]:
                return None
            moved["start" + side], moved["stop" + side] = steps
        return moved

    def _pairs_of(self, row: Row) -> Sequence[dict[str, Any]]:
        if row["state"] != LIVE:
            return ()
        self.expect([row["key"]])
        return self._pairs.get(row["key"], ())
