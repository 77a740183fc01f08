"""An MP4 file whose packets are fetched by byte range."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import xxhash

from ...errors import RollmillError, SourceError
from ...model.columns import Array
from .mp4 import decoder_setup, unit_length_bytes
from .table import PacketTable

_FETCH_BYTES = 4 * 2**20
_MAX_PACKET_BYTES = 256 * 2**20
_H264_IDR, _HEVC_BLA_OR_IDR = 5, range(16, 21)  # The unit types of pictures that reset a decoder.


def checksums(packets: Iterable[memoryview]) -> Array:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, packets), np.uint64).astype(np.uint32)


class VideoFile(ABC):
    """Fetches a video's packets, wherever the file lies."""

    error: type[RollmillError] = SourceError
    advice = "Restore the file, or skip its episodes."

    def __init__(self, name: object) -> None:
        self.name = name

    @property
    @abstractmethod
    def table(self) -> PacketTable: ...

    @abstractmethod
    def _read(self, start: int, stop: int) -> bytes | memoryview: ...

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report a ValueError as damage to this file."""
        try:
            yield
        except RollmillError:
            raise
        except ValueError as error:
            reason = f"cannot be read: {error}"
            raise self.error(f"The video {self.name} {reason}. {self.advice}", file=self.name, reason=reason) from error

    def fetch(self, table: PacketTable, packets: Array) -> Iterator[tuple[Array, list[memoryview]]]:
        """Ascending packets, a few MB at a time. Those that have a checksum are checked."""
        starts = table.offsets[packets]
        stops = starts + table.sizes[packets]
        while len(packets):
            fits = (starts >= starts[0]) & (stops <= starts[0] + _FETCH_BYTES)
            count = len(fits)
            if not fits.all():
                count = max(1, int(np.argmin(fits)))
            start, stop = int(starts[0]), int(stops[:count].max())
            if stop - start > _MAX_PACKET_BYTES:
                raise ValueError(f"packet {packets[0]} declares {stop - start:,} bytes")
            block = memoryview(self._read(start, stop))
            if len(block) < stop - start:
                raise ValueError(f"it is cut short: packet {packets[count - 1]} ends at byte {stop:,}")
            spans = zip((starts[:count] - start).tolist(), (stops[:count] - start).tolist(), strict=True)
            found = [block[a:b] for a, b in spans]
            if table.checksums is not None:
                wrong = checksums(found) != table.checksums[packets[:count]]
                if wrong.any():
                    raise ValueError(f"packet {packets[wrong.argmax()]} does not match its checksum")
            yield packets[:count], found
            packets, starts, stops = packets[count:], starts[count:], stops[count:]

    def starts_afresh(self, key: int) -> bool:
        """Whether a keyframe resets the decoder, so that it may follow other footage. An open GOP's does not."""
        table = self.table
        setup = decoder_setup(table.parameters)
        if setup is None:
            return True
        is_h264 = setup[0] == b"avcC"
        prefix = unit_length_bytes(*setup)
        _, (units,) = next(self.fetch(table, np.array([key])))
        while len(units) > prefix:
            if is_h264 and units[prefix] & 31 == _H264_IDR:
                return True
            if not is_h264 and units[prefix] >> 1 in _HEVC_BLA_OR_IDR:
                return True
            units = units[prefix + int.from_bytes(units[:prefix]) :]
        return False
