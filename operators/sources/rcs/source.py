"""Recordings of robot-control-stack's `StorageWrapper`.

Row k is written after action k: it holds the observation that action k caused. So the first row's observation starts
the episode, and every action moves up by one row.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ...codecs.chunk import Bytes
from ...codecs.pictures import picture_column, picture_kind
from ...containers.candidate import Candidate
from ...containers.documents import first_of
from ...containers.listing import fingerprint
from ...containers.parquet.arrow import binary_rows, is_binary, to_numpy
from ...containers.parquet.file import ParquetFile, Path
from ...containers.parquet.rows import ParquetCache, ParquetRows
from ...errors import SourceError, bad_content, bad_source
from ...model.columns import Column, ColumnLike
from ...model.episode import EpisodeData
from ...model.json_values import to_plain
from ...storage import FileInfo, Location
from ...storage.location import in_parallel
from ..source import Entry, NoSteps, Plan, Source, spaced
from .files import (
    DATED,
    NAMED_BY_UUID,
    Fault,
    FileRows,
    FoundRows,
    days_between,
    is_recording,
    open_ended,
    recordings,
    scan,
)

_GROUPS = {"obs": "observation", "info": "info/env"}
_FILES_TO_TRY = 4
_DECODED_PER_STORED = 2  # JPEG is copied, and depth grows.

_RcsLocator: TypeAlias = list[FileRows] | str  # An episode's rows, or why it cannot be read.


class RcsSource(Source[_RcsLocator]):
    """A folder of Parquet files, or one of them."""

    format = "rcs"
    own_folders = ()

    @classmethod
    def parts(cls, children: Sequence[FileInfo]) -> Sequence[FileInfo]:
        return recordings(children)

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        if candidate.info.is_folder:
            files = recordings(list(candidate.children.values()))
        else:
            files = recordings([candidate.info])
        for file in files[:_FILES_TO_TRY]:
            location = candidate.location
            if candidate.info.is_folder:
                location /= file.name
            try:
                found = ParquetFile(location, file)
            except SourceError:
                continue
            return candidate.location if is_recording(found) else None
        if any(NAMED_BY_UUID.fullmatch(file.name) or DATED.fullmatch(file.name) for file in files):
            return candidate.location
        return None

    @cached_property
    def _lone_file(self) -> FileInfo | None:
        """None where the source is a folder."""
        info = self.location.info()
        if info and not info.is_folder:
            return info
        return None

    @cached_property
    def _folder(self) -> Location:
        if self._lone_file:
            return self.location.parent
        return self.location

    @cached_property
    def _parquet(self) -> ParquetCache:
        return self.resources.enter_context(closing(ParquetCache()))

    def plan(self) -> Plan[_RcsLocator]:
        if self._lone_file:
            files = [self._lone_file]
        else:
            files = recordings(self.location.children())
        if not files:
            raise bad_source(self.location, "has no Parquet file, which RCS records to", "Check the path.")
        episodes: dict[str, list[FoundRows]] = defaultdict(list)
        damaged: dict[str, Entry[_RcsLocator]] = {}
        unreadable = []
        for file, found in zip(files, in_parallel(self._scan, files), strict=True):
            if isinstance(found, Fault):
                named = NAMED_BY_UUID.fullmatch(file.name)
                key = named[1] if named else file.name
                damaged[key] = Entry(key, file.version, 1, found.reason)
                if found.hides_rows and not named:
                    unreadable.append(file.name)
            else:
                for uuid, part in found.items():
                    episodes[uuid].append(part)
        for parts in episodes.values():
            parts.sort(key=lambda part: part.first.step)
        starts = {uuid: parts[0].first.timestamp or -math.inf for uuid, parts in episodes.items()}
        order = sorted(episodes.keys() - damaged.keys(), key=lambda uuid: (starts[uuid], uuid))
        doubts = self._doubts(episodes, unreadable)
        entries: list[Entry[_RcsLocator]] = []
        shared = []
        touched: set[tuple[str, int]] = set()
        for uuid in order:
            parts = episodes[uuid]
            version = fingerprint([(part.piece.file.name, part.piece.file.version) for part in parts])
            size = _DECODED_PER_STORED * sum(part.size for part in parts)
            entries.append(Entry(uuid, version, max(1, size), doubts.get(uuid) or [part.piece for part in parts]))
            groups = {(part.piece.file.name, group): size for part in parts for group, size in part.groups.items()}
            shared.append(_DECODED_PER_STORED * sum(groups[group] for group in touched.intersection(groups)))
            touched.update(groups)
        metadata = self._rate(list(episodes.values()))
        return Plan([*spaced(entries, shared), *damaged.values()], metadata, is_partial=bool(damaged))

    def _doubts(self, episodes: dict[str, list[FoundRows]], unreadable: list[str]) -> dict[str, str]:
        """Why each episode that may go on in an unreadable file fails. No row says that it is an episode's last."""
        if self._lone_file and self.location.is_local and len(recordings(self._folder.children())) > 1:
            self.account.warn(f"Its last episode may go on in a file beside it. Give {self._folder} to read them all.")
        if not unreadable:
            return {}
        doubts = {}
        for uuid, last_file in open_ended(episodes):
            for name in unreadable:
                days = days_between(last_file, name)
                if days == 0:
                    doubts[uuid] = (
                        f"Its last rows may be in {self._folder / name}, which cannot be read. Restore that file, or "
                        "move it out of the folder to convert the episode as it is."
                    )
                elif days == 1:
                    self.account.warn(f"If episode {uuid} ran past midnight, its last rows are lost with {name}.")
        return doubts

    def _scan(self, info: FileInfo) -> dict[str, FoundRows] | Fault:
        file = None
        try:
            file = ParquetFile(self._folder / info.name, info)
            return scan(file, info)
        except SourceError as error:
            return Fault(str(error), hides_rows=file is None or is_recording(file))

    def _rate(self, episodes: list[list[FoundRows]]) -> dict[str, float]:
        ends = [(part.first, part.last) for parts in episodes for part in parts]
        rates = []
        for first, last in ends:
            if first.timestamp is not None and last.timestamp is not None and last.timestamp > first.timestamp:
                rates.append((last.step - first.step) / (last.timestamp - first.timestamp))
        if not rates:
            return {}
        fps = float(f"{np.median(rates):.3g}")
        self.account.guess(f"RCS records no rate. By the timestamps it is about {fps:g} steps a second.")
        return {"fps": fps}

    def read(self, entry: Entry[_RcsLocator]) -> EpisodeData:
        if isinstance(entry.locator, str):
            raise SourceError(entry.locator)
        pieces = entry.locator
        files = self._parquet.files([(self._folder / piece.file.name, piece.file) for piece in pieces])
        rows = _by_step(
            ParquetRows.of(self._parquet, [(file, piece.rows) for file, piece in zip(files, pieces, strict=True)])
        )
        has_env_action = any(path[0] == "env_action" and not _is_null(rows, path) for path in rows.types)
        usable = len(rows)
        if not has_env_action:
            usable -= 1
        if usable < 2:
            raise NoSteps(f"its {len(rows)} rows are too few to pair an observation with the action that followed it")
        columns = self._columns(rows, usable, has_env_action)
        said = rows.arrow(("instruction",)).to_pylist()
        success = any(rows.arrow(("success",)).to_pylist())
        metadata: dict[str, Any] = {"uuid": entry.key, "success": success}
        dated = DATED.fullmatch(pieces[0].file.name)
        if dated:
            metadata["date"] = dated[1]
        changes = [{"row": row, "instruction": said[row]} for row in range(1, len(said)) if said[row] != said[row - 1]]
        if changes:
            metadata["instruction_changes"] = changes
        if not has_env_action:
            metadata["last_row"] = self._last_row(rows)
        self.account.map("instruction", "instruction")
        self.account.drop("step", "it only numbers the rows")
        instruction = first_of(str, said[0])
        return EpisodeData(entry.key, columns, usable - 1, instruction=instruction, metadata=metadata, success=success)

    def _columns(self, rows: ParquetRows, usable: int, has_env_action: bool) -> dict[str, ColumnLike]:
        if has_env_action:
            seen = acted = rows
            action, why_unused = "env_action", "it repeats env_action a row later"
        else:
            seen, acted = rows.reordered(np.arange(usable)), rows.reordered(np.arange(1, len(rows)))
            action, why_unused = "action", "it is null"
        columns: dict[str, ColumnLike] = {}
        for path in rows.types:
            top, field = path[0], ".".join(path)
            if top in ("step", "instruction"):
                continue
            if top == "uuid":
                self.account.map(field, "key")
                continue
            if top in ("action", "env_action") and top != action:
                self.account.drop(field, why_unused)
                continue
            if path[-1].endswith("_shape") and (*path[:-1], path[-1].removesuffix("_shape")) in rows.types:
                self.account.drop(field, f"it became the shape of {field.removesuffix('_shape')}")
                continue
            column = self._column(acted if top == action else seen, path)
            if column is None:
                if field not in self.account.fields:
                    self.account.drop(field, "it is null in every row")
            elif top in (action, "reward"):
                name = "/".join([top.removeprefix("env_"), *path[1:]])
                columns[name] = column.slice(1, usable) if isinstance(column, Column) else column[1:]
                columns[f"info/prior_{name}"] = column
                self.account.map(field, name, "moved to the step whose observation came before it")
                self.account.map(f"{field} (every row)", f"info/prior_{name}", "beside the observation that it led to")
            else:
                name = "/".join([_GROUPS.get(top, f"info/{top}"), *path[1:]])
                columns[name] = column
                self.account.map(field, name)
        return columns

    def _column(self, rows: ParquetRows, path: Path) -> ColumnLike | None:
        field = ".".join(path)
        if _is_null(rows, path):
            return None

        def fetch(start: int, stop: int) -> Sequence[Bytes]:
            files = binary_rows(rows.arrow(path, start, stop))
            missing = [row for row, file in enumerate(files, start) if file is None]
            if missing:
                raise bad_content(
                    rows.where(missing[0]),
                    f"{field!r} is null at step {missing[0]}, but not at every step",
                    "Drop the column, or skip the episode.",
                )
            return [file for file in files if file is not None]

        if is_binary(rows.types[path]) and picture_kind(fetch(0, 1)[0]):
            return picture_column(len(rows), fetch, channel_axis=True)
        column = rows.column(path, _shape(rows, path))
        if np.ma.is_masked(column) or (isinstance(column, Column) and column.gaps):
            self.account.warn(f"{field!r} is null in only some rows, which become gaps.")
        return column

    def _last_row(self, rows: ParquetRows) -> dict[str, Any]:
        """The row whose action was never recorded."""
        values: dict[str, Any] = {}
        for path in rows.types:
            if not rows.is_small(path):
                self.account.warn(
                    f"Without env_action an episode's last row fits no column, and its {'.'.join(path)!r} is lost. "
                    "Its other values are in the metadata, as last_row."
                )
                continue
            group = values
            for name in path[:-1]:
                group = group.setdefault(name, {})
            group[path[-1]] = to_plain(rows.arrow(path)[-1].as_py())
        return values


def _by_step(rows: ParquetRows) -> ParquetRows:
    steps = np.asarray(rows.values(("step",)))
    order = np.argsort(steps, kind="stable")
    wrong = np.flatnonzero(steps[order] != np.arange(len(steps)))
    if len(wrong):
        step, found = int(wrong[0]), int(steps[order[wrong[0]]])
        if found > step:
            fault = f"step {step} is missing: a file is lost"
        else:
            fault = f"step {found} is there twice: a file is a copy"
        raise SourceError(
            f"In {rows.where(order[step])} and the episode's other files, {fault}. Mend that, or skip the episode.",
            file=rows.where(order[step]),
        )
    if (np.diff(order) < 0).any():
        return rows.reordered(order)
    return rows


def _is_null(rows: ParquetRows, path: Path) -> bool:
    """Whether a field is null in every row."""
    step = len(rows) if rows.is_small(path) else 1
    blocks = (rows.arrow(path, start, min(start + step, len(rows))) for start in range(0, len(rows), step))
    return all(block.null_count == len(block) for block in blocks)


def _shape(rows: ParquetRows, path: Path) -> list[int] | None:
    """The shape that a flattened field had."""
    sibling = (*path[:-1], f"{path[-1]}_shape")
    if sibling not in rows.types:
        return None
    shapes = rows.arrow(sibling).drop_null()
    if not len(shapes):
        return None
    values = to_numpy(shapes)
    if isinstance(values, list) or values.ndim != 2 or values.dtype.kind not in "iu" or (values != values[0]).any():
        raise bad_content(
            rows.where(), f"{'.'.join(sibling)!r} should be one shape for the whole episode", "Skip the episode."
        )
    return list(values[0].tolist())
