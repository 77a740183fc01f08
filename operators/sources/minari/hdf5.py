"""Minari's HDF5 layout, with the links between files that versions up to 0.4.2 write."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np

from ...containers.hdf5 import groups
from ...containers.hdf5 import values as hdf5_values
from ...containers.hdf5.file import Hdf5File, Link, is_dataset, is_group
from ...errors import MissingFileError, SourceError
from ...model.columns import ColumnLike, as_column
from ...storage import FileInfo, Location
from ...storage.ranges import ByteSpan
from ...storage.read_ahead import LookAhead
from ..source import Source
from .layout import MAIN_FILE, PER_ACTION, MinariLayout, MinariLocator, SpaceLeaf, column_name, without_tuple_marks

_EPISODE = re.compile(r"episode_(0|[1-9][0-9]{0,17})")
_MOST_LINKS = 16


class _GroupPlace(NamedTuple):
    file: Location
    info: FileInfo | None
    group: str
    span: ByteSpan
    fault: str = ""  # Why the episode cannot be reached.


class _GroupListing(NamedTuple):
    info: FileInfo
    links: dict[str, Link]
    spans: dict[str, ByteSpan]
    sizes: dict[str, int]
    attributes: dict[str, Any]


class Hdf5Layout(MinariLayout):
    def __init__(self, source: Source[MinariLocator]) -> None:
        super().__init__(source)
        self._listings: dict[Location, _GroupListing] = {}
        self._open: tuple[Hdf5File, LookAhead[ByteSpan]] | None = None
        self.resources.callback(self._close)

    def plan(self, data: Location) -> tuple[dict[int, tuple[str, int, object]], dict[str, Any]]:
        main = self._listing(data / MAIN_FILE)
        episodes: dict[int, tuple[str, int, object]] = {}
        for name in main.links:
            match = _EPISODE.fullmatch(name)
            if not match:
                self.account.drop(name, "it is not named episode_<n>")
                continue
            try:
                episodes[int(match[1])] = self._follow(data / MAIN_FILE, name)
            except SourceError as error:
                episodes[int(match[1])] = "unreachable", 1, _GroupPlace(data, None, name, groups.NOWHERE, str(error))
        attributes = dict(main.attributes)
        for file, linked in self._listings.items():
            for key in ("observation_space", "action_space"):
                if key not in attributes and key in linked.attributes:
                    attributes[key] = linked.attributes[key]
                    self.account.guess(f"The dataset stores no {key}, so it is taken from {file}.")
        return episodes, attributes

    def _listing(self, location: Location) -> _GroupListing:
        if location not in self._listings:
            with Hdf5File(location) as file:
                links = file.links(file.root)
                spans = groups.extents(file, links)
                own = {name: span for name, span in spans.items() if span != groups.NOWHERE}
                sizes = groups.estimate_sizes(file, "", own)
                self._listings[location] = _GroupListing(
                    file.info, links, spans, sizes, hdf5_values.attributes(file, file.root)
                )
        return self._listings[location]

    def _follow(self, file: Location, name: str) -> tuple[str, int, _GroupPlace]:
        for _ in range(_MOST_LINKS):
            try:
                listing = self._listing(file)
            except MissingFileError:
                raise SourceError(
                    f"It is a link into {file}, which is missing. Put that file of the dataset "
                    f"{file.parent.parent.name!r} there.",
                    file=file,
                ) from None
            if name not in listing.links:
                raise SourceError(
                    f"It is a link to {name!r} in {file}, which has no such group. Restore that file.", file=file
                )
            target = listing.links[name].external
            if target is None:
                place = _GroupPlace(file, listing.info, name, listing.spans[name])
                return f"{listing.info.version}:{name}", listing.sizes.get(name, 1), place
            file, name = _linked_file(file, target[0]), target[1].strip("/")
        raise SourceError(f"Its links go round in a circle through {file}. Combine the datasets again.", file=file)

    def read(self, place: _GroupPlace, leaves: Mapping[str, SpaceLeaf]) -> tuple[dict[str, ColumnLike], dict[str, Any]]:
        if place.fault:
            raise SourceError(place.fault)
        file = self._reach(place)
        group = file.get(place.group)
        members = file.members(group) if is_group(group) else {}
        steps = hdf5_values.required_rows(members, "rewards")
        if steps is None:
            raise SourceError(
                f"Expected a dataset 'rewards' with a row per step in {place.file}, found none.", file=place.file
            )
        fields, others = {}, {}
        for path, dataset in members.items():
            if not is_dataset(dataset):
                continue
            required = path.partition("/")[0] in (*PER_ACTION, "observations")
            if required or hdf5_values.row_count(dataset) in (steps, steps + 1):
                fields[path] = _field(file, dataset, leaves.get(without_tuple_marks(path)))
                self.account.map(path, column_name(path))
            else:
                others[path] = dataset
        metadata = hdf5_values.attributes(file, group)
        # Early versions hang these on the rewards.
        metadata |= {f"rewards_{key}": value for key, value in hdf5_values.attributes(file, members["rewards"]).items()}
        self._account_for(metadata)
        self.absent_parts = list(hdf5_values.unwritten_parts(file, members, self.account))
        del members["rewards"]
        metadata |= hdf5_values.member_attributes(file, members, self.account, "episode metadata")
        return fields, metadata | hdf5_values.metadata(file, others, self.account, "episode metadata")

    def _reach(self, place: _GroupPlace) -> Hdf5File:
        if self._open is None or self._open[0].location != place.file:
            self._close()
            file = Hdf5File(place.file, place.info)
            spans = [other.span for other in self.expected if other.file == place.file]
            self._open = file, groups.fetching_ahead(file, spans)
        file, ahead = self._open
        ahead.reach(place.span)
        return file

    def _close(self) -> None:
        if self._open:
            self._open[0].close()
        self._open = None


def _linked_file(holder: Location, written: str) -> Location:
    """A file beside `holder`, or in a dataset beside its own, whatever machine the link was made on."""
    parts = re.split(r"[/\\]+", written)[-3:]
    if ".." not in parts and all(parts):
        if len(parts) == 1:
            return holder.parent / parts[0]
        if len(parts) == 3 and parts[1] == "data":
            return holder.parent.parent.parent / "/".join(parts)
    raise SourceError(
        f"It is a link from {holder} to {written!r}, which leads outside the dataset and those beside it. "
        "Copy the episode into the dataset."
    )


def _field(file: Hdf5File, dataset: h5py.Dataset, leaf: SpaceLeaf | None) -> ColumnLike:
    values = hdf5_values.column(file, dataset)
    if not leaf or not leaf.may_be_jpeg or dataset.ndim > 2:
        return values
    rows = as_column(values)
    return leaf.pictures(len(rows), lambda a, b: [np.asarray(row).tobytes() for row in rows.read(a, b)])
