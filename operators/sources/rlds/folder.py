"""A TFDS folder: where it lies below the one that was named, and which shard files it should have."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...containers.account import Account
from ...containers.documents import natural_order
from ...containers.tfrecord.records import OVERHEAD_BYTES
from ...errors import SourceError, bad_source, describe
from ...storage import FileInfo, Location

INFO_FILE = "dataset_info.json"
FEATURES_FILE = "features.json"
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_LEVELS = 3
_MOST_ABSENT_RECORDS = 1_000_000


class TfdsShard(NamedTuple):
    split: str
    number: int
    name: str
    records: int
    file: FileInfo | None  # None if it is missing.

    @property
    def absent_records(self) -> int:
        """How many more it is said to hold than its size allows."""
        room = 0
        if self.file:
            room = self.file.size // OVERHEAD_BYTES
        return max(0, self.records - room)


def is_dataset(children: Mapping[str, FileInfo]) -> bool:
    """Also envlogger's own layout, so that it is refused by name."""
    return (INFO_FILE in children and FEATURES_FILE in children) or "metadata.riegeli" in children


def newest_version(children: Mapping[str, FileInfo]) -> str | None:
    """The highest among folders that are all versions."""
    folders = _folders(children)
    if not all(map(_VERSION.fullmatch, folders)):
        return None
    return max(folders, key=natural_order, default=None)


def _folders(children: Mapping[str, FileInfo]) -> list[str]:
    return [name for name, child in children.items() if child.is_folder and "incomplete" not in name and name[0] != "."]


def list_folder(folder: Location) -> dict[str, FileInfo]:
    return {child.name: child for child in folder.children()}


def find_dataset(top: Location, account: Account) -> tuple[str, dict[str, FileInfo]]:
    """The path of the one dataset at or below `top`, and its files."""

    def search(path: str, levels: int) -> Iterator[tuple[str, dict[str, FileInfo]]]:
        children = list_folder(top / path)
        if is_dataset(children):
            yield path, children
        elif levels:
            folders = _folders(children)
            newest = newest_version(children)
            if newest and len(folders) > 1:
                account.guess(f"Of the versions {', '.join(sorted(folders, key=natural_order))}, {newest} is read.")
                folders = [newest]
            for name in folders:
                yield from search(f"{path}{name}/", levels - 1)

    found = list(search("", _LEVELS))
    if len(found) > 1:
        raise bad_source(top, f"holds several TFDS datasets: {', '.join((path for path, _ in found))}", "Name one.")
    if not found:
        raise SourceError(
            f"Expected {INFO_FILE} and {FEATURES_FILE} in or below {top}, found none. Check the path.", file=top
        )
    if INFO_FILE not in found[0][1]:
        raise bad_source(
            top, "is in envlogger's Riegeli format, which is not read", "Record or convert it with its TFDS back end."
        )
    return found[0]


def list_shards(folder: Location, info: Mapping[str, Any], files: Mapping[str, FileInfo]) -> list[TfdsShard]:
    """In the order of their episodes."""
    kind = info.get("fileFormat", "tfrecord")
    if kind != "tfrecord":
        raise bad_source(folder, f"is stored as {kind!r}, and only tfrecord is read", "Build it again as tfrecord.")
    shards = []
    try:
        for split in info.get("splits", ()):
            lengths = [int(length) for length in split.get("shardLengths", ())]
            if not lengths and int(split.get("numBytes", 0)):
                raise ValueError(f"the split {split['name']!r} has no shardLengths")
            for number, records in enumerate(lengths):
                name = _file_name(split.get("filepathTemplate") or _TEMPLATE, info, split["name"], number, len(lengths))
                file = files.get(name)
                if "/" in name:
                    file = (folder / name).info()
                shards.append(TfdsShard(str(split["name"]), number, name, records, file))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise bad_source(folder / INFO_FILE, f"does not list its shards ({describe(error)})", "Restore it.") from error
    absent = sum(shard.absent_records for shard in shards)
    if absent > _MOST_ABSENT_RECORDS:
        raise bad_source(
            folder / INFO_FILE, f"declares {absent:,} more episodes than the shard files could hold", "Copy them all."
        )
    return shards


def _file_name(template: str, info: Mapping[str, Any], split: str, number: int, shards: int) -> str:
    digits = max(5, len(str(shards)))
    index, total = f"{number:0{digits}}", f"{shards:0{digits}}"
    values = {"DATASET": info["name"], "SPLIT": split, "FILEFORMAT": "tfrecord"}
    values |= {"SHARD_INDEX": index, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{index}-of-{total}"}
    return re.sub(r"\{(\w+)\}", lambda field: str(values[field[1]]), template)
