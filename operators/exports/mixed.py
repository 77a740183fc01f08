"""What is to be exported, under a mix's names and in its sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..corpus.reading.placements import Placements, listed_names
from ..corpus.reading.selection import Selection
from ..errors import UsageError
from ..mixing.elements import width_of
from ..mixing.options import naming_part
from ..mixing.outputs import OwnColumn
from ..mixing.saving import MixForm
from ..model.columns import Array, Column, ColumnLike, LazyColumn, as_column
from ..model.episode import EpisodeData, is_per_step
from ..model.roles import Roles
from ..model.schema import ColumnType, is_under
from ..training.collation import PRESENT, without_gaps
from .contents import ColumnFacts, Contents, Notes, unique_names

_OUTCOMES = ("reward", "terminated", "truncated")
_LASTING_METADATA = ("fps", "robot_type")  # The rest may describe the stored columns.


class MixedContents(Contents):
    """Each episode with the columns of the part that has its dataset. Values stay the robot's own."""

    def __init__(self, selection: Selection, form: MixForm, notes: Notes) -> None:
        super().__init__(selection, notes)
        self._form, stored = form, self.columns
        self._part_of = _parts_of_datasets(form, {id: selection.index.datasets[id].name for id in self.records})
        self._dataset_of = self.selection.column("dataset")
        self._names = unique_names({name: _exported_name(name) for name in form.types})
        placements = {
            part: Placements(self.selection.take(np.isin(self._dataset_of, self._datasets_of(part))))
            for part in self._part_of.values()
        }
        self._own = {part: self._own_columns(part, each) for part, each in placements.items()}
        sources = [
            (self._names[name], piece.column, placements[part])
            for part, own in self._own.items()
            for name, column in own.items()
            for piece in column.pieces
        ]
        self._has_final_rows = all(each.holding(old).extra_rows for new, old, each in sources if not is_per_step(new))
        if not self._has_final_rows:
            self.note_final_rows(notes, dict.fromkeys(old for _, old, _ in sources))
        self.columns = {name: stored[name] for name in _OUTCOMES if name in stored and not stored[name].difference}
        unused = stored.keys() - self.columns.keys() - {old for _, old, _ in sources}
        if unused:
            notes.left_out["columns"] = f"the mix does not name {listed_names(sorted(unused))}"
        for name in form.types:
            self._describe(name, placements, notes)
        self._roles = [
            Roles({new: role})
            for new, old, each in sources
            for role in {roles.of(old, each.types([old])[old]) for roles in each.roles.values()}
            if role
        ]
        self._forget_sources(notes)

    def _datasets_of(self, part: str) -> list[int]:
        return [id for id, name in self._part_of.items() if name == part]

    def _own_columns(self, part: str, placements: Placements) -> dict[str, OwnColumn]:
        with naming_part(part):
            own = {name: OwnColumn(placements, given) for name, given in self._form.columns[part].items() if given}
            for name, column in own.items():
                wanted = self._form.types[name]
                if not column.is_camera and width_of(column.type) > width_of(wanted):
                    raise UsageError(f"{name!r} is {column.type} now, and {wanted} in the mix. Make the mix again.")
        return own

    def _describe(self, name: str, placements: Mapping[str, Placements], notes: Notes) -> None:
        """Add an output to `columns`, with its column of presence if it needs one."""
        exported, type = self._names[name], self._form.types[name]
        holders = {part: own[name] for part, own in self._own.items() if name in own}
        if holders:
            type = ColumnType.of(np.result_type(*(own.type.numpy_dtype for own in holders.values())), type.shape)
        storages = frozenset(
            storage
            for part, own in holders.items()
            for storage in placements[part].holding(own.pieces[0].column).storages
        )
        changed = [part for part, own in holders.items() if own.type.shape != type.shape]
        if changed:
            notes.changed[exported] = f"it is resized or padded to {type} in {', '.join(changed)}"
        lacking = [part for part in self._own if part not in holders]
        if lacking:
            notes.filled[exported] = f"zeros in {', '.join(lacking)}"
        if lacking or not all(own.is_stored_as(type) for own in holders.values()):
            storages = frozenset()  # So nothing is copied still encoded.
        has_final_row = self._has_final_rows and not is_per_step(exported)
        self.columns[exported] = ColumnFacts(type, storages, True, has_final_row, "", False)
        if name in self._form.with_presence:
            flags = ColumnType("bool", type.shape)
            if all(own.is_camera for own in holders.values()):
                flags = ColumnType("bool", ())
            self.columns[f"info/{PRESENT}{name}"] = ColumnFacts(flags, frozenset(), True, False, "", False)

    def _forget_sources(self, notes: Notes) -> None:
        """So that no format writes what a source said of its columns, or gives them their old names back."""

        def lasting(metadata: Mapping[str, object]) -> dict[str, object]:
            return {key: value for key, value in metadata.items() if key in _LASTING_METADATA}

        if any(lasting(record.metadata) != record.metadata for record in self.records.values()):
            notes.left_out["dataset metadata"] = f"with a mix, only {' and '.join(_LASTING_METADATA)} are kept"
        self.records = {id: replace(record, metadata=lasting(record.metadata)) for id, record in self.records.items()}
        self.metadata, self.formats = lasting(self.metadata), {None}

    def blocks(self, name: str) -> Iterator[Array]:
        for _, episode in self.episodes(range(len(self))):
            yield from map(np.asanyarray, as_column(episode.columns[name]).blocks())

    def episodes(self, places: range, notes: Notes | None = None) -> Iterator[tuple[int, EpisodeData]]:
        for place, episode in super().episodes(places):
            own = self._own[self._part_of[int(self._dataset_of[place])]]
            columns: dict[str, ColumnLike] = {
                name: episode.columns[name] for name in _OUTCOMES if name in self.columns and name in episode.columns
            }
            for name, exported in self._names.items():
                rows = episode.num_steps + self.columns[exported].has_final_row
                columns[exported] = _reshaped(episode, own.get(name), self.type_of(exported), rows)
                flags = f"info/{PRESENT}{name}"
                if flags in self.columns:
                    columns[flags] = _presence(own.get(name), self.type_of(flags), episode.num_steps)
            yield place, replace(episode, columns=columns, success=episode.is_success())


def _exported_name(name: str) -> str:
    """Formats know a column's purpose by its group."""
    if name == "actions":
        return "action"
    if is_per_step(name) or is_under(name, "observation") or is_under(name, "info"):
        return name
    return f"observation/{name}"


def _parts_of_datasets(form: MixForm, datasets: Mapping[int, str]) -> dict[int, str]:
    found = {}
    for id, dataset in datasets.items():
        parts = [part for part, names in form.datasets.items() if dataset in names]
        if not parts:
            raise UsageError(f"No part of the mix has the dataset {dataset!r}. Leave it out with --where.")
        if any(form.columns[part] != form.columns[parts[0]] for part in parts):
            raise UsageError(
                f"The parts {', '.join(map(repr, parts))} take different columns of the dataset {dataset!r}. "
                "Export with a mix that has one of them."
            )
        found[id] = parts[0]
    return found


def _reshaped(episode: EpisodeData, own: OwnColumn | None, type: ColumnType, rows: int) -> Column:
    shape = type.shape or ()
    if own is None:
        return LazyColumn(type, rows, lambda start, stop: np.zeros((stop - start, *shape), type.numpy_dtype))
    stored = {piece.column: as_column(episode.columns[piece.column]) for piece in own.pieces}
    first = stored[own.pieces[0].column]
    if own.is_stored_as(type) and len(first) == rows:
        return first

    def pictures(start: int, stop: int) -> Array:
        """A block of stored frames at a time, as they may be far larger than the new ones."""
        spans = [(max(start, low), min(stop, high)) for low, high in first.spans() if low < stop and high > start]
        return np.concatenate([own.pictures(without_gaps(first.read(*span)), shape) for span in spans])

    def numbers(start: int, stop: int) -> Array:
        values = own.numbers({name: np.asanyarray(column.read(start, stop)) for name, column in stored.items()})
        padded = np.pad(values, [(0, 0), (0, width_of(type) - values.shape[1])]).reshape(-1, *shape)
        if own.has_gaps:
            gaps = np.isnan(padded)
            return np.ma.masked_array(np.where(gaps, 0, padded), gaps, type.numpy_dtype)
        return padded.astype(type.numpy_dtype, copy=False)

    if own.is_camera:
        return LazyColumn(type, rows, pictures)
    return LazyColumn(type, rows, numbers, gaps=own.has_gaps)


def _presence(own: OwnColumn | None, type: ColumnType, rows: int) -> Array:
    if own is None or own.is_camera:
        return np.full(rows, own is not None)
    return np.tile(np.arange(width_of(type)) < width_of(own.type), (rows, 1))
