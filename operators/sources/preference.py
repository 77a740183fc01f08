"""Preference pairs as Diff_UAPA's PrefReplayBuffer saves them: in a Zarr group, or flat in an HDF5 file."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..containers.bands import parts_in
from ..containers.candidate import Candidate
from ..containers.documents import stated_rate
from ..containers.hdf5 import file as hdf5
from ..containers.hdf5 import values
from ..containers.listing import fingerprint
from ..containers.zarr import store as zarr_store
from ..containers.zarr.hierarchy import ListedArray
from ..containers.zarr.reader import band_bytes
from ..errors import SourceError, bad_content, bad_source
from ..model.columns import Array, ColumnLike, as_column, read_all
from ..model.episode import EpisodeData
from ..storage import FileInfo, Location
from .source import Entry, Pair, Plan, spaced_by_bands
from .zarr_source import ZarrSource, require_whole

_SUFFIXES = ("", "_2")
_SLOTS = {"obs": "observation", "action": "action"}
_PER_PAIR = {"length": "num_steps", "votes": "pairs", "beta_priori": "pairs"}
_PER_PAIR_NAMES = {name + suffix: target for name, target in _PER_PAIR.items() for suffix in _SUFFIXES}
_MOST_PAIRS = 5_000_000


class _PairBuffer(NamedTuple):
    info: FileInfo
    slots: list[str]  # Their names, without `data/`.
    arrays: Mapping[str, ListedArray]  # In a Zarr group: the slots and the arrays of a value for each pair.
    unwritten: Mapping[str, range]  # In an HDF5 file: the pairs of each part that was never written.


class _PreferenceLocator(NamedTuple):
    pair: int
    side: int
    lengths: tuple[float, float]
    buffer: _PairBuffer


class _PairListing(NamedTuple):
    buffer: _PairBuffer
    version: str
    pair_bytes: int
    band_bytes: int
    per_pair: dict[str, Array]
    metadata: dict[str, Any]


class PreferenceSource(ZarrSource[_PreferenceLocator]):
    """Each pair becomes two episodes and a row of `corpus.pairs`."""

    format = "preference"

    _slots: dict[str, ColumnLike] | None = None

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        file = hdf5.look_inside(candidate)
        if file:
            found = file.has("obs_2") and file.has("votes")
        else:
            store = zarr_store.look_inside(candidate)
            found = store is not None and store.has_array("meta/votes") and store.has_array("data/obs_2")
        return candidate.location if found else None

    def plan(self) -> Plan[_PreferenceLocator]:
        info = self.location.info()
        if info is None or info.is_folder or self.location.read(0, 2) == b"PK":
            contents = self._zarr_contents()
        else:
            contents = self._hdf5_contents()
        lengths = self._both(contents, "length", 1)
        votes = self._both(contents, "votes", 1)
        priors = None
        if "beta_priori" in contents.per_pair:
            priors = self._both(contents, "beta_priori", 2)
        if len(votes) != len(lengths) or (priors is not None and len(priors) != len(lengths)):
            raise bad_content(self.location, "the votes, priors and lengths count different pairs", "Restore it.")
        for name in contents.buffer.slots:
            self.account.map(name, _column_name(name), "the padding of each slot is left out")
        for name in contents.per_pair:
            self.account.map(name, _PER_PAIR_NAMES[name])
        entries, pairs = [], []
        for pair in range(len(votes)):
            (first,), (second,) = lengths[pair]
            (vote,), (vote_2,) = votes[pair]
            keys = f"pair_{pair}_a", f"pair_{pair}_b"
            for side, key in enumerate(keys):
                locator = _PreferenceLocator(pair, side, (first, second), contents.buffer)
                entries.append(Entry(key, contents.version, contents.pair_bytes // 2, locator, follows=side == 1))
            both = None
            if priors is not None:
                both = tuple(priors[pair][0]), tuple(priors[pair][1])
            pairs.append(Pair(keys, (vote, vote_2), both))
        metadata = stated_rate(contents.metadata) | contents.metadata
        return Plan(spaced_by_bands(entries, contents.band_bytes), metadata, pairs, positional_keys=True)

    def _both(self, contents: _PairListing, name: str, width: int) -> list[Any]:
        """A per-pair array as lists, indexed by pair, side and value."""
        first, second = (contents.per_pair.get(name + suffix) for suffix in _SUFFIXES)
        if first is None or second is None or first.shape != second.shape or math.prod(first.shape[1:]) != width:
            raise SourceError(
                f"Expected {name!r} and '{name}_2' in {self.location}, both of shape (pairs, {width}).",
                file=self.location,
            )
        return list(np.stack([first.reshape(-1, width), second.reshape(-1, width)], 1).astype(float).tolist())

    def _sort(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[list[str], list[str], list[str]]:
        """The names of the slot arrays, the per-pair arrays and the rest."""
        for name in (name + suffix for name in _SLOTS for suffix in _SUFFIXES):
            if len(shapes.get(name, ())) < 2:
                raise SourceError(
                    f"Expected {name!r} of shape (pairs, rows, …) in {self.location}. Check --format.",
                    file=self.location,
                )
        twins = [name for name in shapes if f"{name}_2" in shapes and name not in _PER_PAIR]
        firsts = [name for name in twins if name in _SLOTS or shapes[name][:2] == shapes["obs"][:2]]
        slots = [name + suffix for name in firsts for suffix in _SUFFIXES]
        per_pair = [name for name in _PER_PAIR_NAMES if name in shapes]
        if any(math.prod(shapes[name]) > 2 * _MOST_PAIRS for name in per_pair):
            raise bad_source(self.location, f"declares over {_MOST_PAIRS:,} pairs, which is the limit", "Split it.")
        return slots, per_pair, [name for name in shapes if name not in (*slots, *per_pair)]

    def _zarr_contents(self) -> _PairListing:
        hierarchy, reader = self.open_hierarchy()
        arrays = {path.removeprefix("data/").removeprefix("meta/"): array for path, array in hierarchy.arrays.items()}
        slots, per_pair, others = self._sort({name: array.shape for name, array in arrays.items()})
        listed = {name: hierarchy.listed(arrays[name]) for name in (*slots, *per_pair)}
        for name in per_pair:
            if name.startswith("length"):
                require_whole(hierarchy.store, listed[name], "how long its pairs are")
        return _PairListing(
            _PairBuffer(hierarchy.store.info, slots, listed, {}),
            fingerprint(sorted((key, file.version) for key, file in hierarchy.files.items())),
            sum(arrays[name].row_bytes for name in slots),
            sum(band_bytes(arrays[name]) for name in slots),
            {name: reader.whole(listed[name]) for name in per_pair},
            self.zarr_metadata(hierarchy, reader, [arrays[name] for name in others]),
        )

    def _hdf5_contents(self) -> _PairListing:
        file = self.resources.enter_context(hdf5.Hdf5File(self.location))
        datasets = file.datasets(file.root)
        slots, per_pair, others = self._sort({name: dataset.shape or () for name, dataset in datasets.items()})
        metadata = values.member_attributes(file, {"": file.root} | datasets, self.account, "dataset metadata")
        absent = values.unwritten_parts(file, {name: datasets[name] for name in (*slots, *per_pair)}, self.account)
        return _PairListing(
            _PairBuffer(file.info, slots, {}, absent),
            file.info.version,
            sum(values.decoded_bytes(datasets[name]) for name in slots) // max(1, len(datasets["obs"])),
            sum(values.band_bytes(datasets[name]) for name in slots),
            {name: np.asarray(read_all(values.column(file, datasets[name]))) for name in per_pair},
            metadata | values.metadata(file, {n: datasets[n] for n in others}, self.account, "dataset metadata"),
        )

    def _open(self, buffer: _PairBuffer, pairs: range) -> dict[str, ColumnLike]:
        if not buffer.arrays:
            file = self.resources.enter_context(hdf5.Hdf5File(self.location, buffer.info))
            return values.shared_columns(file, {name: file.get(name) for name in buffer.slots}, pairs)
        columns = self.open_reader(buffer.info).columns([buffer.arrays[name] for name in buffer.slots], pairs)
        return dict(zip(buffer.slots, columns.values(), strict=True))

    def read(self, entry: Entry[_PreferenceLocator]) -> EpisodeData:
        pair, side, lengths, buffer = entry.locator
        absent_keys = [key for listed in buffer.arrays.values() for key in listed.absent_keys(pair, pair + 1)]
        self.absent_parts = absent_keys + parts_in(buffer.unwritten, pair, pair + 1)
        if self._slots is None:
            last = (self.expected or [entry])[-1]
            self._slots = self._open(buffer, range(pair, last.locator.pair + 1))
        slots: dict[str, Array] = {}
        for name, column in self._slots.items():
            if name.endswith("_2") == bool(side):
                if len(column) <= pair:
                    raise SourceError(f"{name!r} has {len(column)} pairs, fewer than there are votes. Skip the rest.")
                slots[_column_name(name)] = np.asarray(as_column(column).read(pair, pair + 1))[0]
        size = min(map(len, slots.values()))
        if not (0 <= lengths[side] <= size and lengths[side].is_integer()):
            raise SourceError(
                f"Its length is {lengths[side]:g}, but its slot has {size} rows. Adding a shorter pair to a buffer "
                "cuts the earlier ones for good. Skip it."
            )
        steps, start = int(lengths[side]), 0
        if side and steps < lengths[0] <= size:
            gap = int(lengths[0]) - steps
            if not any(slots[name][:gap].any() for name in _SLOTS.values()):
                start = gap
                self.account.guess("A shorter second side that starts with zeros is taken to end where the first does.")
        columns: dict[str, ColumnLike] = {name: rows[start : start + steps] for name, rows in slots.items()}
        return EpisodeData(entry.key, columns, steps, metadata={"pair": pair, "side": side, "slot_rows": size})


def _column_name(name: str) -> str:
    name = name.removesuffix("_2")
    return _SLOTS.get(name, f"info/{name}")
