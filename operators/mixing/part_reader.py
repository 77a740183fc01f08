"""One part's windows, turned into the mix's output columns."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..containers.documents import lookup
from ..errors import UsageError
from ..model.columns import BLOCK_BYTES, Array
from ..model.schema import ColumnType
from ..options import listed, whole_number
from ..training import fitting
from ..training.collation import PRESENT, without_gaps
from ..training.normalizer import Normalizer, Scaling
from ..training.sampling.samples import SampleBatch
from ..training.sampling.windows import Windows
from ..training.statistics import Statistics, Summary
from .elements import Elements, width_of
from .options import MixSettings, Part
from .outputs import MASK, OutputColumn, OwnColumn, as_float
from .relative import relations_of

_OWN_MASK = "/mask"  # No stored column can have this name.


class PartReader:
    """Joins a part's stored columns, makes them relative, normalises them and resizes its pictures."""

    def __init__(
        self, part: Part, own: Mapping[str, OwnColumn], outputs: Mapping[str, OutputColumn], settings: MixSettings
    ) -> None:
        self.own, self._outputs, self._settings = own, outputs, settings
        self._selection, self._stride = part.view._selection, whole_number("stride", part.stride, 1)
        self.vectors = {name: column.type for name, column in own.items() if not column.is_camera}
        self._relations = relations_of(part, self.vectors)
        self._unscaled = [Elements.among(text, self.vectors, "unscaled") for text in listed(part.unscaled)]
        self.with_gaps = {name for name in self.vectors if own[name].has_gaps}
        for each in self._relations:
            if 0 not in outputs[each.base.column].rows:
                raise UsageError(f"Rows are relative to row 0 of {each.base.column!r}. Add 0 to its offsets.")
            if own[each.base.column].has_gaps:
                self.with_gaps.add(each.target.column)
        self._rows = self._stored_rows()
        self.windows = self._windows(own, ["instruction", *settings.fields])
        if not len(self.windows):
            raise UsageError(
                f"It has no window: each needs an episode of {self.windows.numbering.least_steps:,} steps or more. "
                "Shorten the horizon or the stride, or raise pad_after."
            )
        if part.normalizer is None:
            self.normalizer = self._fit()
        else:
            self.normalizer = part.normalizer
        for name, scaling in self.normalizer.items():
            scaling.check(name, Elements.among(name, self.vectors, "normalizer").type.shape)
        for name in self.vectors:
            if outputs[name].mode not in (None, "identity") and name not in self.normalizer:
                raise UsageError(
                    f"normalize= covers {name!r}, but the part's normalizer= does not. Take one from a mix that "
                    "normalises it, or leave normalizer= out to fit one."
                )

    def _stored_rows(self) -> dict[str, list[int]]:
        """The rows to read of each stored column, which may serve several outputs."""
        rows: dict[str, set[int]] = {}
        for name, column in self.own.items():
            for piece in column.pieces:
                rows.setdefault(piece.column, set()).update(self._outputs[name].rows)
        return {name: sorted(wanted) for name, wanted in rows.items()}

    def _windows(self, names: Collection[str], fields: Sequence[str] = ()) -> Windows:
        settings = self._settings
        stored = list(dict.fromkeys(piece.column for name in names for piece in self.own[name].pieces))
        with_offsets = [column for name, column in self.own.items() if self._outputs[name].has_offsets]
        picked = {piece.column for column in with_offsets for piece in column.pieces}
        return Windows(
            self._selection,
            settings.horizon,
            settings.pad_before,
            settings.pad_after,
            stride=1,
            spacing=self._stride,
            columns=stored,
            first={name: len(self._rows[name]) for name in stored if name not in picked},
            offsets={name: self._rows[name] for name in stored if name in picked},
            mask=_OWN_MASK,
            fields=fields,
        )

    def _rows_for(self, name: str, column: str, values: Array) -> Array:
        """An output's rows, among those that were read of a stored column."""
        wanted, read = self._outputs[name].rows, self._rows[column]
        if list(wanted) == read:
            return values
        return values[:, np.searchsorted(read, wanted)]

    def _numbers(self, stored: SampleBatch, names: Collection[str]) -> dict[str, Array]:
        """Some vectors, made relative, in their own shapes. The bases of those that are relative must be among them."""
        flat = {}
        for name in names:
            columns = [piece.column for piece in self.own[name].pieces]
            flat[name] = self.own[name].numbers({each: self._rows_for(name, each, stored[each]) for each in columns})
        relations = [each for each in self._relations if each.target.column in names]
        # Taken first, as a base may itself be made relative.
        origins = [
            flat[each.base.column][:, [self._outputs[each.base.column].rows.index(0)]].take(each.base.places, -1)
            for each in relations
        ]
        for each, origin in zip(relations, origins, strict=True):
            name, places = each.target.column, each.target.places
            values = flat[name] = flat[name].astype(as_float(flat[name].dtype), copy=False)
            values[..., places] = each.relative(values[..., places], origin)
        return {name: values.reshape(*values.shape[:2], *self._shape(name)) for name, values in flat.items()}

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.vectors[name].shape or ()

    def dtype(self, name: str) -> np.dtype[np.generic]:
        """That of the values which `fill` gives of a column."""
        if name in self.normalizer:
            return np.dtype(np.float32)
        if name in self.with_gaps or any(each.target.column == name for each in self._relations):
            return as_float(self.own[name].type.numpy_dtype)
        return self.own[name].type.numpy_dtype

    def fill(self, batch: SampleBatch, positions: Array, stored: SampleBatch) -> None:
        """Put a batch of the part's windows into some places of a mix's batch, which holds zeros there."""
        batch[MASK][positions] = stored[_OWN_MASK]
        for name, column in self.own.items():
            output, source = self._outputs[name], column.pieces[0].column
            if output.has_offsets:
                batch[f"{MASK}/{name}"][positions] = self._rows_for(name, source, stored[f"{_OWN_MASK}/{source}"])
            if column.is_camera:
                windows = self._rows_for(name, source, stored[source])
                for position, frames in zip(positions.tolist(), windows, strict=True):
                    batch[name][position] = column.pictures(without_gaps(frames), output.shape)
                    batch[PRESENT + name][position] = not np.ma.is_masked(frames)
        for name, values in self._numbers(stored, self.vectors).items():
            if name in self.normalizer:
                values = self.normalizer[name].normalize(values)
            values = values.reshape(*values.shape[:2], -1)
            width = values.shape[2]
            is_present: ArrayLike = True
            if name in self.with_gaps:
                gaps = np.isnan(values)
                values, is_present = np.where(gaps, 0, values), ~gaps.any(axis=1)
            batch[name].reshape(*batch[name].shape[:2], -1)[positions, :, :width] = values
            if PRESENT + name in batch:
                batch[PRESENT + name].reshape(len(batch[name]), -1)[positions, :width] = is_present

    def statistics(self, types: Mapping[str, ColumnType], quantiles: Sequence[float]) -> dict[str, Statistics]:
        """Of some vectors before normalising, over every row of the windows: a seeded draw of them if they are many."""
        if not types:
            return {}
        windows, most = self._windows(self.vectors), self._settings.fit_windows
        numbers: range | Array = range(len(windows))
        if most is not None and len(windows) > most:
            numbers = np.sort(np.random.default_rng(0).choice(len(windows), most, replace=False))
        values_each = sum(len(self._rows[name]) * width_of(type) for name, type in windows.types.items())
        step = max(1, BLOCK_BYTES // (8 * values_each))
        summaries = {name: Summary(ColumnType("float64", type.shape)) for name, type in types.items()}
        for start in range(0, len(numbers), step):
            block = np.asarray(numbers[start : start + step])
            found = self._numbers(windows.pool(block, BLOCK_BYTES)(block, None), self.vectors)
            for name, summary in summaries.items():
                summary.add(found[name].reshape(-1, *self._shape(name)))
        return {name: summary.result(quantiles) for name, summary in summaries.items()}

    def _fit(self) -> Normalizer:
        modes = {name: str(self._outputs[name].mode) for name in self.vectors if self._outputs[name].mode}
        fitted = fitting.fit_columns(self.vectors, modes, fitting.CONSTANT_BELOW, self.statistics)
        return Normalizer({name: self._adjusted(name, scaling) for name, scaling in fitted.items()})

    def _adjusted(self, name: str, scaling: Scaling) -> Scaling:
        """With the elements that are to stay as they are, and the limit for the others."""
        is_scaled = np.ones(self._shape(name), bool)
        for each in self._unscaled:
            if each.column == name:
                is_scaled.reshape(-1)[each.places] = False
        limit = None
        if self._settings.clip and scaling.mode != "identity":
            limit = np.where(is_scaled, self._settings.clip, np.finfo(np.float32).max)
        scale, offset = np.where(is_scaled, scaling.scale, 1), np.where(is_scaled, scaling.offset, 0)
        return Scaling(scaling.mode, scale, offset, limit)

    def restore(self, name: str, output: ArrayLike, observation: object) -> Array:
        """Undo `fill` for one vector."""
        width = Elements.among(name, self.vectors, "column").width
        values, shape = np.asarray(output), self._outputs[name].shape
        leading = values.shape[: values.ndim - len(shape)]
        if values.shape != leading + shape:
            raise UsageError(f"Expected rows of {name!r} as samples have them, of shape {shape}; found {values.shape}.")
        values = values.reshape(*leading, -1)[..., :width].reshape(leading + self._shape(name))
        if name in self.normalizer:
            values = self.normalizer[name].denormalize(values)
        flat = np.array(values).reshape(*leading, width)
        for each in self._relations:
            if each.target.column == name:
                origin = self._observed(each.base.column, observation, leading[:-1]).take(each.base.places, -1)
                flat = flat.astype(as_float(flat.dtype), copy=False)
                if origin.ndim > 1:
                    origin = origin[..., None, :]
                flat[..., each.target.places] = each.absolute(flat[..., each.target.places], origin)
        return flat.reshape(leading + self._shape(name))

    def _observed(self, name: str, observation: object, batch_shape: tuple[int, ...]) -> Array:
        stored = {}
        for piece in self.own[name].pieces:
            shape = batch_shape + (piece.type.shape or ())
            row = lookup(observation, piece.column)
            if row is None:
                row = lookup(observation, *piece.column.split("/"))
            if row is None or np.shape(row) != shape:
                raise UsageError(
                    f"The output is relative to {name!r}, so it needs the robot's own {piece.column!r} from when the "
                    f"policy was asked, of shape {shape}, in a dict by stored column. Found {observation!r:.200}."
                )
            stored[piece.column] = np.asarray(row)
        return self.own[name].numbers(stored)
