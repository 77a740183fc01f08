"""Another rollmill corpus as a source: a merge, which copies encoded bytes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc

from ..containers.candidate import Candidate
from ..corpus.files.file_ref import checksum
from ..corpus.files.store import CorpusFiles
from ..corpus.index import history
from ..corpus.index.datasets import DatasetEntry
from ..corpus.index.index import Index, is_unsettled
from ..corpus.index.provenance import Row
from ..corpus.index.schemas import DATASETS, EPISODES, PAIRS, live
from ..corpus.reading.episode import Episode, episode_data
from ..long_lists import LazyList
from ..model.episode import EpisodeData
from ..model.json_values import to_json
from ..options import listed
from ..storage import Location
from .source import Entry, Pair, Plan, Source

_CONTENT = ("num_steps", "instruction", "metadata", "shard_metadata", "success", "splits")
_ROWS_AT_ONCE = 512


class CorpusSource(Source):
    """One dataset of a corpus. A locator is the snapshot's version and the episode's row in the ledger."""

    format = "rollmill"
    reads_planned_version = True
    known_options: ClassVar[Mapping[str, str]] = {"ids": "a list of the episodes to take. By default, all"}

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._index_at = cache(partial(_index, self.location))

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        if candidate.info.is_folder and not candidate.children:
            found = names_a_snapshot(candidate.location)
        else:
            found = "manifest" in candidate.children and history.newest_version(CorpusFiles(candidate.location)) >= 0
        return candidate.location if found else None

    @classmethod
    def members(cls, root: Location) -> list[str | None]:
        return [entry.name for entry in _index(root).datasets.values()]

    def file_versions(self) -> dict[str, str]:
        """The index files that the plan is made from. A tag or a `gc` changes none."""
        index = _index(self.location)
        dataset = index.require_dataset(self.options["member"])
        episodes = index.table(EPISODES).parts_with(dataset.id)
        parts = [*index.table(DATASETS).parts, *episodes, *index.table(PAIRS).parts]
        return {part.file.path: part.file.checksum for part in parts}

    def plan(self) -> Plan:
        index = _index(self.location)
        dataset = index.require_dataset(self.options["member"])
        if "ids" in self.options:
            entries = _chosen_entries(index, dataset, listed(self.options["ids"]))
        else:
            entries = _live_entries(index, dataset.id)
        pairs = [
            _pair(row, index)
            for rows in index.table(PAIRS).scan()
            for row in rows.filter(pc.equal(rows["dataset"], dataset.id)).to_pylist()
        ]
        lost = []
        table = index.table(EPISODES)
        for part in table.parts_with(dataset.id):
            if part.stats["episodes"] < part.rows:
                rows = table.load(part)
                lost += (
                    rows["key"].filter(pc.and_(is_unsettled(rows), pc.equal(rows["dataset"], dataset.id))).to_pylist()
                )
        return Plan(entries, dataset.record(index.store).metadata, pairs, lost=frozenset(lost))

    def read(self, entry: Entry) -> EpisodeData:
        version, row = entry.locator
        episode = episode_data(Episode(self._index_at(version), row))
        for name in episode.columns:
            self.account.map(name, name)
        return episode


def names_a_snapshot(location: Location) -> bool:
    """Whether it is `CORPUS@VERSION` or `CORPUS@TAG`, which is no file or folder."""
    store, label = history.parse_address(location, None)
    return label is not None and "#" not in label and history.newest_version(store) >= 0


def _index(root: Location, version: int | None = None) -> Index:
    store, label = history.parse_address(root, None)
    return Index(store, history.resolve(store, label if version is None else version))


def _live_entries(index: Index, dataset: int) -> Sequence[Entry]:
    table, count = index.table(EPISODES), 0
    for part in table.parts_with(dataset):
        if part.first[0] == part.last[0]:
            count += part.stats["episodes"]
        else:
            count += pc.sum(pc.equal(live(table.load(part))["dataset"], dataset), min_count=0).as_py()
    return LazyList(count, lambda: _entries(index, index.ledger(dataset)))


def _chosen_entries(index: Index, dataset: DatasetEntry, ids: Iterable[str]) -> Sequence[Entry]:
    prefix = f"{dataset.name}/"
    rows = live(index.find(dataset.id, [id.removeprefix(prefix) for id in map(str, ids) if id.startswith(prefix)]))
    return LazyList(len(rows), lambda: _entries(index, [rows]))


def _entries(index: Index, ledger: Iterable[pa.Table]) -> Iterator[Entry]:
    for batch in (batch for rows in ledger for batch in live(rows).to_batches(_ROWS_AT_ONCE)):
        for row in batch.to_pylist():
            yield Entry(row["key"], _version(row), row["bytes"], (index.snapshot.version, row))


def _version(row: Row) -> str:
    """Compaction moves an episode without changing it, so its place does not count."""
    content = [row["added_at"], row["revision"], *(row[name] for name in _CONTENT)]
    return checksum(to_json(content).encode())


def _pair(row: Row, index: Index) -> Pair:
    other_member = None
    if row["dataset_2"] != row["dataset"]:
        other_member = index.datasets[row["dataset_2"]].name
    return Pair(
        (row["key"], row["key_2"]),
        (row["votes"], row["votes_2"]),
        row["beta_priori"] and (row["beta_priori"], row["beta_priori_2"]),
        ((row["start"], row["stop"]), (row["start_2"], row["stop_2"])),
        other_member,
    )
