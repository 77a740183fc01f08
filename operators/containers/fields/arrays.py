"""HDF5 and Zarr as fields."""

from __future__ import annotations

from functools import cached_property, lru_cache

from ...model.columns import ColumnLike
from ...storage import FileInfo, Location
from ..account import Account
from ..bands import parts_in, take
from ..hdf5 import values as hdf5_values
from ..hdf5.file import Hdf5File, is_dataset, is_group
from ..zarr.array import ZarrArray
from ..zarr.hierarchy import Hierarchy, ListedArray
from ..zarr.reader import ZarrReader
from ..zarr.store import ZarrStore
from .file import FieldFile, below

_NODES_KEPT = 64


class Hdf5Fields(FieldFile):
    """Only the groups that are asked for are opened, as a file may hold thousands of episodes."""

    def __init__(self, location: Location, info: FileInfo, account: Account) -> None:
        super().__init__(location, info, account)
        self._file = self.resources.enter_context(Hdf5File(location, info))
        self._shared: dict[str, tuple[ColumnLike, dict[str, range]]] = {}
        self._node = lru_cache(_NODES_KEPT)(self._file.get)

    def names(self, path: str = "") -> list[str]:
        node = self._node(path)
        if node is None:
            owner = self._node(path.rpartition("@")[0])
            if "@" in path and owner is not None and path.rpartition("@")[2] in owner.attrs:
                return [path]
            return []
        members = {path: node}
        if is_group(node):
            members |= {f"{path}/{inner}".lstrip("/"): each for inner, each in self._file.members(node).items()}
        names = [name for name, member in members.items() if is_dataset(member)]
        return names + [f"{name}@{key}" for name, member in members.items() for key in member.attrs]

    def groups(self, path: str) -> list[str]:
        group = self._node(path)
        if not is_group(group):
            return []
        return [name for name in self._file.links(group) if is_group(self._file.get(name, group))]

    def count(self, name: str) -> int | None:
        dataset = self._node(name)
        if dataset is None:
            return None
        return hdf5_values.row_count(dataset)

    def rows(self, name: str, span: range) -> ColumnLike:
        if name not in self._shared:
            dataset = self._node(name)
            if len(span) == len(dataset):
                return hdf5_values.column(self._file, dataset)
            column = hdf5_values.shared_columns(self._file, {name: dataset})[name]
            self._shared[name] = column, self._unwritten(name)
        return take(self._shared[name][0], span.start, span.stop)

    def value(self, name: str) -> object:
        dataset = self._node(name)
        if dataset is not None:
            with self._file.reading(dataset):
                return dataset[()]
        owner, _, key = name.rpartition("@")
        return hdf5_values.attributes(self._file, self._node(owner))[key]

    def absent(self, name: str, span: range) -> list[str]:
        if name in self._shared:
            return parts_in(self._shared[name][1], span.start, span.stop)
        return list(self._unwritten(name))

    def _unwritten(self, name: str) -> dict[str, range]:
        return hdf5_values.unwritten_parts(self._file, {name: self._node(name)}, self.account)


class ZarrFields(FieldFile):
    """A group or one array, in a folder or a zip."""

    def __init__(self, location: Location, info: FileInfo, account: Account) -> None:
        super().__init__(location, info, account)
        store = self.resources.enter_context(ZarrStore.open(location, info))
        self._hierarchy = Hierarchy(store)
        self._columns: dict[str, tuple[ColumnLike, ListedArray]] = {}

        def on_absent(array: ZarrArray, key: str) -> None:
            if not array.states_fill:
                raise store.damage(key, "is absent")
            account.warn(f"Some chunks of {array.path!r} are absent, and read as {array.fill.item()!r}.")

        self._reader = ZarrReader(store, on_absent)

    @cached_property
    def _attributes(self) -> dict[str, object]:
        found = self._hierarchy.attributes
        return {f"{path}@{key}": value for path, attributes in found.items() for key, value in attributes.items()}

    def names(self, path: str = "") -> list[str]:
        return below([*self._hierarchy.arrays, *self._attributes], path)

    def count(self, name: str) -> int | None:
        array = self._hierarchy.arrays.get(name)
        if array is None or not array.shape:
            return None
        return array.rows

    def rows(self, name: str, span: range) -> ColumnLike:
        listed = self._listed(name)
        if name in self._columns:
            return take(self._columns[name][0], span.start, span.stop)
        column = self._reader.columns([listed], range(span.start, listed.array.rows))[name]
        if len(span) < listed.array.rows:  # Other episodes lie in it too.
            self._columns[name] = column, listed
        return take(column, span.start, span.stop)

    def value(self, name: str) -> object:
        if name in self._attributes:
            return self._attributes[name]
        return self._reader.whole(self._listed(name))

    def absent(self, name: str, span: range) -> list[str]:
        return self._listed(name).absent_keys(span.start, span.stop)

    def _listed(self, name: str) -> ListedArray:
        if name in self._columns:
            return self._columns[name][1]
        return self._hierarchy.listed(self._hierarchy.arrays[name])
