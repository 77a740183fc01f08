"""NumPy's `.npy` and `.npz` files as fields, read a few rows at a time. `numpy.load` would take an array whole."""

from __future__ import annotations

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.lib import format as npy_format

from ...errors import SourceError, bad_content, bad_source, describe
from ...model.columns import Array, ColumnLike
from ...model.schema import MAX_ROW_BYTES, ColumnType
from ...storage import FileInfo, Location, open_file
from ...storage.lfs import refuse_lfs_pointer
from ...units import format_size
from ..account import Account
from ..bands import BandedColumn, take, text_if_possible
from ..candidate import Candidate
from .file import FieldFile, below, pickle_refusal

_BAND_BYTES = 2**20
_LONGEST_HEADER = 10_240  # NumPy refuses more.
_CHEAP_TO_INFLATE = 32 * 2**20
_LOCAL_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class _NpyArray:
    """An array's header, and a function that gives a range of the bytes after it."""

    shape: tuple[int, ...]
    is_by_column: bool
    dtype: np.dtype[Any]
    read: Callable[[int, int], bytes]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> Array:
        row_bytes = self.nbytes // self.shape[0]
        return self._native(self.read(start * row_bytes, stop * row_bytes)).reshape(stop - start, *self.shape[1:])

    def whole(self) -> Array:
        values = self._native(self.read(0, self.nbytes))
        if self.is_by_column:
            values = np.ascontiguousarray(values.reshape(self.shape, order="F"))
        if self.dtype.kind == "S":
            values = text_if_possible(values)
        return values.reshape(self.shape)

    def _native(self, data: bytes) -> Array:
        return np.frombuffer(data, self.dtype).astype(self.dtype.newbyteorder("="), copy=False)


class NumpyFields(FieldFile):
    """An `.npz` file has a field for each array, and an `.npy` file the one field ""."""

    def __init__(self, location: Location, info: FileInfo, account: Account) -> None:
        super().__init__(location, info, account)
        self._stream: BinaryIO
        if info.size <= _BAND_BYTES:
            content = location.read()
            self._stream, self.info = io.BytesIO(content), replace(info, size=len(content))
        else:
            self._stream = self.resources.enter_context(open_file(location, 2**16, info))
        self._members: dict[str, zipfile.ZipInfo | None] = {"": None}
        self._arrays: dict[str, _NpyArray] = {}
        self._columns: dict[str, ColumnLike] = {}
        head = self._read(0, 256)
        if head.startswith(npy_format.MAGIC_PREFIX):
            return
        refuse_lfs_pointer(location, head)
        try:
            members = zipfile.ZipFile(self._stream).infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            reason = f"is not a whole NumPy file ({describe(error)})"
            raise bad_source(location, reason, "If it is cut short, copy it again.") from error
        self._members = {each.filename.removesuffix(".npy"): each for each in members if each.filename.endswith(".npy")}
        self.is_sequential = sum(each.file_size for each in members if each.compress_type) > _CHEAP_TO_INFLATE

    def names(self, path: str = "") -> list[str]:
        return below(self._members, path)

    def count(self, name: str) -> int | None:
        return next(iter(self._array(name).shape), None)

    def decoded_bytes(self) -> int:
        return max(self.info.size, sum(member.file_size for member in self._members.values() if member))

    def rows(self, name: str, span: range) -> ColumnLike:
        if name not in self._columns:
            array = self._array(name)
            type = ColumnType.of(array.dtype, array.shape[1:])
            if array.nbytes <= _BAND_BYTES or array.is_by_column or not type.is_fixed_size:
                self._columns[name] = self.whole(name)
            else:
                band_rows = max(1, _BAND_BYTES // type.row_bytes)
                self._columns[name] = BandedColumn(type, array.shape[0], array.rows, band_rows)
        return take(self._columns[name], span.start, span.stop)

    def value(self, name: str) -> object:
        return self.whole(name)

    def whole(self, name: str) -> Array:
        array = self._array(name)
        if array.nbytes > MAX_ROW_BYTES:
            reason = f"{_called(name)} can only be read whole, and takes {format_size(array.nbytes)}"
            raise bad_content(self.location, reason, "Save it as numbers in C order, or in several files.")
        return array.whole()

    def _array(self, name: str) -> _NpyArray:
        if name not in self._arrays:
            self._arrays[name] = self._open(name)
        return self._arrays[name]

    def _open(self, name: str) -> _NpyArray:
        member = self._members[name]
        size = self.info.size
        try:
            read: Callable[[int, int], bytes] = self._read
            if member:
                size, read = member.file_size, self._reader_of(member)
            head = io.BytesIO(read(0, min(size, _LONGEST_HEADER)))
            read_header = npy_format.read_array_header_2_0
            if npy_format.read_magic(head) == (1, 0):
                read_header = npy_format.read_array_header_1_0
            shape, is_by_column, dtype = read_header(head)
        except (ValueError, struct.error, zlib.error) as error:
            raise self._damage(name, describe(error)) from error
        if dtype.hasobject:
            raise pickle_refusal(self.location, _called(name))
        first = head.tell()

        def read_values(start: int, stop: int) -> bytes:
            try:
                data = read(first + start, first + stop)
            except zlib.error as error:
                raise self._damage(name, str(error)) from error
            if len(data) < stop - start:
                raise self._damage(name, "it is cut short")
            return data

        array = _NpyArray(shape, is_by_column and len(shape) > 1, dtype, read_values)
        if min(shape, default=0) < 0 or array.nbytes > size - first:
            raise self._damage(name, f"it declares the shape {shape} of {dtype}, and holds {size - first:,} bytes")
        return array

    def _reader_of(self, member: zipfile.ZipInfo) -> Callable[[int, int], bytes]:
        offset = member.header_offset
        offset += _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(self._read(offset, offset + _LOCAL_HEADER.size)))
        stored = partial(_read_part, self._stream, offset, member.compress_size)
        if member.compress_type == zipfile.ZIP_DEFLATED:
            return _Inflater(stored, member).read
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed otherwise than NumPy does it")
        if member.file_size > _BAND_BYTES:
            return stored
        content = stored(0, member.file_size)
        if zlib.crc32(content) != member.CRC:
            raise ValueError("it does not match its checksum")
        return lambda start, stop: content[start:stop]

    def _read(self, start: int, stop: int) -> bytes:
        return _read_part(self._stream, 0, self.info.size, start, stop)

    def _damage(self, name: str, why: str) -> SourceError:
        return bad_content(self.location, f"{_called(name)} is damaged ({why})", "Restore it.")


def _called(name: str) -> str:
    return f"the array {name!r}".removesuffix(" ''")


def _read_part(stream: BinaryIO, offset: int, size: int, start: int, stop: int) -> bytes:
    stream.seek(offset + start)
    return stream.read(max(0, min(stop, size) - start))


class _InflaterState(NamedTuple):
    decompressor: Any
    consumed: int
    checksum: int


class _Inflater:
    """Ranges of a deflated member. Its state is kept where reads ended, so going back does not start it over."""

    def __init__(self, stored: Callable[[int, int], bytes], member: zipfile.ZipInfo) -> None:
        self._stored, self._member = stored, member
        self._states: LRUCache[int, _InflaterState] = LRUCache(256)

    def read(self, start: int, stop: int) -> bytes:
        position = max((known for known in self._states if known <= start), default=0)
        state = self._states.get(position, _InflaterState(zlib.decompressobj(-zlib.MAX_WBITS), 0, 0))
        decompressor, consumed, checksum = state.decompressor.copy(), state.consumed, state.checksum
        parts = []
        while position < stop:
            data = decompressor.unconsumed_tail
            if not data:
                data = self._stored(consumed, consumed + 2**16)
                consumed += len(data)
            goal = stop
            if position < start:
                goal = min(start, position + _BAND_BYTES)
            part = decompressor.decompress(data, goal - position)
            if not part and (not data or decompressor.eof):
                break
            if position >= start:
                parts.append(part)
            position += len(part)
            checksum = zlib.crc32(part, checksum)
            if position in (start, stop):
                self._states[position] = _InflaterState(decompressor.copy(), consumed, checksum)
        if position == self._member.file_size and checksum != self._member.CRC:
            raise zlib.error("it does not match its checksum")
        return b"".join(parts)


def look_inside(candidate: Candidate) -> NumpyFields | None:
    """The candidate as an `.npz` file, or None if it is something else. All formats share one opening."""
    return candidate.shared(_open_candidate)


def _open_candidate(candidate: Candidate) -> NumpyFields | None:
    if candidate.info.is_folder or not candidate.location.name.lower().endswith(".npz"):
        return None
    file = NumpyFields(candidate.location, candidate.info, Account())
    candidate.resources.enter_context(file.resources)
    return file
