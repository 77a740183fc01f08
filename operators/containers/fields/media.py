"""Video, and series of numbered files, as fields."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import TypeVar

import numpy as np

from ...codecs.pictures import picture_column
from ...codecs.video import video_column
from ...errors import bad_content, bad_source
from ...model.columns import Array, ColumnLike, LazyColumn
from ...model.schema import ColumnType
from ...storage import FileInfo, Location
from ...storage.location import in_parallel
from ..account import Account
from .file import FieldFile, below

T = TypeVar("T")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_ENDS_IN_DECIMAL = re.compile(r"(.*?)(\d+(?:\.\d+)?)\.\w+")
_ENDS_IN_SPARE_ZERO = re.compile(r"\.\d+0\.\w+$")


class VideoFields(FieldFile):
    """Its frames are the field "". Their packets are copied."""

    def __init__(self, location: Location, info: FileInfo, account: Account) -> None:
        super().__init__(location, info, account)
        self._frames = video_column(location, info.size)

    def names(self, path: str = "") -> list[str]:
        return below([""], path)

    def count(self, name: str) -> int:
        return len(self._frames)

    def rows(self, name: str, span: range) -> ColumnLike:
        return self._frames.slice(span.start, span.stop)

    def times(self, name: str) -> Array:
        (clip,) = self._frames.clips
        return np.asarray(clip.file.table.times[clip.first_frame :])


class FileSeries(FieldFile):
    """Files below `location` that each hold one row. The last number in a file's name may be its time."""

    def __init__(self, location: Location, files: Sequence[FileInfo], account: Account) -> None:
        super().__init__(location, FileInfo(location.name, True, sum(file.size for file in files)), account)
        self.files = _in_order_of_time(files)

    def count(self, name: str) -> int:
        return len(self.files)

    def times(self, name: str) -> Array:
        numbers = self._numbers()
        if len(numbers) < len(self.files):
            raise bad_source(self.location, "has files without a time in their names", "Give `time` from a table.")
        if any("." in number for number in numbers):
            return np.array(numbers, np.float64)
        return np.array(numbers, np.int64)

    def missing_number(self) -> Decimal | None:
        """The first number that is left out, where the files count up by one but for a few."""
        steps = np.diff([Decimal(number) for number in self._numbers()])
        if 2 * np.count_nonzero(steps == 1) <= len(steps) or not (steps > 1).any():
            return None
        return Decimal(self._numbers()[int(np.argmax(steps > 1))]) + 1

    def _numbers(self) -> list[str]:
        stems = (posixpath.splitext(posixpath.basename(file.name))[0] for file in self.files)
        return [number for stem in stems for number in _NUMBER.findall(stem)[-1:]]

    def _each(self, read: Callable[[FileInfo], T], start: int, stop: int) -> list[T]:
        if self.location.is_local:
            return [read(file) for file in self.files[start:stop]]
        return in_parallel(read, self.files[start:stop])


def _in_order_of_time(files: Sequence[FileInfo]) -> Sequence[FileInfo]:
    """Natural order puts 0.5 before 0.25. A name such as 0.10 has two counters, or a fixed width, and suits it."""
    if any(_ENDS_IN_SPARE_ZERO.search(file.name) for file in files):
        return files
    matches = [_ENDS_IN_DECIMAL.fullmatch(file.name) for file in files]
    by_time = {(match[1], Decimal(match[2])): file for match, file in zip(matches, files, strict=True) if match}
    if len(by_time) < len(files) or len({prefix for prefix, _ in by_time}) > 1:
        return files
    return [by_time[key] for key in sorted(by_time)]


class PictureSeries(FileSeries):
    """The pictures are the field "". JPEG files are copied."""

    def names(self, path: str = "") -> list[str]:
        return below([""], path)

    def rows(self, name: str, span: range) -> ColumnLike:
        def fetch(start: int, stop: int) -> list[bytes]:
            return self._each(lambda file: (self.location / file.name).read(), span.start + start, span.start + stop)

        return picture_column(len(span), fetch)


class StepSeries(FileSeries):
    """Files of any other kind, each with one step's value of every field."""

    def __init__(
        self,
        location: Location,
        files: Sequence[FileInfo],
        account: Account,
        open: Callable[[Location, FileInfo, Account], FieldFile],
    ) -> None:
        super().__init__(location, files, account)
        self._open = open
        self._first = open(location / self.files[0].name, self.files[0], account)
        self.resources.enter_context(self._first.resources)

    def names(self, path: str = "") -> list[str]:
        return self._first.names(path)

    def rows(self, name: str, span: range) -> ColumnLike:
        sample = self._first.whole(name)
        type = ColumnType.of(sample.dtype, sample.shape)

        def read_step(info: FileInfo) -> Array:
            file = self._open(self.location / info.name, info, self.account)
            with file.resources:
                if name not in file.names(name):
                    raise bad_source(file.location, f"lacks {name!r}, which {self.files[0].name} has", "Restore it.")
                row = file.whole(name)
            found = ColumnType.of(row.dtype, row.shape)
            if found != type:
                raise bad_content(file.location, f"{name!r} is {found}; expected {type}, as in {self.files[0].name}")
            return row

        def read(start: int, stop: int) -> Array:
            return np.stack(self._each(read_step, span.start + start, span.start + stop))

        return LazyColumn(type, len(span), read)
