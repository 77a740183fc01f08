"""Reading one episode's fields from its files, as a mapping asks."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ...codecs.pictures import picture_column, picture_kind
from ...containers.bands import MAX_METADATA_BYTES
from ...containers.documents import as_seed
from ...containers.tables import SUCCESS_WORDS
from ...errors import EpisodeError, SourceError, bad_content
from ...model.columns import Array, Column, ColumnLike, as_column, read_all, slice_rows, take_rows
from ...model.episode import EpisodeData
from ...model.json_values import to_plain
from ...model.schema import BYTES, check_names
from ..final_row import with_final_row
from ..source import NoSteps
from .columns import ColumnRows, assemble, joined, mapped
from .files import BoundField, MatchFiles, MissingPart, Reference, inner_path, names_a_file
from .grid import to_nanoseconds
from .schema import HOLD, INTERPOLATE, ColumnPart, EpisodeMapping, MappedColumn

_SMALLEST_PICTURE_FILE = 64
_NUMERIC = re.compile(r"[\[(]? *[-+$€]?\d")
_DECIMAL = re.compile(r"-?\d+[.,]\d+")
_ROWS_TO_JUDGE_BY = 1000


class FlatRun(NamedTuple):
    """An episode's place among the rows of flat arrays."""

    rows: range
    number: int
    all_rows: int
    all_episodes: int


class BoundColumn(NamedTuple):
    """A column, or those of its parts that share a time, with their fields."""

    name: str
    rule: MappedColumn
    part: ColumnPart
    fields: list[BoundField]


@dataclass
class EpisodeReader:
    """A mapping applied to one match, or to one group in it. Flat arrays give it many episodes."""

    mapping: EpisodeMapping
    files: MatchFiles
    group: str = ""

    def __post_init__(self) -> None:
        self.account = self.files.account
        self.lacking: list[str] = []  # The optional files and fields that are not there.
        self.absent: list[str] = []  # Those, and what else the episode last read lacks.
        bound = [column for name, rule in self.mapping.columns.items() for column in self._bind(name, rule)]
        self.columns = _without_claimed(bound, self.mapping)
        check_names(column.name for column in self.columns)
        self.cut_fields = [self.files.field(reference, self.group) for reference in self.mapping.cut_references]
        for field in self.cut_fields:
            self.account.map(field.label, "num_steps")
        for column in self.columns:
            self._account_for(column)

    def _bind(self, name: str, rule: MappedColumn) -> list[BoundColumn]:
        bound = []
        try:
            for _, alike in groupby(rule.parts, lambda part: (part.time, part.time_unit)):
                parts = list(alike)
                found = [self.files.fields(part.source, self.group) for part in parts]
                if len(rule.parts) > 1 or "" in found[0]:
                    fields = [each for members in found for fields in members.values() for each in fields]
                    bound.append(BoundColumn(name, rule, parts[0], fields))
                    continue
                for path, fields in found[0].items():
                    if fields[0].length is not None:
                        bound.append(BoundColumn(f"{name}/{path}", rule, parts[0], fields))
        except MissingPart:
            if not rule.optional:
                raise
            self.lacking.append(name)
            return []
        return bound

    def _account_for(self, column: BoundColumn) -> None:
        rule, changes = column.rule, []
        if len(column.fields) > 1 or len(rule.parts) > 1:
            changes.append("joined")
        if column.fields[0].elements:
            changes.append("some elements")
        if rule.skip:
            changes.append(f"from row {rule.skip} on")
        if column.part.time:
            changes.append({HOLD: "held at each step", INTERPOLATE: "interpolated"}.get(rule.sample, "all, by step"))
            time = self.files.field(column.part.time, self.group)
            if time.label not in self.account.fields:
                self.account.map(time.label, "time")
        if rule.dtype:
            changes.append(f"as {rule.dtype}")
        if rule.final:
            final = self.files.field(rule.final, self.group)
            self.account.map(final.label, column.name, "each episode's last row is appended")
        for field in column.fields:
            self.account.map(field.label, column.name, ", ".join(changes))

    def flat_rows(self) -> int:
        """The rows of flat arrays. Columns with times may have others, if one of them has these."""
        untimed = [column for column in self.columns if not column.part.time] or self.columns[:1]
        counts = {field.label: self._length(field) for column in untimed for field in column.fields}
        if len(set(counts.values())) > 1:
            figures = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
            raise bad_content(
                self.files.location, f"the numbers of rows disagree: {figures}", "Cut them to one length."
            )
        return max(counts.values(), default=0)

    def read(self, key: str, run: FlatRun | None = None) -> EpisodeData:
        self.absent = list(self.lacking)
        found = [self._samples(column, run) for column in self.columns]
        if not any(len(each.values) for each in found):
            raise NoSteps("it has no rows")
        timed = [column.fields[0].length for column in self.columns if column.part.time]
        if run and timed and run.all_rows not in timed:
            raise EpisodeError("No column with a `time` has the rows that are cut. Give one of those its `time`.")
        columns, steps = assemble(found, self.mapping, self.account)
        if not steps:
            raise NoSteps("it has no step")
        episode = EpisodeData(key, columns, steps, metadata=dict(self._metadata(run)))
        self._label(episode, run)
        return episode

    def _length(self, field: BoundField) -> int:
        count = field.length
        if count is None:
            reason = f"{field.label!r} is one value; expected a row for each step"
            raise bad_content(field.file.location, reason, "List it under `metadata`.")
        return count

    def _span(self, field: BoundField, run: FlatRun | None) -> range:
        count = self._length(field)
        if run and count == run.all_rows:
            return run.rows
        return range(count)

    def _rows(self, field: BoundField, run: FlatRun | None) -> ColumnLike:
        span = self._span(field, run)
        if not span:
            return np.empty(0)
        values = as_pictures(field.file.rows(field.name, span))
        self.absent += field.file.absent(field.name, span)
        if field.elements is None:
            return values
        type = as_column(values).type
        if not type.shape or not field.elements.fits(type.shape[-1]):
            raise bad_content(field.file.location, f"{field.label!r} is {type}, which lacks the elements asked for")
        return mapped(field.label, values, field.elements.take)

    def _samples(self, column: BoundColumn, run: FlatRun | None) -> ColumnRows:
        rule = column.rule
        parts = [self._rows(field, run) for field in column.fields]
        if len(set(map(len, parts))) > 1:
            figures = ", ".join(
                f"{each.label} has {len(part):,}" for each, part in zip(column.fields, parts, strict=True)
            )
            raise EpisodeError(f"The fields of {column.name!r} disagree in their numbers of rows: {figures}.")
        values = joined(column.name, parts, self.account)
        if rule.final:
            following = self._rows(self.files.field(rule.final, self.group), run)
            values = with_final_row(values, following, (column.fields[0].label, rule.final), self.account)
        if rule.skip:
            values = slice_rows(values, min(rule.skip, len(values)), len(values))
        origin = column.fields[0].label
        if _is_text_like_numbers(values) and not column.name.startswith("info/"):
            self.account.warn(f"{origin!r} looks like numbers, and is stored as text: see its quotes, units or words.")
        if not column.part.time or not len(values):
            return ColumnRows(column.name, rule, origin, values)
        times = self._times(column.part, run)[rule.skip :]
        if len(times) != len(values):
            raise EpisodeError(
                f"The numbers of rows disagree: {origin} has {len(values):,}, and its times in {column.part.time} "
                f"have {len(times):,}. Expected a time for each row."
            )
        if isinstance(values, Column) and values.gaps and _is_plain_array(values):
            values = np.asanyarray(read_all(values))
        if isinstance(values, np.ndarray) and np.ma.is_masked(values):  # A row that is empty is no sample.
            present = np.flatnonzero(~np.ma.getmaskarray(values).reshape(len(values), -1).all(axis=1))
            values, times = take_rows(np.ma.getdata(values), present), times[present]
        self._check_clock(column.part.time, times)
        return ColumnRows(column.name, rule, origin, values, times)

    def _check_clock(self, reference: str, times: Array) -> None:
        """The grid sorts samples by time, which would hide a clock that starts again or has lost its digits."""
        if len(times) < 2:
            return
        if 2 * -int(np.diff(times).min()) > int(times.max()) - int(times.min()):
            self.account.warn(
                f"The times in {reference!r} jump far back, and samples are taken in order of time. If the clock "
                "starts again for each episode, cut the rows with `ids`, `ends` or `starts`."
            )
        elif 2 * len(np.unique(times)) < len(times):
            self.account.warn(
                f"Most times in {reference!r} are repeated, and only the last sample at each time is held. "
                "A spreadsheet or float32 may have rounded them."
            )

    def _times(self, part: ColumnPart, run: FlatRun | None) -> Array:
        assert part.time
        field = self.files.field(part.time, self.group)
        span = self._span(field, run)
        times = None
        if not field.name:
            times = field.file.times(field.name)
        if times is None:
            times = np.asanyarray(read_all(self._rows(field, run)))
        else:
            times = times[span.start : span.stop]
        if times.size != len(times) or times.dtype.kind not in "iufMm":
            reason = f"{field.label!r} starts with {times[:1].tolist()!r:.80}; expected a number or a date for each row"
            raise bad_content(field.file.location, reason, "Name another field as `time`.")
        unknown = np.ma.getmaskarray(times).reshape(-1) | ~np.isfinite(np.ma.getdata(times)).reshape(-1)
        if unknown.any():
            row = span.start + int(unknown.argmax())
            raise bad_content(field.file.location, f"{field.label!r} has no time in row {row:,}", "Fill it in.")
        return to_nanoseconds(np.ma.getdata(times).reshape(-1), part.time_unit)

    def _value(self, field: BoundField, run: FlatRun | None) -> Any:
        """What a field says of this episode, as a plain value."""
        count = field.length
        if run and count == run.all_rows:
            span = run.rows
        elif run and count == run.all_episodes:
            return to_plain(read_all(field.file.rows(field.name, range(run.number, run.number + 1)))[0])
        else:
            return field.file.plain(field.name)
        column = as_column(field.file.rows(field.name, span))
        if len(column) * column.type.row_bytes > MAX_METADATA_BYTES:
            raise bad_content(field.file.location, f"{field.label!r} is too large for metadata", "Make it a column.")
        return to_plain(read_all(column))

    def _one(self, reference: str, target: str, run: FlatRun | None) -> list[Any]:
        """The values of a field that may have one for the episode or one for each step."""
        field = self.files.field(reference, self.group)
        if field.label not in self.account.fields:
            self.account.map(field.label, target)
        if run and run.all_episodes > 1 and field.length not in (None, 1, run.all_rows, run.all_episodes):
            raise bad_content(
                field.file.location,
                f"{field.label!r} has {field.length:,} values, for {run.all_episodes:,} episodes of "
                f"{run.all_rows:,} steps in all",
                f"`{target}` takes one value, one for each episode, or one for each step.",
            )
        values = np.array(self._value(field, run), object).reshape(-1).tolist()
        return [value for value in values if value is not None]

    def _label(self, episode: EpisodeData, run: FlatRun | None) -> None:
        mapping = self.mapping
        if mapping.instruction and names_a_file(mapping.instruction):
            texts = list(dict.fromkeys(filter(None, self._one(mapping.instruction, "instruction", run))))
            if not all(isinstance(text, str) for text in texts):
                raise self._wrong("instruction", mapping.instruction, texts, "text")
            if len(texts) > 1:
                self.account.guess(f"Where {mapping.instruction} has several instructions, the first is taken.")
            episode.instruction = next(iter(texts), None)
        elif mapping.instruction:
            episode.instruction = self._as_written(mapping.instruction)
        if mapping.success:
            values = self._one(mapping.success, "success", run)
            flags = [SUCCESS_WORDS.get(str(value).lower(), value) for value in values]
            if not all(flag in (0, 1) for flag in flags):
                raise self._wrong("success", mapping.success, values, "true or false, or 1 or 0")
            if flags:
                episode.success = any(flags)
        if mapping.seed:
            for value in self._one(mapping.seed, "seed", run)[:1]:
                if (isinstance(value, float) and value.is_integer()) or (isinstance(value, str) and value.isdecimal()):
                    value = int(value)
                episode.seed = as_seed(value)
                if episode.seed is None:
                    raise self._wrong("seed", mapping.seed, [value], "a whole number, 0 or more")

    def _as_written(self, text: str) -> str:
        """Plain text. One word may instead be a field that lacks its colon, or a file of an unknown kind."""
        if re.fullmatch(r"[\w@][\w@./-]*", text):
            own = self.files.opened.get("")
            if own and own.names(inner_path(self.group, text)):
                self.account.warn(
                    f"{text!r} is stored as plain text. For the field of that name, write {':' + text!r}."
                )
            elif "." in text and self.files.find(text):
                self.account.warn(f"{text!r} is stored as plain text, since a mapping cannot read that kind of file.")
        return self.files.filled(text)

    def _wrong(self, key: str, reference: str, values: Sequence[object], expected: str) -> SourceError:
        file = self.files.open(Reference.parse(reference).file)
        return bad_content(file.location, f"{reference!r} holds {values!r:.80}", f"`{key}` takes {expected}.")

    def _metadata(self, run: FlatRun | None) -> Iterator[tuple[str, Any]]:
        in_columns = {(id(field.file), field.name) for column in self.columns for field in column.fields}
        for name, reference in self.mapping.metadata.items():
            if name.strip("*") and not names_a_file(reference):
                yield name, self._as_written(reference)
                continue
            for path, fields in self.files.fields(reference, self.group).items():
                for field in fields:
                    if path and (id(field.file), field.name) in in_columns:
                        continue
                    if field.label not in self.account.fields:
                        self.account.map(field.label, "episode metadata")
                    own = path
                    if not path and (len(fields) > 1 or not name.strip("*")):
                        own = field.label.rpartition(":")[2].rpartition("/")[2]
                    value = self._value(field, run)
                    if isinstance(value, list) and run and field.length == run.all_rows and _is_constant(value):
                        value = value[0]
                    yield "/".join(filter(None, [name.strip("*"), own.lstrip("@")])), value


def _is_text_like_numbers(values: ColumnLike) -> bool:
    if not isinstance(values, np.ndarray) or values.dtype.kind != "U":
        return False
    texts = np.ma.getdata(values).reshape(-1)[:_ROWS_TO_JUDGE_BY].tolist()
    return any(map(_NUMERIC.match, texts[:1])) or any(map(_DECIMAL.fullmatch, texts))


def _is_plain_array(values: ColumnLike) -> bool:
    type = as_column(values).type
    return type.is_numeric and not type.is_picture


def _is_constant(values: list[Any]) -> bool:
    return bool(values) and all(value == values[0] for value in values)


def _without_claimed(columns: list[BoundColumn], mapping: EpisodeMapping) -> list[BoundColumn]:
    """A group gives up the members that a longer reference names, so that it can stand for "all the rest"."""
    closeness: dict[tuple[int, str], int] = defaultdict(int)

    def claim(column: BoundColumn) -> int:
        if column.name in mapping.columns:
            return 10**6
        return len(column.part.source)

    for column in columns:
        for field in column.fields:
            closeness[id(field.file), field.name] = max(closeness[id(field.file), field.name], claim(column))
    return [each for each in columns if claim(each) == closeness[id(each.fields[0].file), each.fields[0].name]]


def as_pictures(values: ColumnLike) -> ColumnLike:
    """Rows that are picture files, as HDF5 and Parquet often hold them, become pictures. JPEG stays encoded."""
    if isinstance(values, np.ndarray) and values.dtype.kind not in "uOS":
        return values
    column = as_column(values)
    type = column.type
    is_padded = type.shape is not None and len(type.shape) == 1 and type.shape[0] >= _SMALLEST_PICTURE_FILE
    holds_files = (type.dtype, type.shape) == (BYTES, ()) or (
        type.dtype == "uint8" and (type.shape is None or is_padded)
    )
    if not holds_files or column.gaps:
        return values

    def fetch(start: int, stop: int) -> list[bytes]:
        return [bytes(row) for row in column.read(start, stop)]  # type: ignore[arg-type]

    if picture_kind(fetch(0, 1)[0]) not in ("jpeg", "png"):
        return values
    return picture_column(len(column), fetch)
