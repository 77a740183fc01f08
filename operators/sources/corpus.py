"""Another rollmill corpus as a source: a merge, which copies encoded bytes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any, ClassVar, overload

import pyarrow.compute as pc

from ..containers.candidate import Candidate
from ..corpus.files.file_ref import checksum
from ..corpus.files.store import CorpusFiles
from ..corpus.index import history
from ..corpus.index.index import Index, is_unsettled
from ..corpus.index.provenance import Row
from ..corpus.index.schemas import EPISODES, PAIRS, live
from ..corpus.index.snapshot import TablePart
from ..corpus.reading.episode import Episode, episode_data
from ..model.episode import EpisodeData
from ..model.json_values import to_json
from ..options import listed
from ..storage import Location
from .source import Entry, Pair, Plan, Source

_CONTENT = ("num_steps", "instruction", "metadata", "shard_metadata", "success", "splits")
_ROWS_AT_ONCE = 512


class _LiveEntries(Sequence[Entry]):
    """A dataset's episodes as entries, which are made while they are gone through. That starts at the first."""

    def __init__(self, index: Index, dataset: int, count: int | None = None) -> None:
        self._index, self._dataset = index, dataset
        if count is None:
            count = sum(map(self._count_in, index.table(EPISODES).parts_with(dataset)))
        self._count = count

    def _count_in(self, part: TablePart) -> int:
        if part.first[0] == part.last[0]:
            return int(part.stats["episodes"])
        rows = live(self._index.table(EPISODES).load(part))
        return int(pc.sum(pc.equal(rows["dataset"], self._dataset), min_count=0).as_py())

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Entry]:
        batches = (
            batch for rows in self._index.ledger(self._dataset) for batch in live(rows).to_batches(_ROWS_AT_ONCE)
        )
        for row in islice((row for batch in batches for row in batch.to_pylist()), self._count):
            yield Entry(row["key"], _version(row), row["bytes"], (self._index.snapshot.version, row))

    @overload
    def __getitem__(self, which: int) -> Entry: ...
    @overload
    def __getitem__(self, which: slice) -> Sequence[Entry]: ...
    def __getitem__(self, which: int | slice) -> Entry | Sequence[Entry]:
        numbers = range(self._count)[which]
        if isinstance(numbers, int):
            return next(islice(self, numbers, None))
        if numbers == range(len(numbers)):
            return _LiveEntries(self._index, self._dataset, len(numbers))
        return list(self)[which]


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
        return {"snapshot": _index(self.location).snapshot.commit_id}

    def plan(self) -> Plan:
        index = _index(self.location)
        dataset = index.require_dataset(self.options["member"])
        entries: Sequence[Entry] = _LiveEntries(index, dataset.id)
        if "ids" in self.options:
            wanted = set(listed(self.options["ids"]))
            entries = [entry for entry in entries if f"{dataset.name}/{entry.key}" in wanted]
        pairs = [
            _pair(row, index)
            for rows in index.table(PAIRS).scan()
            for row in rows.to_pylist()
            if row["dataset"] == dataset.id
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
