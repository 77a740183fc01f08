"""The ReplayBuffer of diffusion-policy, UMI and their forks: all episodes end to end in Zarr arrays."""

from __future__ import annotations

from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash

from ..columns import Array, ColumnLike
from ..episode import EpisodeData
from ..errors import SourceError, StorageError
from ..storage import FileInfo, Location
from . import zarr_values
from .candidate import Candidate
from .documents import stated_rate
from .rows import followers, take
from .source import Entry, Plan, Source
from .zarr_layout import ArrayLayout, Hierarchy
from .zarr_store import Store, look_inside
from .zarr_values import ZarrReader

_ENDS = "meta/episode_ends"


class _Rows(NamedTuple):
    start: int
    stop: int
    store: FileInfo
    arrays: tuple[ArrayLayout, ...]  # The same object in every entry.
    absent: tuple[str, ...]


class ReplayBufferSource(Source):
    """A Zarr group, as a folder or a zip, with `data/` and `meta/episode_ends`."""

    format = "replay-buffer"
    known_options = zarr_values.OPTIONS

    _columns: dict[str, ColumnLike] | None = None

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        store = look_inside(candidate)
        return candidate.location if store and store.has_array(_ENDS) and not store.has_array("data/obs_2") else None

    def plan(self) -> Plan:
        store = self.resources.enter_context(Store.open(self.location))
        hierarchy, reader = Hierarchy(store), ZarrReader(store, self)
        data = {path: array for path, array in hierarchy.arrays.items() if path.startswith("data/") and array.shape}
        if _ENDS not in hierarchy.arrays or not data:
            raise SourceError(f"Expected {_ENDS} and arrays under data/ in {self.location}. Check --format.")
        reader.check_stored(hierarchy, hierarchy.arrays.values())
        for key in hierarchy.absent_keys(hierarchy.arrays[_ENDS], 0, hierarchy.arrays[_ENDS].rows):
            raise store.damage(key, "is absent, so nothing tells where the episodes end")
        bounds = self._bounds(reader.whole(hierarchy.arrays[_ENDS]))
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
        metadata = reader.metadata(hierarchy, others) | {"arrays": zarr_values.storage_of(data)}
        arrays = tuple(data.values())
        row_bytes = sum(array.row_bytes for array in arrays)
        follows = followers(bounds[:-1].tolist(), row_bytes, sum(map(zarr_values.band_bytes, arrays)), 4)
        entries: list[Entry] = []
        episodes = zip(pairwise(bounds.tolist()), _versions(hierarchy, arrays, bounds), follows, strict=True)
        for (start, stop), version, follower in episodes:
            absent = tuple(key for array in arrays for key in hierarchy.absent_keys(array, start, stop))
            size, rows = (stop - start) * row_bytes, _Rows(start, stop, store.info, arrays, absent)
            entries.append(Entry(f"episode_{len(entries)}", version, size, rows, follower))
        return Plan(entries, stated_rate(metadata) | metadata)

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
            if (bounds[1:] == ends).all() and (np.diff(bounds) >= 0).all() and (ends.any() or not len(ends)):
                return bounds
        raise SourceError(
            f"In {self.location}, {_ENDS} should list running totals of rows, found {ends.reshape(-1)[:8].tolist()}…"
            f" in the shape {ends.shape}. Restore it."
        )

    def read(self, entry: Entry) -> EpisodeData:
        start, stop, info, arrays, self.absent_parts = entry.locator
        if self._columns is None:
            reader = ZarrReader(self.resources.enter_context(Store.open(self.location, info)), self)
            self._columns = reader.columns(arrays, range(start, (self.expected or [entry])[-1].locator.stop))
        for path, column in self._columns.items():
            if len(column) < stop:
                raise SourceError(f"{_ENDS} ends it at row {stop}, but {path!r} has {len(column)} rows. Skip it.")
        columns = {_column_name(path): take(column, start, stop) for path, column in self._columns.items()}
        return EpisodeData(entry.key, columns, stop - start)


def _column_name(path: str) -> str:
    name = path.removeprefix("data/")
    return name if name == "reward" or name.partition("/")[0] == "action" else f"observation/{name}"


def _versions(hierarchy: Hierarchy, arrays: tuple[ArrayLayout, ...], bounds: Array) -> list[str]:
    """From the chunks that hold each episode, so that appending to a buffer changes only those near its end."""
    digests = np.zeros(len(bounds) - 1, np.uint64)
    for array in arrays:
        running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(hierarchy.band_digests(array))])
        rows = np.minimum(bounds, array.rows)
        digests += running[-(-rows[1:] // array.band_rows)] - running[rows[:-1] // array.band_rows]
        digests += np.uint64(
            xxhash.xxh3_64_intdigest(ascii((array.path, array.dtype, array.shape[1:], array.fill)).encode())
        )
    return [f"{start}:{stop}:{digest:x}" for start, stop, digest in zip(bounds, bounds[1:], digests, strict=False)]
