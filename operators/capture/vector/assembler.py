"""From the blocks of a vector environment to tables of episodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...corpus.shards.layout import Layout
from ...errors import EpisodeError, RollmillError
from ...model.columns import Array
from ...model.episode_table import LABELS, EpisodeTable, TableColumn
from ...model.rows import groups
from ...model.schema import TEXT, ColumnType, common_type
from ...model.spaces import AnySpace
from ..rules import ColumnRules, Warn
from ..stacking import Nesting, form_of, kind_of
from .block import INSTRUCTION, METADATA, SEED, Endings, VectorBlock
from .gathering import GatheredColumn, RowMap
from .intake import Intake
from .log import SEGMENT_BYTES, RowForm, RowLog, Runs

# Gives the keys and positions of episodes, by their ids.
Naming: TypeAlias = Callable[[Array], tuple[pa.Array, Array]]
# Told why episodes cannot be stored, and their keys.
Reject: TypeAlias = Callable[[RollmillError, pa.ChunkedArray], None]

TABLE_BYTES = 24 * 2**20
_OVERHEAD_PER_ROW = 64  # The places by which a row is moved.
_ORDER = ("observation", "action", "reward", "terminated", "truncated")


@dataclass
class _Found:
    """What the log holds of one column of some episodes."""

    rows: RowMap
    parts: list[tuple[RowForm, Runs]] = field(default_factory=list)
    counts: dict[RowForm, Array] = field(default_factory=dict)  # Each episode's rows of each form.

    @property
    def has_gaps(self) -> Array:
        gaps: Array = sum(self.counts.values()) < self.rows.lengths
        return gaps


class VectorAssembler:
    """Keeps the rows of the episodes in play, and cuts those that have ended out of them, many at a time."""

    def __init__(
        self,
        spaces: tuple[AnySpace, AnySpace] | None,
        layout: Layout,
        fps: float | None,
        naming: Naming,
        warn: Warn,
        reject: Reject,
    ) -> None:
        forms: dict[str, Nesting] = {"info": {}}
        if spaces:
            forms |= {"observation": form_of(spaces[0]), "action": form_of(spaces[1])}
        self._naming, self._reject = naming, reject
        self._rules = ColumnRules(spaces, fps, warn)
        self._log = RowLog()
        self._intake = Intake(self._log, forms, layout, self._rules)
        self._endings: list[Endings] = []
        self._ended_rows = self._unconverted_bytes = 0
        self._row_bytes = float(_OVERHEAD_PER_ROW)

    @property
    def is_due(self) -> bool:
        """Whether the ended episodes are enough to fill a table."""
        return self._ended_rows * self._row_bytes >= TABLE_BYTES * 0.75

    def add(self, block: VectorBlock) -> None:
        for entry in block.entries:
            self._intake.add(entry)
        self._endings += block.endings
        for endings in block.endings:
            self._ended_rows += int(endings.steps.sum()) + len(endings.steps)
        self._unconverted_bytes += block.bytes
        if self._unconverted_bytes >= SEGMENT_BYTES:
            self._convert()
            self._measure()
        self._log.sort_if_due()

    def _convert(self) -> None:
        self._unconverted_bytes = 0
        self._intake.convert_objects()

    def _measure(self) -> None:
        sizes = self._log.row_bytes()
        self._row_bytes = _OVERHEAD_PER_ROW + sum({form.name: size for form, size in sizes.items()}.values())
        lossless = {}
        for form, size in sizes.items():
            codec = self._intake.storage[form].codec
            if form.type.is_picture and form.type.dtype == "uint8" and codec and codec.is_compressor:
                lossless[form.name] = size
        self._rules.warn_if_costly(sum(lossless.values()))

    def cut(self) -> Iterator[EpisodeTable]:
        """The episodes that have ended. Store each table before the next is made; if that fails, call this again."""
        if not self._endings:
            return
        self._convert()
        self._log.sort()
        self._measure()
        while self._endings:
            ended = Endings(*map(np.concatenate, zip(*self._endings, strict=True)))
            count = max(1, int(np.cumsum((ended.steps + 1) * self._row_bytes).searchsorted(TABLE_BYTES)))
            ended, rest = ended.take(slice(count)), ended.take(slice(count, None))
            self._endings, self._ended_rows = [], int(rest.steps.sum())
            if len(rest.steps):
                self._endings = [rest]
            try:
                yield from self._tables(ended)
            finally:
                self._log.forget(ended.episodes)
            if self._endings:
                self._log.sort()

    def _tables(self, ended: Endings) -> Iterator[EpisodeTable]:
        failures = self._intake.failures
        has_failed = np.isin(ended.episodes, np.fromiter(failures, np.int64))
        errors = [failures.pop(episode) for episode in ended.episodes[has_failed].tolist()]
        failed = ended.take(has_failed & (ended.steps > 0))
        if len(failed.steps):
            self._reject(errors[0], self._labels(failed)["key"])
        ended = ended.take(np.flatnonzero((ended.steps > 0) & ~has_failed))
        if not len(ended.steps):
            return
        labels, found = self._labels(ended), self._find(ended)
        for places in _alike(found, len(labels)):
            if len(places) < len(labels):
                found = self._find(ended.take(places))
            try:
                table = self._table(labels.take(places), found)
            except EpisodeError as error:
                self._reject(error, labels["key"].take(places))
            else:
                yield table

    def _labels(self, ended: Endings) -> pa.Table:
        keys, positions = self._naming(ended.episodes)
        seeds, instructions, metadata = (ended.labels[:, column] for column in (SEED, INSTRUCTION, METADATA))
        return pa.table([keys, positions, ended.steps, seeds, instructions, ended.complete, metadata], schema=LABELS)

    def _find(self, ended: Endings) -> dict[str, _Found]:
        per_step, per_observation = RowMap(ended.steps), RowMap(ended.steps + 1)
        found: dict[str, _Found] = {}
        for runs in self._log.find(ended.episodes):
            filled: dict[RowMap, Array] = {}
            for form in runs.segment.sizes:
                rows = per_step
                if self._intake.has_final_row[form.name]:
                    rows = per_observation
                if rows not in filled:
                    filled[rows] = np.bincount(runs.owners, rows.counts(runs), len(ended.steps))
                if filled[rows].any():
                    column = found.setdefault(form.name, _Found(rows))
                    column.parts.append((form, runs))
                    column.counts[form] = column.counts.get(form, 0) + filled[rows]
        for name, column in found.items():
            is_camera = any(form.codec for form in column.counts)
            if column.rows is per_observation and (name.startswith("observation") or is_camera):
                _leave_out_withheld_rows(column, ended.steps)
        return found

    def _table(self, labels: pa.Table, found: dict[str, _Found]) -> EpisodeTable:
        names = tuple(sorted((name for name in self._intake.has_final_row if name in found), key=_rank))
        left_out = self._rules.bad_names(names)
        is_small = len(labels) > 1 or labels["num_steps"][0].as_py() * self._row_bytes <= TABLE_BYTES
        columns: dict[str, TableColumn] = {}
        for name in names:
            if name not in left_out:
                gathered = self._gathered(name, found[name])
                columns[name] = gathered.for_table(self._intake.storage, self._rules.fps, is_small=is_small)
        table = EpisodeTable(labels, columns, {name: found[name].rows.lengths for name in columns})
        return _with_missions(table)

    def _gathered(self, name: str, column: _Found) -> GatheredColumn:
        types = [form.type for form in column.counts]
        # NumPy takes an empty list for numbers.
        kinds = sorted({kind_of(type.numpy_dtype) for type in types if 0 not in (type.shape or ())})
        if len(kinds) > 1:
            self._rules.refuse(name, f"holds both {kinds[0]} and {kinds[1]}")
        if kinds:
            forms = [form for form in column.counts if _fits(form.type, kinds[0])]
            column.counts = {form: column.counts[form] for form in forms}
            types = [form.type for form in forms if kind_of(form.type.numpy_dtype) == kinds[0]]
        shapes = {form.type.shape for form in column.counts}
        shape = None
        if len(shapes) == 1:
            shape = shapes.pop()
        type = common_type([ColumnType(each.dtype, shape) for each in types]) or ColumnType(types[0].dtype, shape)
        self._rules.check_shape(name, type)
        parts = [(form, runs) for form, runs in column.parts if form in column.counts]
        return GatheredColumn(parts, type, column.rows, gaps=bool(column.has_gaps.any()))


def _fits(type: ColumnType, kind: str) -> bool:
    return kind_of(type.numpy_dtype) == kind or 0 in (type.shape or ())


def _rank(name: str) -> tuple[int, bool]:
    root = name.partition("/")[0]
    return (*_ORDER, root).index(root), name.startswith("info/policy/")


def _leave_out_withheld_rows(column: _Found, steps: Array) -> None:
    """An observation or a picture that only the last moment lacks has a row less, rather than a gap."""
    is_withheld = steps == sum(column.counts.values())
    if is_withheld.any():
        for _, runs in column.parts:
            is_withheld[runs.owners[runs.first_rows + runs.counts > steps[runs.owners]]] = False
        column.rows = RowMap(column.rows.lengths - is_withheld)


def _alike(found: dict[str, _Found], episodes: int) -> list[Array]:
    """The places of the episodes that agree on which columns they have, of which types, and with gaps or without."""
    traits = [column.has_gaps for column in found.values()]
    traits += [counts > 0 for column in found.values() for counts in column.counts.values()]
    differing = [trait for trait in traits if trait.any() and not trait.all()]
    if not differing:
        return [np.arange(episodes)]
    _, kinds = np.unique(np.packbits(differing, axis=0).T, axis=0, return_inverse=True)
    return [places for _, places in groups(kinds.reshape(-1))]


def _with_missions(table: EpisodeTable) -> EpisodeTable:
    """An episode without an instruction takes its first `mission` observation."""
    name = "observation/mission"
    missions = table.arrays.get(name)
    if missions is None or ColumnType.of(missions.dtype, missions.shape[1:]) != ColumnType(TEXT, ()):
        return table
    instructions = pc.coalesce(
        table.labels["instruction"], pa.array(missions[table.starts[name]].tolist(), pa.string())
    )
    labels = table.labels.set_column(LABELS.get_field_index("instruction"), "instruction", instructions)
    return EpisodeTable(labels, table.columns, table.lengths)
