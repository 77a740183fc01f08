"""RLDS episodes in a TFDS folder: Open X-Embodiment, DROID, Bridge and envlogger."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ...containers.bands import fit_metadata, take
from ...containers.candidate import Candidate
from ...containers.documents import MAX_JSON_BYTES, first_of, read_object, stated_rate
from ...containers.tfrecord.example import parse_example
from ...containers.tfrecord.records import RecordFile
from ...errors import SourceError, bad_source
from ...long_lists import LazyList
from ...model.columns import Array, ColumnLike, as_column, read_all
from ...model.episode import EpisodeData
from ...model.json_values import to_plain
from ...model.schema import TEXT
from ...storage import FileInfo, Location
from ..source import Entry, NoSteps, Plan, Source
from . import folder as rlds_folder
from .features import FeatureLeaf, parse_features
from .folder import FEATURES_FILE, INFO_FILE, TfdsShard
from .values import RldsRecord

_STEPS = "steps/"
INSTRUCTION_COLUMNS = (
    "info/language_instruction",
    "info/natural_language_instruction",
    "observation/natural_language_instruction",
    "observation/language_instruction",
)
_INFO_KEYS = ("name", "configName", "configDescription", "version", "description", "citation", "redistributionInfo")
# A task that starts inside a remote shard pays a request for each record before its first.
_CHEAP_RECORDS = 8
_LARGEST_UNCUT_SHARD = 2**30


class _RldsLocator(NamedTuple):
    folder: str  # Below the source.
    shard: TfdsShard
    record: int
    leaves: tuple[FeatureLeaf, ...]  # The same object in every entry.


class RldsSource(Source[_RldsLocator]):
    """A record is an episode."""

    format = "rlds"
    known_options = {  # noqa: RUF012
        "final_observation": "true: the last row is only the final observation, as envlogger writes it. Default false"
    }

    _file: RecordFile | None = None

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        children = candidate.children
        newest = rlds_folder.newest_version(children)
        if newest:
            children = rlds_folder.list_folder(candidate.location / newest)
        is_finished = "incomplete" not in candidate.location.name or not candidate.location.name[0].isdigit()
        if rlds_folder.is_dataset(children) and is_finished:
            return candidate.location
        return None

    @cached_property
    def _ends_with_observation(self) -> bool:
        return self.choice("final_observation", ("false", "true")) == "true"

    def plan(self) -> Plan[_RldsLocator]:
        path, files = rlds_folder.find_dataset(self.location, self.account)
        folder = self.location / path
        info = read_object(folder / INFO_FILE)
        leaves = tuple(parse_features(read_object(folder / FEATURES_FILE), folder / FEATURES_FILE))
        shards = rlds_folder.list_shards(folder, info, files)
        listed = {shard.name for shard in shards if shard.records}
        for name, file in files.items():
            if ".tfrecord" in name and name not in listed and file.size and name[0] != ".":
                self.account.warn(
                    f"{name!r} is not read: {INFO_FILE} counts no episodes in it. Was its writer stopped?"
                )
        if not self._ends_with_observation:
            self.account.guess(
                "Each episode's last row is kept as a step. If it only holds the final observation, as with envlogger, "
                "set the option final_observation=true."
            )
        for leaf in leaves:
            if leaf.key.startswith(_STEPS) and leaf.unsupported:
                self.account.warn(f"{leaf.key!r} cannot be imported: {leaf.unsupported}. Drop {_column_name(leaf)!r}.")

        def entries_in(shard: TfdsShard) -> Iterator[Entry[_RldsLocator]]:
            file = shard.file or FileInfo(shard.name, False, version="missing")
            uncut = not folder.is_local and shard.records > _CHEAP_RECORDS and file.size <= _LARGEST_UNCUT_SHARD
            version = f"{file.version},{files[FEATURES_FILE].version}"
            for record in range(shard.records):
                key, locator = f"{shard.split}_{shard.number}_{record}", _RldsLocator(path, shard, record, leaves)
                yield Entry(key, version, file.size // shard.records, locator, follows=uncut and record > 0)

        entries = LazyList.joining([LazyList(max(0, shard.records), partial(entries_in, shard)) for shard in shards])
        return Plan(entries, self._dataset_metadata(folder, files, info, leaves), positional_keys=True)

    def _dataset_metadata(
        self, folder: Location, files: Iterable[str], info: dict[str, Any], leaves: Iterable[FeatureLeaf]
    ) -> dict[str, Any]:
        metadata = {key: info[key] for key in _INFO_KEYS if key in info}
        metadata["descriptions"] = {leaf.key: leaf.description for leaf in leaves if leaf.description}
        for name in files:
            if name == "metadata.json":
                metadata["metadata"] = read_object(folder / name)
            elif name.endswith(".labels.txt"):
                labels = (folder / name).read(0, MAX_JSON_BYTES).decode(errors="replace").splitlines()
                metadata.setdefault("labels", {})[name.removesuffix(".labels.txt").replace("-", "/")] = labels
        return stated_rate(metadata) | metadata

    @cached_property
    def _records_left(self) -> Counter[str]:
        return Counter(entry.locator.shard.name for entry in self.expected)

    def read(self, entry: Entry[_RldsLocator]) -> EpisodeData:
        folder, shard, number, leaves = entry.locator
        location = self.location / folder / shard.name
        if shard.file is None:
            raise bad_source(location, f"is missing, though {INFO_FILE} lists it", "Copy it, or skip its episodes.")
        if self._file is None or self._file.location != location:
            self.resources.close()
            self._file = None
            self._file = self.resources.enter_context(closing(RecordFile(location, shard.file)))
        self._records_left[shard.name] -= 1
        left, after = max(0, self._records_left[shard.name]), self._file.bytes_after(number)
        if number == shard.records - 1 and after:
            raise bad_source(location, f"holds more than the {shard.records} records that {INFO_FILE} counts in it")
        payload = self._file.read(number, after * left // max(1, shard.records - 1 - number))
        try:
            episode = self._episode(entry.key, RldsRecord(parse_example(payload)), leaves)
        except SourceError as error:
            raise SourceError(f"{location}, record {number}: {error}", file=location) from error
        episode.splits = (shard.split,)
        episode.metadata = {"split": shard.split, "shard": shard.name, "record": number} | episode.metadata
        return episode

    def _episode(self, key: str, record: RldsRecord, leaves: Iterable[FeatureLeaf]) -> EpisodeData:
        leaves = [leaf for leaf in leaves if not record.lacks(leaf)]
        per_step = [leaf for leaf in leaves if leaf.key.startswith(_STEPS)]
        counts = map(record.count, sorted(per_step, key=lambda leaf: leaf.key != "steps/is_first"))
        rows = next((count for count in counts if count is not None), None)
        if rows is None:
            raise SourceError("No feature of a fixed shape tells how many steps it has. Add steps/is_first.")
        if not rows:
            raise NoSteps("it has no rows")
        if rows == 1 and self._ends_with_observation:
            raise NoSteps("it has only a final observation")
        columns = {_column_name(leaf): record.column(leaf, rows) for leaf in per_step}
        for leaf in per_step:
            self.account.map(leaf.key, _column_name(leaf), self._change(_column_name(leaf)))
        if "terminated" in columns:
            columns["terminated"] = _flags(columns["terminated"])
        if "info/is_last" in columns and not _flags(columns["info/is_last"])[-1].any():
            self.account.warn(
                "is_last is false on the last row of some records. Each record is an episode all the same."
            )
        instruction = _instruction(columns)
        metadata = self._episode_metadata(record, [leaf for leaf in leaves if not leaf.key.startswith(_STEPS)])
        for unknown in record.unused_keys():
            self.account.drop(unknown, f"{FEATURES_FILE} does not describe it as anything that is read")
        success = first_of(bool, metadata.get("episode_metadata/success", metadata.get("success")))
        if self._ends_with_observation:
            columns = _without_last_step(columns, rows)
            rows -= 1
        return EpisodeData(key, columns, rows, instruction=instruction, metadata=metadata, success=success)

    def _change(self, column: str) -> str:
        if not self._ends_with_observation or column.startswith(("observation", "info")):
            return ""
        if column == "terminated":
            return "moved one step earlier"
        return "the last row, which is padding, is left out"

    def _episode_metadata(self, record: RldsRecord, leaves: Iterable[FeatureLeaf]) -> dict[str, Any]:
        columns = {}
        sequences = set()
        for leaf in leaves:
            rows: int | None = 1
            if leaf.sequences:
                rows = record.count(leaf)
                sequences.add(leaf.key)
            if rows is None or leaf.unsupported:
                why = leaf.unsupported or "it is a sequence of unknown length"
                self.account.drop(leaf.key, why)
                self.account.warn(f"{leaf.key!r} is left out of the episode metadata: {why}.")
            else:
                columns[leaf.key] = as_column(record.column(leaf, rows))
        sizes = {key: max(1, len(column) * column.type.row_bytes) for key, column in columns.items()}
        metadata = {}
        for key in fit_metadata(sizes, self.account, "episode metadata"):
            values = read_all(columns[key])
            metadata[key] = to_plain(values if key in sequences else values[0])
        return metadata


def _instruction(columns: dict[str, ColumnLike]) -> str | None:
    for name in INSTRUCTION_COLUMNS:
        if name in columns:
            column = as_column(columns[name])
            if column.type.dtype == TEXT and not column.type.shape:
                return str(column.read(0, 1)[0])
    return None


def _column_name(leaf: FeatureLeaf) -> str:
    path = leaf.key.removeprefix(_STEPS)
    if path.partition("/")[0] in ("observation", "action", "reward"):
        return path
    if path == "is_terminal":
        return "terminated"
    return f"info/{path}"


def _flags(column: ColumnLike) -> Array:
    flags: Array = np.asarray(read_all(column)) != 0
    return flags


def _without_last_step(columns: dict[str, ColumnLike], rows: int) -> dict[str, ColumnLike]:
    """RLDS flags the row of the final observation; a corpus flags the step that led to it."""
    moved = dict(columns)
    for name, column in columns.items():
        if not name.startswith(("observation", "info")):
            moved[name] = take(column, 0, rows - 1)
    terminal = np.zeros(rows - 1, bool)
    if "terminated" in columns:
        moved["terminated"] = terminal = _flags(columns["terminated"])[1:]
    if "info/is_last" in columns:
        moved["truncated"] = _flags(columns["info/is_last"])[1:] & ~terminal
    return moved
