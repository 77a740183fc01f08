"""What `meta/` says: the features, the episodes, the tasks and where their files are."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ...containers.account import Account
from ...containers.documents import parse_object, read_lines, read_object
from ...containers.parquet.file import ParquetFile
from ...errors import MissingFileError, SourceError, bad_source
from ...long_lists import LazyList, PackedList
from ...storage import FileInfo, Location

VERSIONS = ("v2.0", "v2.1", "v3.0")
_ROWS_AT_ONCE = 1024
_NUMBER = (int, float)  # A union would be built anew for each of millions of values.

MetaRow: TypeAlias = dict[str, Any]  # A JSON object, or a row of a table in `meta/`.


@dataclass(frozen=True)
class Info:
    """`meta/info.json`."""

    file: Location
    document: MetaRow

    @classmethod
    def read(cls, root: Location) -> Info:
        file = root / "meta/info.json"
        try:
            info = cls(file, read_object(file))
        except MissingFileError:
            if not (root / "meta_data").exists():
                raise
            info = cls(root / "meta_data", {"codebase_version": "v1"})
        info._check()
        return info

    def _check(self) -> None:
        get = self.document.get
        if get("codebase_version") not in VERSIONS:
            raise bad_source(
                self.file,
                f"is of LeRobot's format {get('codebase_version')!r}; expected {', '.join(VERSIONS)}",
                "Convert it with LeRobot's own scripts.",
            )
        if get("storage_format") not in (None, "lerobot"):
            raise bad_source(
                self.file,
                f"has the storage format {get('storage_format')!r}; expected Parquet and MP4 files ('lerobot')",
                "Save it in that format.",
            )
        features = get("features")
        if not isinstance(features, dict) or not all(isinstance(feature, dict) for feature in features.values()):
            raise bad_source(self.file, "should describe each feature with an object under 'features'", "Restore it.")
        if type(get("fps")) not in (int, float) or not 0 < self.fps < 1e9:
            raise bad_source(self.file, f"should give an 'fps' above zero, found {get('fps')!r}", "Correct it.")

    @property
    def is_v3(self) -> bool:
        return bool(self.document["codebase_version"] == "v3.0")

    @property
    def fps(self) -> float:
        return float(self.document["fps"])

    @property
    def features(self) -> dict[str, MetaRow]:
        features: dict[str, MetaRow] = self.document["features"]
        return features

    @property
    def cameras(self) -> list[str]:
        return [key for key, feature in self.features.items() if feature.get("dtype") == "video"]

    def settings(self, key: str) -> MetaRow:
        feature = self.features.get(key, {})
        settings = feature.get("info") or feature.get("video_info")
        if isinstance(settings, dict):
            return settings
        return {}


def as_whole_number(value: object) -> int | None:
    if not isinstance(value, _NUMBER) or not 0 <= value < 2**53 or value % 1:
        return None
    return int(value)


def whole_number(record: MetaRow, field: str) -> int:
    number = as_whole_number(record.get(field))
    if number is None:
        raise SourceError(f"Expected a whole number for {field!r} in meta/, found {record.get(field)!r}. Correct it.")
    return number


def read_episodes(root: Location, info: Info, account: Account) -> tuple[Sequence[MetaRow], dict[str, str]]:
    """The listed episodes in order, and why each part of the list that cannot be read cannot."""
    faults: dict[str, str] = {}
    if info.is_v3:
        listed = _episode_tables(root / "meta/episodes", faults)
    else:
        listed = _episode_lines(root / "meta/episodes.jsonl", faults)
    records: PackedList[MetaRow] = PackedList()
    last, rises = -1, True
    for record in listed:
        index = as_whole_number(record.get("episode_index"))
        if index is None:
            account.warn("The episode list has entries without a whole number for episode_index, which are left out.")
            continue
        record["episode_index"] = index
        records.append(record)
        last, rises = index, rises and index > last
    if rises:
        return LazyList(len(records), records.__iter__), faults
    by_index: dict[int, MetaRow] = {}
    for record in records:
        index = record["episode_index"]
        first = by_index.setdefault(index, record)
        if first != record:
            account.warn("The episode list has some episodes twice. Of those, only the fields that agree are used.")
            by_index[index] = {name: value for name, value in first.items() if record.get(name) == value}
    return [by_index[index] for index in sorted(by_index)], faults


def _episode_tables(folder: Location, faults: dict[str, str]) -> Iterator[MetaRow]:
    for file in folder.files():
        if re.fullmatch(r"[^/]+/[^./][^/]*\.parquet", file.name):
            try:
                yield from parquet_records(folder / file.name, file)
            except SourceError as error:
                faults[f"meta/episodes/{file.name}"] = str(error)


def _episode_lines(file: Location, faults: dict[str, str]) -> Iterator[MetaRow]:
    try:
        lines = read_lines(file)
    except MissingFileError:
        return
    for number, line in lines.items():
        try:
            yield parse_object(line, file, f"Line {number} of")
        except SourceError as error:
            faults[f"meta/{file.name}:{number}"] = str(error)


def read_tasks(root: Location, info: Info) -> dict[int, str]:
    if info.is_v3:
        file = root / "meta/tasks.parquet"
        found = file.info()
        if found is None:
            raise MissingFileError(f"Cannot read {file}: there is no such file. Restore it.", file=file)
        records = list(parquet_records(file, found))
    else:
        records = list(json_lines(root / "meta/tasks.jsonl"))
    texts = [record.get("task", record.get("__index_level_0__")) for record in records]
    if not all(isinstance(text, str) for text in texts):
        raise SourceError(
            f"Expected text for every task in {root / 'meta'}, found a task without. Restore the file.",
            file=root / "meta",
        )
    return {whole_number(record, "task_index"): str(text) for record, text in zip(records, texts, strict=True)}


def parquet_records(location: Location, info: FileInfo) -> Iterator[MetaRow]:
    file = ParquetFile(location, info)
    fields = file.read(tuple(path for path in file.types if not path[0].startswith("stats/")))
    names = [".".join(path) for path in fields]
    for start in range(0, max(map(len, fields.values()), default=0), _ROWS_AT_ONCE):
        columns = [array.slice(start, _ROWS_AT_ONCE).to_pylist() for array in fields.values()]
        yield from (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def json_lines(file: Location) -> Iterator[MetaRow]:
    for number, line in read_lines(file).items():
        yield parse_object(line, file, f"Line {number} of")


def declared_splits(info: Info, indices: Sequence[int]) -> dict[str, range]:
    """The episodes of each split, or nothing unless they cover exactly the episodes that there are."""
    declared = info.document.get("splits")
    if not isinstance(declared, dict) or not indices:
        return {}
    spans = {name: re.fullmatch(r"(\d{1,15}):(\d{1,15})", str(span)) for name, span in declared.items()}
    ranges = {name: range(int(span[1]), int(span[2])) for name, span in spans.items() if span}
    fits = len(ranges) == len(declared) and all(span.stop <= indices[-1] + 1 for span in ranges.values())
    if fits and all(splits_of(index, ranges) for index in indices):
        return ranges
    return {}


def splits_of(index: int, declared: Mapping[str, range]) -> tuple[str, ...] | None:
    return tuple(name for name, span in declared.items() if index in span) or None
