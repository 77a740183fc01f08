"""The ReplayBuffer of diffusion-policy, UMI and their forks: all episodes end to end in Zarr arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash

from ..containers.bands import take
from ..containers.candidate import Candidate
from ..containers.documents import stated_rate
from ..containers.zarr.array import Document, ZarrArray
from ..containers.zarr.hierarchy import Hierarchy, ListedArray
from ..containers.zarr.reader import band_bytes
from ..containers.zarr.store import look_inside
from ..errors import SourceError, StorageError, bad_content
from ..long_lists import LazyList
from ..model.columns import Array, ColumnLike
from ..model.episode import EpisodeData
from ..storage import FileInfo, Location
from .source import Entry, Plan, spaced_by_bands
from .zarr_source import ZarrSource, require_whole

_ENDS = "meta/episode_ends"


class _ReplayBufferLocator(NamedTuple):
    start: int
    stop: int
    store: FileInfo
    arrays: tuple[ListedArray, ...]  # The same object in every entry.


class ReplayBufferSource(ZarrSource[_ReplayBufferLocator]):
    """A Zarr group, as a folder or a zip, with `data/` and `meta/episode_ends`."""

    format = "replay-buffer"

    _columns: dict[str, ColumnLike] | None = None

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        store = look_inside(candidate)
        if store and store.has_array(_ENDS) and not store.has_array("data/obs_2"):
            return candidate.location
        return None

    def plan(self) -> Plan[_ReplayBufferLocator]:
        hierarchy, reader = self.open_hierarchy()
        data = {path: array for path, array in hierarchy.arrays.items() if path.startswith("data/") and array.shape}
        if _ENDS not in hierarchy.arrays or not data:
            raise SourceError(
                f"Expected {_ENDS} and arrays under data/ in {self.location}. Check --format.", file=self.location
            )
        ends = hierarchy.listed(hierarchy.arrays[_ENDS])
        require_whole(hierarchy.store, ends, "where the episodes end")
        bounds = self._bounds(reader.whole(ends))
        self.account.map(_ENDS, "num_steps")
        for path, array in data.items():
            self.account.map(path, _column_name(path))
            if array.rows > bounds[-1]:
                self.account.warn(
                    f"{path!r} has {array.rows - bounds[-1]} rows after the last episode's end, as a recorder leaves "
                    "them when it is killed. They belong to no episode and are left out."
                )
        self._mention_videos()
        others = [array for path, array in hierarchy.arrays.items() if path not in data and path != _ENDS]
        metadata = self.zarr_metadata(hierarchy, reader, others)
        metadata["arrays"] = {
            path: {"chunks": list(array.chunks), "codecs": list(array.codecs)} for path, array in data.items()
        }
        return Plan(_entries(hierarchy, list(data.values()), bounds), stated_rate(metadata) | metadata)

    def _mention_videos(self) -> None:
        with suppress(StorageError):  # The folder above may be closed to us.
            if (self.location.parent / "videos" / "0").exists():
                self.account.drop("../videos", "camera files beside the buffer are not read")
                self.account.warn(
                    "The folder videos/ beside the buffer is not imported: the episodes lack its cameras."
                )

    def _bounds(self, ends: Array) -> Array:
        if ends.ndim == 1 and ends.dtype.kind in "iuf":
            bounds = np.concatenate([[0], np.nan_to_num(ends).clip(0, 2**53).astype(np.int64)])
            is_all_zero = len(ends) and not ends.any()
            if (bounds[1:] == ends).all() and (np.diff(bounds) >= 0).all() and not is_all_zero:
                return bounds
        raise bad_content(
            self.location,
            f"{_ENDS} should list running totals of rows, found {ends.reshape(-1)[:8].tolist()}… in the shape "
            f"{ends.shape}",
            "Restore it.",
        )

    def read(self, entry: Entry[_ReplayBufferLocator]) -> EpisodeData:
        start, stop, info, arrays = entry.locator
        self.absent_parts = [key for listed in arrays for key in listed.absent_keys(start, stop)]
        if self._columns is None:
            last = (self.expected or [entry])[-1]
            self._columns = self.open_reader(info).columns(arrays, range(start, last.locator.stop))
        for path, column in self._columns.items():
            if len(column) < stop:
                raise SourceError(f"{_ENDS} ends it at row {stop}, but {path!r} has {len(column)} rows. Skip it.")
        columns = {_column_name(path): take(column, start, stop) for path, column in self._columns.items()}
        return EpisodeData(entry.key, columns, stop - start)


def _column_name(path: str) -> str:
    name = path.removeprefix("data/")
    if name == "reward" or name.partition("/")[0] == "action":
        return name
    return f"observation/{name}"


def _entries(hierarchy: Hierarchy, arrays: list[ZarrArray], bounds: Array) -> Sequence[Entry[_ReplayBufferLocator]]:
    listed = tuple(map(hierarchy.listed, arrays))
    row_bytes = sum(array.row_bytes for array in arrays)
    digests, info = _digests(hierarchy, arrays, bounds), hierarchy.store.info

    def make() -> Iterator[Entry[_ReplayBufferLocator]]:
        for number, (start, stop) in enumerate(pairwise(map(int, bounds))):
            rows = _ReplayBufferLocator(start, stop, info, listed)
            yield Entry(f"episode_{number}", f"{start}:{stop}:{digests[number]:x}", (stop - start) * row_bytes, rows)

    return spaced_by_bands(LazyList(len(digests), make), sum(map(band_bytes, arrays)))


def _digests(hierarchy: Hierarchy, arrays: list[ZarrArray], bounds: Array) -> Array:
    """From the files that hold each episode, so that appending to a buffer changes only those near its end."""
    digests = np.zeros(len(bounds) - 1, np.uint64)
    for array in arrays:
        running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(hierarchy.band_digests(array))])
        rows = np.minimum(bounds, array.rows)
        digests += running[-(-rows[1:] // array.file_rows)] - running[rows[:-1] // array.file_rows]
        digests += np.uint64(_description_digest(array, hierarchy.documents[array.path]))
    return digests


def _description_digest(array: ZarrArray, document: Document) -> int:
    """Corpora store it in their versions, so the text that is hashed must stay as it is."""
    dtype = np.dtype(array.dtype.str)
    if document["zarr_format"] != 2 and dtype.byteorder == "=":
        dtype = dtype.newbyteorder("<")
    described = array.path, dtype, array.shape[1:], document.get("fill_value")
    return xxhash.xxh3_64_intdigest(ascii(described).encode())
