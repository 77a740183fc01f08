"""The preference buffer: each side of each pair in a slot of fixed length."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..corpus.index.schemas import PAIR_SIDES
from ..corpus.reading.episode import episode_data
from ..errors import UsageError
from ..model.columns import Array, Column, LazyColumn
from ..model.rows import rows_for
from ..model.schema import ColumnType, is_under
from ..training.pairs import Pairs
from .contents import DESCRIPTIONS, Notes, dense, joined, joined_type
from .zarr_v2 import ZarrTarget

_SLOTS = {"obs": "observation", "action": "action"}


class PreferenceTarget(ZarrTarget):
    takes = ("compression", "chunk_size", "chunks")
    holds_pairs = True

    def prepare(self, notes: Notes) -> None:
        contents = self.contents
        pairs = Pairs(contents.selection)
        if not len(pairs):
            raise UsageError("The selected episodes hold no preference pair. Add some with `rollmill.edit` first.")
        self._pairs, self._types = pairs.table, contents.arrays(notes)
        self._places = {
            side: contents.selection.places_of(self._pairs[f"episode{side}"].to_pylist()) for side in PAIR_SIDES
        }
        self._slot_rows = max(pairs.max_length, 1)
        if contents.formats == {"preference"}:
            self._slot_rows = max(self._slot_rows, contents.selection.episode(0).metadata.get("slot_rows") or 1)
        self._columns, self.arrays = {}, {}
        for array, top in _SLOTS.items():
            names = [name for name in self._types if is_under(name, top)]
            if not names:
                raise contents.lacking(top, "A preference buffer", notes)
            row = joined_type([self._types[name] for name in names])
            if len(names) > 1:
                notes.changed[array] = f"one vector of {', '.join(names)}"
            slot = ColumnType(row.dtype, (self._slot_rows, *(row.shape or ())))
            for side in PAIR_SIDES:
                self._columns[f"data/{array}{side}"] = names, side
                self.arrays[f"data/{array}{side}"] = self.plan_array(top, slot, len(pairs))
        self._note(notes)

    def _note(self, notes: Notes) -> None:
        kept = {name for names, _ in self._columns.values() for name in names}
        notes.left_out |= {name: "only observations and actions fit" for name in self._types if name not in kept}
        unpaired = len(self.contents) - len(np.union1d(*self._places.values()))
        if unpaired:
            notes.left_out["episodes in no pair"] = f"there are {unpaired:,}"
        if any((self._lengths(side) < self._slot_rows).any() for side in PAIR_SIDES):
            notes.filled["the end of each slot"] = "copies of the side's last row"
        if any(self._pairs[f"beta_priori{side}"].null_count for side in PAIR_SIDES):
            notes.filled["beta_priori"] = "zeros, for pairs without priors"
        self.contents.note_final_rows(notes, sorted(kept))
        self.contents.note_left_out(notes, *DESCRIPTIONS)

    def _lengths(self, side: str) -> Array:
        return np.asarray(self._pairs[f"stop{side}"].to_numpy() - self._pairs[f"start{side}"].to_numpy())

    def rows(self, path: str, start: int, stop: int, notes: Notes) -> Sequence[Column]:
        names, side = self._columns[path]

        def slot(pair: int) -> Array:
            episode = episode_data(self.contents.selection.episode(int(self._places[side][pair])))
            columns = [dense(episode, name, notes, self._types[name]) for name in names]
            span = (self._pairs[f"{end}{side}"][pair].as_py() for end in ("start", "stop"))
            rows = np.asarray(joined(columns).read(*span))
            return rows[rows_for(rows, np.arange(self._slot_rows))]

        type = self.arrays[path].type
        return [LazyColumn(type, stop - start, lambda a, b: np.stack([slot(start + n) for n in range(a, b)]))]

    def small_arrays(self) -> dict[str, Array]:
        arrays: dict[str, Array] = {}
        for side in PAIR_SIDES:
            priors = [prior or (0, 0) for prior in self._pairs[f"beta_priori{side}"].to_pylist()]
            values = {
                "length": self._lengths(side),
                "votes": self._pairs[f"votes{side}"].to_numpy(),
                "beta_priori": priors,
            }
            arrays |= {
                f"meta/{name}{side}": np.array(v, "float32").reshape(len(priors), -1) for name, v in values.items()
            }
        return arrays
