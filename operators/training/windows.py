"""Runs of consecutive steps, padded where they reach past their episode."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..corpus.reading.flat_index import FlatIndex
from ..corpus.reading.placements import Placements
from ..corpus.reading.selection import Selection
from ..errors import UsageError
from ..model.columns import Array
from ..model.patterns import matches, rule_for
from ..options import ColumnPatterns, whole_number
from .samples import SampleBatch, Samples

_LONGEST_HORIZON = 10_000_000


class Windows(Samples):
    """Samples of `horizon` steps, at every `stride`-th start from −`pad_before` to T − horizon + `pad_after`."""

    def __init__(
        self,
        selection: Selection,
        horizon: int,
        pad_before: int,
        pad_after: int,
        *,
        stride: int,
        columns: ColumnPatterns,
        first: Mapping[str, int] | None,
        mask: str | None,
    ) -> None:
        horizon = whole_number("horizon", horizon, 1)
        self._stride = whole_number("stride", stride, 1)
        self._mask = mask
        self._before = min(max(whole_number("pad_before", pad_before, None), 0), horizon - 1)
        after = min(max(whole_number("pad_after", pad_after, None), 0), horizon - 1)
        if horizon > _LONGEST_HORIZON:
            raise UsageError(f"Expected a horizon of at most {_LONGEST_HORIZON:,} steps, found {horizon:,}.")
        steps = FlatIndex.of(selection).counts
        counts = (steps + self._before + after - horizon) // self._stride + 1
        places = np.flatnonzero((counts > 0) & (steps > 0))
        placements = Placements(selection, places)
        types = placements.chosen(columns, placements.numeric())
        if len(places) and not types:
            raise UsageError(f"Windows need at least one column. The episodes have {placements.matching(None)}.")
        if not isinstance(mask, str | None):
            raise UsageError(f"Expected mask= as the padding mask's key, or None to leave it out; found {mask!r:.80}.")
        if mask in types:
            raise UsageError(
                f"{mask!r} names both a column and the padding mask. Give the latter another, as mask='real'."
            )
        if not isinstance(first, Mapping | None):
            raise UsageError(f"Expected first= as rows by column, such as {{'observation': 2}}; found {first!r:.80}.")
        limits = {pattern: whole_number(f"first[{pattern!r}]", rows, 1) for pattern, rows in (first or {}).items()}
        for pattern in limits:
            if len(places) and not any(matches(name, pattern) for name in types):
                raise UsageError(f"first= names {pattern!r}, which is none of the columns read: {', '.join(types)}.")
        super().__init__(placements, types, FlatIndex(counts[places], "window"))
        self._positions = np.arange(horizon) - self._before
        self._lengths = {name: rule_for(name, limits) for name in types}
        self._last_rows = placements.num_steps - 1
        self._of_varying_shape = [name for name, type in types.items() if type.shape is None]

    def _unclamped(self, offsets: Array) -> Array:
        rows: Array = (offsets * self._stride)[:, None] + self._positions
        return rows

    def rows(self, places: Array, offsets: Array) -> dict[str, Array]:
        rows = self._unclamped(offsets)
        np.minimum(np.maximum(rows, 0, out=rows), self._last_rows[places][:, None], out=rows)
        return {name: rows[:, :length] for name, length in self._lengths.items()}

    def arrange(self, values: dict[str, Array], places: Array, offsets: Array) -> SampleBatch:
        batch: SampleBatch = dict(values)
        for name in self._of_varying_shape:
            batch[name] = values[name].tolist()
        if self._mask is not None:
            rows = self._unclamped(offsets).view(np.uint64)  # Seen as unsigned, a negative row lies past the end too.
            batch[self._mask] = rows <= self._last_rows[places, None].view(np.uint64)
        return batch

    def origin(self, numbers: Array) -> tuple[Array, Array]:
        places, offsets = super().origin(numbers)
        return places, offsets * self._stride - self._before
