"""A ring of rows: its space, and the storages that hold the leaves."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from ...containers.documents import read_object
from ...containers.parquet.file import Path
from ...containers.parquet.rows import ParquetCache
from ...errors import bad_content, bad_source
from ...model.columns import Array, ColumnLike, read_all
from ...model.schema import MAX_NESTING, MAX_ROW_BYTES, TEXT, ColumnType
from ...storage import Location
from .storages import STORAGES, Storage, StoragePart

MAX_ROWS = 100_000_000


class RingBuffer:
    """One saved buffer. Rows count from the oldest; slots are their places in the storages."""

    def __init__(self, location: Location, resources: ExitStack) -> None:
        self.location = location
        self._file = location / "metadata.json"
        self._resources = resources
        self._parquet = ParquetCache()
        resources.callback(self._parquet.close)
        self.document = read_object(self._file)
        self.count = self._number("count", MAX_ROWS)
        self.offset = self._number("offset", 2**62)
        self.capacity: int | None = None
        if self.document.get("capacity") is not None:
            self.capacity = self._number("capacity", 2**62)
        if self.capacity is not None and self.count > self.capacity:
            raise bad_source(self._file, f"counts {self.count:,} rows in a ring of {self.capacity:,}", "Correct it.")
        self.leaves = dict(self._leaves(self.document.get("single_instance_space"), ()))
        root = {"type": self.document.get("storage_cls"), "path": self.document.get("storage_path_relative")}
        self.storages = list(self._storages(location, root, (), self.leaves))

    def _number(self, name: str, limit: int) -> int:
        value = self.document.get(name)
        if type(value) is not int or not 0 <= value <= limit:
            raise bad_content(self._file, f"{name!r} should be from 0 to {limit:,}; found {value!r}", "Correct it.")
        return value

    def _leaves(self, space: Any, path: Path) -> Iterator[tuple[Path, ColumnType]]:
        which = f"the space {'/'.join(path) or 'of a row'!r}"
        kind = None
        if isinstance(space, dict):
            kind = space.get("type")
        if len(path) > MAX_NESTING:
            raise bad_content(self._file, f"{which} is nested more than {MAX_NESTING} levels deep", "Flatten it.")
        if kind == "DictSpace" and isinstance(space.get("spaces"), dict):
            for name, child in space["spaces"].items():
                yield from self._leaves(child, (*path, name))
        elif kind == "TextSpace":
            yield path, ColumnType(TEXT, ())
        elif kind in ("BoxSpace", "BinarySpace"):
            shape, dtype = space.get("shape"), space.get("dtype") or "bool"
            is_shape = isinstance(shape, list) and all(type(size) is int and size >= 0 for size in shape)
            if not is_shape or str(dtype) not in np.sctypeDict or np.dtype(dtype).kind not in "biufc":
                raise bad_content(
                    self._file, f"{which} should have a shape and a NumPy dtype; found {shape!r} and {dtype!r}"
                )
            if math.prod(shape) * np.dtype(dtype).itemsize > MAX_ROW_BYTES:
                raise bad_content(
                    self._file, f"{which} declares rows of {dtype}{shape}; the limit is {MAX_ROW_BYTES:,} bytes"
                )
            yield path, ColumnType.of(dtype, shape)
        else:
            raise bad_content(
                self._file, f"{which} is a {kind}; expected a Dict, Box, Binary or Text space", "Save it as those."
            )

    def _storages(
        self, folder: Location, entry: Any, prefix: Path, leaves: dict[Path, ColumnType], depth: int = 0
    ) -> Iterator[Storage]:
        """The storages that hold `leaves`, whose names inside them leave out `prefix`."""
        if not isinstance(entry, dict) or not isinstance(entry.get("path"), str) or depth > MAX_NESTING:
            raise bad_content(folder, f"expected a storage's class and path, found {entry!r}", "Restore its JSON.")
        kind, location = str(entry.get("type")).rpartition(".")[2], folder / entry["path"]
        if kind in STORAGES:
            names = {path: "/".join(path[len(prefix) :]) or "data" for path in leaves}
            yield STORAGES[kind](location, leaves, names, self.capacity, self._resources, self._parquet)
            return
        if kind != "DictStorage":
            raise bad_source(
                location,
                f"is a {kind}, which cannot be read",
                f"Expected DictStorage, {', '.join(STORAGES)}: copy the buffer into one of those.",
            )
        file = location / "dict_storage_metadata.json"
        document = read_object(file)
        children, separator = document.get("storage_map"), str(document.get("nested_separator") or "/")
        if not isinstance(children, dict):
            raise bad_source(file, "has no storage_map", "Restore it.")
        keys = {key: prefix + tuple(part for part in key.split(separator) if part != "*") for key in children}
        shares: dict[str, dict[Path, ColumnType]] = {}
        for path, type in leaves.items():
            takers = [key for key, start in keys.items() if path[: len(start)] == start]
            if not takers:
                raise bad_source(file, f"names no storage for {'/'.join(path)!r}", "Restore it.")
            shares.setdefault(max(takers, key=lambda key: (len(keys[key]), "*" not in key)), {})[path] = type
        for key, share in shares.items():
            yield from self._storages(location, children[key], keys[key], share, depth + 1)

    def slots(self, rows: Array) -> Array:
        if self.capacity:
            rows = (rows + self.offset) % self.capacity
        return rows

    def row_at(self, slot: int) -> int:
        if self.capacity:
            return (slot - self.offset) % self.capacity
        return slot

    def parts_for(self, rows: Array) -> list[StoragePart]:
        slots = self.slots(rows)
        return [storage.part_for(slots) for storage in self.storages]

    def read(self, rows: Array, parts: list[StoragePart]) -> dict[Path, ColumnLike]:
        slots = self.slots(rows)
        columns: dict[Path, ColumnLike] = {}
        for storage, part in zip(self.storages, parts, strict=True):
            columns |= storage.read(slots, part)
        return columns

    def scan(self, path: Path) -> Array:
        """A leaf with one value a row, oldest first."""
        if math.prod(self.leaves[path].shape or ()) != 1:
            raise bad_content(self._file, f"{'/'.join(path)!r} should be one value a row; found {self.leaves[path]}")
        storage = next(storage for storage in self.storages if path in storage.leaves)
        return np.asarray(read_all(storage.scan(path, self.slots(np.arange(self.count))))).reshape(self.count)
