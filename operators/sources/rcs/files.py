"""The files of an RCS recording, and which rows of which episodes each holds."""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...containers.parquet.arrow import to_numpy
from ...containers.parquet.file import ParquetFile
from ...containers.parquet.rows import RowNumbers, compact
from ...errors import bad_content, bad_source
from ...model.columns import Array
from ...storage import FileInfo

_REQUIRED = ("action", "reward", "step", "success", "instruction")
NAMED_BY_UUID = re.compile(r"([0-9a-f]{32})_part-\d+\.parquet", re.IGNORECASE)
DATED = re.compile(r"(\d{4}-\d\d-\d\d)_part-.*")


class FileRows(NamedTuple):
    """The rows of one episode in one file."""

    file: FileInfo
    rows: RowNumbers


class RowTime(NamedTuple):
    step: int
    timestamp: float | None


class FoundRows(NamedTuple):
    """What planning learns of one episode in one file."""

    piece: FileRows
    first: RowTime
    last: RowTime
    size: int
    groups: dict[int, int]  # The stored bytes of each row group that it touches.


def recordings(children: Sequence[FileInfo]) -> list[FileInfo]:
    return [f for f in children if f.name.lower().endswith(".parquet") and f.name[0] != "." and not f.is_folder]


def is_recording(file: ParquetFile) -> bool:
    return {"obs", *_REQUIRED} <= set(file.schema.names) and ("obs",) not in file.types


class Fault(NamedTuple):
    """Why a file gives no episodes."""

    reason: str
    hides_rows: bool  # False for a file that is readable and no recording.


def scan(file: ParquetFile, info: FileInfo) -> dict[str, FoundRows]:
    """The episodes in a file, by uuid."""
    if not is_recording(file):
        raise bad_source(file.location, "lacks the columns of an RCS recording", "Move it out of the folder.")
    named = NAMED_BY_UUID.fullmatch(info.name)
    if ("uuid",) not in file.types and not named:
        raise bad_source(file.location, "has no uuid, in a column or in its name", "Give it back its first name.")
    if not file.rows:
        return {}
    fields = file.read(tuple(path for path in file.types if path in (("uuid",), ("step",), ("timestamp",))))
    step, uuid, stamp = (fields.get((name,)) for name in ("step", "uuid", "timestamp"))
    if step is None or not pa.types.is_integer(step.type) or step.null_count or (uuid is not None and uuid.null_count):
        raise bad_content(file.location, "every row should have a uuid and a whole number as step", "Restore it.")
    steps = step.to_numpy().astype(np.int64)
    stamps = np.full(len(steps), np.nan)
    if stamp is not None and (pa.types.is_floating(stamp.type) or pa.types.is_integer(stamp.type)):
        stamps = np.ma.filled(np.asanyarray(to_numpy(stamp)).astype(float), np.nan)
    if uuid is None:
        uuids, owners = [named and named[1]], np.zeros(file.rows, int)
    else:
        encoded = uuid.dictionary_encode()
        uuids, owners = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    sizes = [file.stored_bytes(group) for group in range(len(file.starts) - 1)]

    def moment(row: int) -> RowTime:
        if np.isfinite(stamps[row]):
            return RowTime(int(steps[row]), float(stamps[row]))
        return RowTime(int(steps[row]), None)

    def found(rows: Array) -> FoundRows:
        groups = np.unique(np.searchsorted(file.starts, rows, "right") - 1).tolist()
        share = info.size * len(rows) // file.rows
        piece = FileRows(info, compact(rows))
        return FoundRows(piece, moment(rows[0]), moment(rows[-1]), share, {group: sizes[group] for group in groups})

    order = np.lexsort((steps, owners))
    runs = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
    return {str(uuids[owners[rows[0]]]): found(rows) for rows in runs}


def open_ended(episodes: Mapping[str, Sequence[FoundRows]]) -> Iterator[tuple[str, str]]:
    """Each episode after which no other begins in its last file, with that file's name."""

    def when(time: RowTime, row: int) -> float:
        if time.timestamp is None:
            return row
        return time.timestamp

    latest: dict[str, float] = {}
    for parts in episodes.values():
        for part in parts:
            name = part.piece.file.name
            latest[name] = max(when(part.first, part.piece.rows[0]), latest.get(name, -np.inf))
    for uuid, parts in episodes.items():
        last = max(parts, key=lambda part: part.last.step)
        if latest[last.piece.file.name] <= when(last.last, last.piece.rows[-1]):
            yield uuid, last.piece.file.name


def days_between(first: str, second: str) -> int:
    """By the dates in two files' names. 0 if either has none."""
    try:
        return (datetime.date.fromisoformat(second[:10]) - datetime.date.fromisoformat(first[:10])).days
    except ValueError:
        return 0
