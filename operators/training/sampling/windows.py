"""Runs of consecutive steps, padded where they reach past their episode."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ...corpus.reading.numbering import Numbering
from ...corpus.reading.placements import Placements, listed_names
from ...corpus.reading.selection import Selection
from ...errors import UsageError
from ...model.columns import Array
from ...model.patterns import matches, rule_for
from ...options import ColumnPatterns, whole_number
from ..gathering.gatherer import Gatherer
from .samples import SampleBatch, Samples, Seed, Starts, default_columns

_LONGEST_HORIZON = 10_000_000


class Windows(Samples):
    """Samples of `horizon` steps, at every `stride`-th start from −`pad_before` to T − horizon + `pad_after`.

    With `spacing`, a window's rows lie so many steps apart. Its horizon, padding and offsets count rows.
    """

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
        offsets: Mapping[str, Sequence[int]] | None = None,
        fields: ColumnPatterns = None,
        spacing: int = 1,
    ) -> None:
        horizon = whole_number("horizon", horizon, 1)
        self._stride = whole_number("stride", stride, 1)
        self._mask = mask
        self._before = min(max(whole_number("pad_before", pad_before, None), 0), horizon - 1) * spacing
        after = min(max(whole_number("pad_after", pad_after, None), 0), horizon - 1) * spacing
        if horizon > _LONGEST_HORIZON:
            raise UsageError(f"Expected a horizon of at most {_LONGEST_HORIZON:,} steps, found {horizon:,}.")
        needed = (horizon - 1) * spacing + 1 - self._before - after
        least = max(1, needed)
        numbering = Numbering(selection, "window", least_steps=least, shortfall=needed - 1, stride=self._stride)
        placements = Placements(selection, least_steps=least)
        types = placements.chosen(columns, default_columns(placements))
        if len(placements) and not types:
            raise UsageError(f"Windows need at least one column. The episodes have {placements.matching(None)}.")
        if not isinstance(mask, str | None):
            raise UsageError(f"Expected mask= as the padding mask's key, or None to leave it out; found {mask!r:.80}.")
        limits, picks = checked_first(first), checked_offsets(offsets)
        for option, patterns in (("first", limits), ("offsets", picks)):
            for pattern in patterns:
                if len(placements) and not any(matches(name, pattern) for name in types):
                    raise UsageError(
                        f"{option}= names {pattern!r}, which is none of the columns read: {', '.join(types)}."
                    )
        for pattern in limits.keys() & picks.keys():
            raise UsageError(f"first= and offsets= both name {pattern!r}. Give its rows in one of them.")
        self._positions = np.arange(horizon) * spacing
        self._lengths = {name: min(rule_for(name, limits) or horizon, horizon) for name in types}
        self._offsets = {name: np.array(rule_for(name, picks)) * spacing for name in types if rule_for(name, picks)}
        self._masks: dict[str, str | None] = {}  # The column of each, or None for that of the whole window.
        if mask is not None:
            self._masks = {mask: None} | {f"{mask}/{name}": name for name in self._offsets}
        for key in self._masks.keys() & types.keys():
            raise UsageError(
                f"{key!r} names both a column and the padding mask. Give the latter another, as mask='real'."
            )
        reach = {name: (0, (length - 1) * spacing) for name, length in self._lengths.items()}
        reach |= {name: (int(picked.min()), int(picked.max())) for name, picked in self._offsets.items()}
        super().__init__(placements, types, numbering, reach, fields)
        self._warn_of_short_datasets()

    def _warn_of_short_datasets(self) -> None:
        """Where there is no window at all, the length says it."""
        numbering, names = self.numbering, self.placements.dataset_names
        if not len(self) or numbering.episodes == len(self.placements.given) or len(names) == 1:
            return
        short = [repr(names[id]) for id, (_, counts) in numbering.by_dataset.items() if not counts.any()]
        if short:
            warnings.warn(
                f"There are no windows of {listed_names(short)}: each needs an episode of {numbering.least_steps:,} "
                "steps or more. Shorten the horizon, or raise pad_after.",
                stacklevel=5,
            )

    def keys(self) -> Mapping[str, str | None]:
        return {**super().keys(), **dict.fromkeys(self._masks)}

    def first_steps(self, offsets: Array) -> Array:
        steps: Array = offsets * self._stride - self._before
        return steps

    def arrange(self, source: Gatherer, starts: Starts, seed: Seed) -> SampleBatch:
        places, steps = starts.places, starts.steps[:, None]
        rows, is_real = _clamped(steps + self._positions, source.placements.num_steps.take(places))
        batch: SampleBatch = {}
        masks: dict[str | None, Array] = {None: is_real}
        for name, type in self.types.items():
            wanted = rows[:, : self._lengths[name]]
            if name in self._offsets:  # These may reach the final observation.
                wanted, masks[name] = _clamped(steps + self._offsets[name], source.placements.lengths(name, places))
            batch[name] = self.prepare(name, source.read(name, places, wanted))
            if type.shape is None:
                batch[name] = batch[name].tolist()
        return batch | {key: masks[name] for key, name in self._masks.items()}


def _clamped(rows: Array, lengths: Array) -> tuple[Array, Array]:
    """Each line of rows moved inside so many, and which of them were there already."""
    inside = np.minimum(np.maximum(rows, 0), lengths[:, None] - 1)
    return inside, inside == rows


def checked_first(first: Mapping[str, int] | None) -> dict[str, int]:
    if not isinstance(first, Mapping | None):
        raise UsageError(f"Expected first= as rows by column, such as {{'observation': 2}}; found {first!r:.80}.")
    return {pattern: whole_number(f"first[{pattern!r}]", rows, 1) for pattern, rows in (first or {}).items()}


def checked_offsets(offsets: Mapping[str, Sequence[int]] | None) -> dict[str, list[int]]:
    expected = "Expected offsets= as a list of rows by column, such as {'observation': [-5, 0]}"
    if not isinstance(offsets, Mapping | None):
        raise UsageError(f"{expected}; found {offsets!r:.80}.")
    picks = {}
    for pattern, rows in (offsets or {}).items():
        if isinstance(rows, Iterable):
            option = f"each of offsets[{pattern!r}]"
            picks[pattern] = [whole_number(option, row, -_LONGEST_HORIZON, _LONGEST_HORIZON) for row in rows]
        if not picks.get(pattern):
            raise UsageError(f"{expected}; found {rows!r:.80} for {pattern!r}.")
    return picks
