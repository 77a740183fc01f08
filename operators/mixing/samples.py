"""The samples of a mix: those of its parts, end to end."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
import xxhash

from ..corpus.reading.flat_index import FlatIndex, StepIndex
from ..corpus.reading.placements import Placements
from ..errors import UsageError
from ..model.columns import Array
from ..model.schema import ColumnType
from ..options import listed, whole_number
from ..training.collation import PRESENT
from ..training.dataset import unfinished_conversion
from ..training.sampling.samples import ReadBatch, SampleBatch, Seed
from .options import MixSettings, Part, check_part, naming_part
from .outputs import MASK, OwnColumn, output_columns
from .part_reader import PartReader


class MixedSamples:
    """Numbered samples of several parts. `Samples` explains what a stream asks of it."""

    def __init__(self, parts: Mapping[str, Part], settings: MixSettings) -> None:
        _check(parts, settings)
        own = {}
        for name, part in parts.items():
            with naming_part(name):
                own[name] = own_columns(part)
        names = list(dict.fromkeys(name for part in parts.values() for name in part.columns))
        self._settings, self.outputs = settings, output_columns(names, own, settings)
        self.weights = _weights(parts)
        self.readers: dict[str, PartReader] = {}
        for name, part in parts.items():
            with naming_part(name):
                self.readers[name] = PartReader(part, own[name], self.outputs, settings)
            note = unfinished_conversion(self.readers[name].windows.placements)
            if note:
                warnings.warn(f"Part {name!r}: {note}", stacklevel=4)
        self._windows = [reader.windows for reader in self.readers.values()]
        self._index = FlatIndex(np.array(list(map(len, self._windows))), "sample")
        self.types = {name: self._type(name) for name in names}
        self._with_gaps = {name for reader in self.readers.values() for name in reader.with_gaps}

    def _type(self, name: str) -> ColumnType:
        dtypes = [reader.dtype(name) for reader in self.readers.values() if name in reader.own]
        return ColumnType.of(np.result_type(*dtypes or [np.dtype(np.uint8)]), self.outputs[name].shape)

    def __len__(self) -> int:
        return len(self._index)

    def numbers(self, index: StepIndex) -> Array:
        return self._index.numbers(index)

    def read(self, numbers: Array, seed: Seed = None) -> SampleBatch:
        return self._batch({place: windows.read for place, windows in enumerate(self._windows)}, numbers, seed)

    def pool(self, numbers: Array, buffer: int) -> ReadBatch:
        reads = {place: self._windows[place].pool(own, buffer) for place, own, _ in self._index.by_episode(numbers)}
        return lambda numbers, seed: self._batch(reads, numbers, seed)

    def _batch(self, reads: Mapping[int, ReadBatch], numbers: Array, seed: Seed) -> SampleBatch:
        batch, readers = self._zeros(len(numbers)), list(self.readers.items())
        fields = {name: [None] * len(numbers) for name in ("instruction", *self._settings.fields)}
        part_names = [""] * len(numbers)
        for place, own_numbers, positions in self._index.by_episode(numbers):
            name, reader = readers[place]
            with naming_part(name):
                stored = reads[place](own_numbers, seed)
                reader.fill(batch, positions, stored)
            for row, position in enumerate(positions.tolist()):
                part_names[position] = name
                for field, values in fields.items():
                    values[position] = stored[field][row]
        batch |= fields | {"dataset": part_names}
        if "step" in fields:
            batch["step"] = np.array(fields["step"], np.int64)
        return batch

    def _zeros(self, count: int) -> SampleBatch:
        batch: SampleBatch = {MASK: np.zeros((count, self._settings.horizon), bool)}
        for name, output in self.outputs.items():
            batch[name] = np.zeros((count, len(output.rows), *output.shape), self.types[name].numpy_dtype)
            if output.has_offsets:
                batch[f"{MASK}/{name}"] = np.zeros((count, len(output.rows)), bool)
            if output.is_camera:
                batch[PRESENT + name] = np.zeros(count, bool)
            elif output.is_padded or name in self._with_gaps:
                batch[PRESENT + name] = np.zeros((count, *output.shape), bool)
        return batch

    @property
    def is_local(self) -> bool:
        return all(windows.is_local for windows in self._windows)

    @property
    def episodes(self) -> int:
        return sum(windows.episodes for windows in self._windows)

    def bytes_each(self) -> float:
        shares: Sequence[float] | Array = self._index.counts
        if self.weights:
            shares = list(self.weights.values())
        return float(np.average([windows.bytes_each() for windows in self._windows], weights=shares))

    def fingerprint(self) -> str:
        layouts = [(name, reader.windows.fingerprint()) for name, reader in self.readers.items()]
        return xxhash.xxh3_64_hexdigest(repr(layouts).encode())

    def groups(self) -> dict[str, tuple[Array, Array]]:
        return {name: (self._index.starts[[n]], self._index.counts[[n]]) for n, name in enumerate(self.readers)}


def own_columns(part: Part) -> dict[str, OwnColumn]:
    """The output columns that a part has."""
    check_part(part)
    placements = Placements.with_steps(part.view._selection)
    if not len(placements):
        raise UsageError("It has no episode with steps. Select other episodes, or leave the part out.")
    return {name: OwnColumn(placements, given) for name, given in part.columns.items() if listed(given)}


def _check(parts: Mapping[str, Part], settings: MixSettings) -> None:
    if not (isinstance(parts, Mapping) and parts and all(isinstance(name, str) for name in parts)):
        raise UsageError(f"Expected parts by name, as in {{'arm': rollmill.Part(…)}}; found {parts!r:.80}.")
    clip = settings.clip
    if clip is not None and not (isinstance(clip, Real) and 0 <= clip < math.inf):
        raise UsageError(f"Expected clip= as the largest normalised value, such as 1; found {clip!r:.80}.")
    if clip and not settings.normalize:
        raise UsageError("clip= limits normalised values, and nothing is normalised. Add normalize=.")
    if settings.fit_windows is not None:
        whole_number("fit_windows", settings.fit_windows, 1)


def _weights(parts: Mapping[str, Part]) -> dict[str, float] | None:
    stated = {name: float(part.weight) for name, part in parts.items() if part.weight is not None}
    if not stated:
        return None
    weights = dict.fromkeys(parts, 1.0) | stated
    if not any(weights.values()):
        raise UsageError("Every part has a weight of 0. Give one of them more.")
    return weights
