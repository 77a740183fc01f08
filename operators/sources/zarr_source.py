"""What the formats that are stored in Zarr share: the rule for absent chunks, and what is no column as metadata."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from ..containers.bands import fit_metadata
from ..containers.zarr.array import ZarrArray
from ..containers.zarr.hierarchy import Hierarchy, ListedArray
from ..containers.zarr.reader import ZarrReader
from ..containers.zarr.store import ZarrStore
from ..errors import bad_content
from ..model.json_values import to_plain
from ..model.schema import MAX_ROW_BYTES
from ..storage import FileInfo
from ..units import format_size
from .source import Locator, Source


class ZarrSource(Source[Locator]):
    """A format whose arrays lie in a Zarr group."""

    known_options = {  # noqa: RUF012
        "absent_chunks": "warn (default): read the fill value and say so; fill: do so silently; error: fail the episode"
    }

    @cached_property
    def _when_absent(self) -> str:
        return self.choice("absent_chunks", ("warn", "fill", "error"))

    def open_reader(self, info: FileInfo) -> ZarrReader:
        return self._reader_of(self.resources.enter_context(ZarrStore.open(self.location, info)))

    def open_hierarchy(self) -> tuple[Hierarchy, ZarrReader]:
        """For planning. An array that declares far more than it stores is refused."""
        store = self.resources.enter_context(ZarrStore.open(self.location))
        hierarchy = Hierarchy(store)
        for array in hierarchy.arrays.values():
            absent = hierarchy.absent_bytes(array)
            if self._when_absent != "fill" and absent > max(MAX_ROW_BYTES, 0.9 * array.rows * array.row_bytes):
                raise bad_content(
                    self.location,
                    f"{array.path!r} declares the shape {array.shape}, but chunks for {format_size(absent)} of it "
                    "are absent",
                    "Copy it again, or if they are meant to be empty, set the option absent_chunks=fill.",
                )
        return hierarchy, self._reader_of(store)

    def _reader_of(self, store: ZarrStore) -> ZarrReader:
        # Naming `self` in `on_absent` would make a cycle, and keep a finished task's chunks until the next collection.
        account, when_absent = self.account, self._when_absent
        warned: set[str] = set()

        def on_absent(array: ZarrArray, key: str) -> None:
            if when_absent == "error" or not array.states_fill:
                raise store.damage(key, "is absent")
            if when_absent == "warn" and array.path not in warned:
                warned.add(array.path)
                account.warn(
                    f"The chunk {key!r}, and perhaps others of its array, is absent and reads as "
                    f"{array.fill.item()!r}. Zarr may omit a chunk that holds only that value; if it was lost instead, "
                    "set the option absent_chunks=error."
                )

        return ZarrReader(store, on_absent)

    def zarr_metadata(self, hierarchy: Hierarchy, reader: ZarrReader, arrays: Iterable[ZarrArray]) -> dict[str, Any]:
        """All attributes, and arrays that are no columns, as plain values that are accounted for."""
        found = {}
        for path, attributes in hierarchy.attributes.items():
            for name, value in attributes.items():
                field = f"{path}@{name}"
                found[field.removeprefix("@")] = value
                self.account.map(field, "dataset metadata")
        sizes = {array.path: array.rows * array.row_bytes for array in arrays}
        for path in fit_metadata(sizes, self.account, "dataset metadata"):
            found[path.removeprefix("meta/")] = to_plain(reader.whole(hierarchy.listed(hierarchy.arrays[path])))
        return found


def require_whole(store: ZarrStore, listed: ListedArray, purpose: str) -> None:
    """Refuse an array whose fill value can never be meant."""
    absent = listed.absent_keys(0, listed.array.rows)
    if absent:
        raise store.damage(absent[0], f"is absent, so nothing tells {purpose}")
