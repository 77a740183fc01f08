"""TFRecord files: a run of checksummed records with no index."""

from __future__ import annotations

import os
import struct
import tempfile
from typing import BinaryIO

import google_crc32c

from ...errors import SourceError, bad_source
from ...model.columns import BLOCK_BYTES
from ...storage import FileInfo, Location, open_file
from ...storage.range_file import RangeFile
from ...storage.read_ahead import WINDOW_BYTES
from .example import Sliceable

_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4
OVERHEAD_BYTES = _HEADER.size + _FOOTER_BYTES
LARGEST_IN_MEMORY = 64 * 2**20


def masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class _OnDisk:
    """A record too large to hold, read by the slice."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self._size)
        return os.pread(self._file.fileno(), max(0, stop - start), self._start + start)


class RecordFile:
    """Records by number. Reaching one costs a look at each header before it."""

    def __init__(self, location: Location, info: FileInfo) -> None:
        self.location = location
        self._size = info.size
        self._file = open_file(location, info=info)
        self._starts = [0]
        self._spool: BinaryIO | None = None
        self._fetched = 0

    def close(self) -> None:
        self._file.close()
        self._drop_spool()

    def bytes_after(self, number: int) -> int:
        return self._size - self._span(number)[1]

    def read(self, number: int, bytes_to_come: int = 0) -> Sliceable:
        """A record's payload, valid until the next. From a bucket, up to `bytes_to_come` after it are fetched early."""
        start, stop = self._span(number)
        size = stop - start - OVERHEAD_BYTES
        self._drop_spool()
        start += _HEADER.size
        self._file.seek(start)
        record: Sliceable
        if size <= LARGEST_IN_MEMORY:
            self._fetch_ahead(start, stop, stop + bytes_to_come)
            payload = self._file.read(size)
            record, crc = memoryview(payload), google_crc32c.value(payload)
        else:
            record = _OnDisk(self._file, start, size)
            if not self.location.is_local:
                self._spool = tempfile.TemporaryFile()  # noqa: SIM115
                record = _OnDisk(self._spool, 0, size)
            crc = 0
            for first in range(start, start + size, BLOCK_BYTES):
                self._fetch_ahead(first, first + BLOCK_BYTES, stop + bytes_to_come)
                block = self._file.read(min(BLOCK_BYTES, start + size - first))
                crc = google_crc32c.extend(crc, block)
                if self._spool:
                    self._spool.write(block)
                    self._spool.flush()
        if self._file.read(_FOOTER_BYTES) != masked(crc).to_bytes(_FOOTER_BYTES, "little"):
            raise self._damage(f"record {number} does not match its checksum")
        return record

    def _fetch_ahead(self, start: int, needed: int, wanted: int) -> None:
        if isinstance(self._file, RangeFile) and self._fetched < min(wanted, needed + WINDOW_BYTES // 2):
            first = max(start, self._fetched)
            self._fetched = min(wanted, needed + WINDOW_BYTES)
            self._file.prefetch([(first, self._fetched)])

    def _span(self, number: int) -> tuple[int, int]:
        while len(self._starts) <= number + 1:
            found, start = len(self._starts) - 1, self._starts[-1]
            self._file.seek(start)
            header = self._file.read(_HEADER.size)
            if len(header) < _HEADER.size:
                raise self._damage(f"it ends after {found} records, so record {number} is missing")
            size, checksum = _HEADER.unpack(header)
            if masked(google_crc32c.value(header[:8])) != checksum:
                fault = f"the length of record {found} does not match its checksum"
                if header.startswith(b"version "):
                    fault += ", as if it were a Git LFS pointer"
                raise self._damage(fault)
            if start + size + OVERHEAD_BYTES > self._size:
                raise self._damage(f"it is cut short in record {found}, which declares {size:,} bytes")
            self._starts.append(start + size + OVERHEAD_BYTES)
        return self._starts[number], self._starts[number + 1]

    def _drop_spool(self) -> None:
        if self._spool:
            self._spool.close()
        self._spool = None

    def _damage(self, what: str) -> SourceError:
        return bad_source(self.location, f"is damaged: {what}", "Copy it again, or skip its episodes.")
