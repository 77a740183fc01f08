"""What a Zarr hierarchy holds, from its documents and the names of its files."""

from __future__ import annotations

import math
import posixpath
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from ...errors import SourceError, bad_content, bad_source
from ...model.columns import Array
from ...model.schema import MAX_ROW_BYTES
from ...units import format_size
from ..documents import MAX_JSON_BYTES, natural_order, parse_object
from . import grid
from .array import Document, UnknownCodec, Unsupported, ZarrArray
from .grid import Shape
from .store import ZarrStore

_DOCUMENTS = (".zarray", ".zattrs", "zarr.json")
_MOST_DOCUMENTS = 10_000
_LARGEST_DECODED_BYTES = 2 * MAX_ROW_BYTES
_ABSENT = -1


@dataclass(frozen=True, eq=False)
class ListedArray:
    """An array and what a listing showed of its files, as small data that a task can be sent."""

    array: ZarrArray
    sizes: Array | None  # Of each file by its place. None where all are there and none is a shard.

    def size_of(self, place: Shape) -> int | None:
        """None for a file that is absent. For one that is no shard it may be the decoded size."""
        if self.sizes is None:
            return self.array.chunk_bytes
        size = int(self.sizes[place])
        if size == _ABSENT:
            return None
        return size

    def absent_keys(self, start: int, stop: int) -> list[str]:
        """The files of rows `start:stop` that are absent."""
        if self.sizes is None:
            return []
        places = grid.places(self.array.box(start, stop), self.array.file_shape)
        return [self.array.store_key(place) for place in places if self.sizes[place] == _ABSENT]


class Hierarchy:
    """The arrays and attributes of a store. It refuses arrays that cannot be read as columns in bounded memory."""

    def __init__(self, store: ZarrStore) -> None:
        self.store = store
        self.files = store.files()
        self.arrays: dict[str, ZarrArray] = {}
        self.documents: dict[str, Document] = {}  # Of the arrays.
        self.attributes: dict[str, dict[str, Any]] = {}
        keys = sorted((key for key in self.files if posixpath.basename(key) in _DOCUMENTS), key=natural_order)
        if len(keys) > _MOST_DOCUMENTS:
            raise bad_source(store.location, f"has over {_MOST_DOCUMENTS:,} arrays and groups, which is the limit")
        store.prefetch(keys)
        for key in keys:
            self._read_document(key)
        self._file_counts = self._count_files()

    def _read_document(self, key: str) -> None:
        path, name = posixpath.split(key)
        document = parse_object(self.store.read(key, MAX_JSON_BYTES) or b"", self.store.location, f"{key!r} in")
        attributes = document.get("attributes")
        if name == ".zattrs":
            attributes = document
        if attributes:
            self.attributes[path] = attributes
        if name == ".zarray" or (name == "zarr.json" and document.get("node_type") == "array"):
            self.arrays[path] = self._parse(path, document)
            self.documents[path] = document

    def _parse(self, path: str, document: Document) -> ZarrArray:
        def refusal(reason: str, advice: str) -> SourceError:
            return bad_content(self.store.location, f"the array {path!r} {reason}", advice)

        try:
            array = ZarrArray.parse(path, document)
        except UnknownCodec as reason:
            raise refusal(
                f"uses the codec {reason.codec!r}, which is not read: it is unknown, or could run code, as pickle can",
                "Save the array again with blosc or zstd.",
            ) from None
        except Unsupported as reason:
            raise refusal(f"is not read: {reason}", "Restore it, or save it again.") from None
        if array.dtype.kind == "V":
            raise refusal(f"holds records ({array.dtype}); expected numbers or text", "Split it.")
        is_raw = not array.codecs and not array.sharding
        if array.row_bytes > _LARGEST_DECODED_BYTES or (array.chunk_bytes > _LARGEST_DECODED_BYTES and not is_raw):
            raise refusal(
                f"declares the shape {array.shape} in chunks of {array.chunks}",
                f"The limit is {format_size(_LARGEST_DECODED_BYTES)} a chunk. Check them, or rechunk it.",
            )
        return array

    def _count_files(self) -> Counter[str]:
        """The chunk files of each array. Copying with a shell's `*` loses .zarray files, and so whole arrays."""
        counts: Counter[str] = Counter()
        for key in self.files:
            path, _, name = key.rpartition("/")
            if name[:1].isdigit() or name == "c" or name.startswith("c."):
                while path and path not in self.arrays:
                    path = path.rpartition("/")[0]
                if path in self.arrays:
                    counts[path] += 1
                elif key.startswith(("data/", "meta/")) and name.replace(".", "").isdigit():
                    raise self.store.damage(key, "is a chunk whose array has lost its .zarray file")
        return counts

    def absent_bytes(self, array: ZarrArray) -> int:
        """About how much of an array has no file. It costs nothing, however many files the array declares."""
        stored = self._file_counts[array.path] * math.prod(array.file_shape) * array.dtype.itemsize
        return max(0, array.rows * array.row_bytes - stored)

    def listed(self, array: ZarrArray) -> ListedArray:
        if not array.sharding and all(map(self.files.__contains__, array.store_keys())):
            return ListedArray(array, None)
        sizes = np.full(math.prod(array.file_counts), _ABSENT, np.int64)
        for number, key in enumerate(array.store_keys()):
            if key in self.files:
                sizes[number] = self.files[key].size
        return ListedArray(array, sizes.reshape(array.file_counts))

    def band_digests(self, array: ZarrArray) -> Array:
        """For each band of files that share the same rows, a number that changes with their versions."""
        digests = [0] * array.file_counts[0]
        files_per_band = math.prod(array.file_counts[1:])
        for number, key in enumerate(array.store_keys()):
            if key in self.files:
                text = ascii((key, self.files[key].version))
                digests[number // files_per_band] ^= xxhash.xxh3_64_intdigest(text.encode())
        return np.array(digests, np.uint64)
