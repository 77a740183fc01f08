"""Statistics of columns, summarised piece by piece and merged."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ..operators.corpus.reading.numbering import Numbering
from ..operators.corpus.reading.placements import Placements
from ..operators.corpus.reading.selection import Selection
from ..operators.model.schema import ColumnType
from ..operators.pieces import cut
from ..operators.query.conditions import select
from ..operators.training.statistics import QUANTILES, Statistics, Summary, check_quantiles, numeric_types, summarise
from .options.looking import StatsOptions
from .reports.looking import StatsReport
from .runtime import RunOptions, Runtime, status_of
from .runtime.job import job

_PIECE_BYTES = 256 * 2**20  # Decoded. Pieces do not depend on the workers, so neither do the results.
_PIECE_EPISODES = 2**16
_BYTES_PER_SECOND = 150e6
_SECONDS_WORTH_PROGRESS = 3


@job(StatsOptions)
def stats(options: StatsOptions) -> StatsReport:
    """Count, min, max, mean, std and quantiles of some columns; by default, of all that the episodes share."""
    selection = select(Selection.open(options.url, options=options.storage_options), options.where)
    placements = Placements.with_steps(selection)
    columns, quantiles = options.columns, options.quantiles
    if columns is None:
        columns = list(filter(placements.shared_type, placements.numeric()))
    if quantiles is None:
        quantiles = QUANTILES
    types = numeric_types(placements, columns)
    left_out = {
        name: f"it is {placements.shared_type(name) or placements.difference(name)}"
        for name in placements.matching(options.columns)
        if name not in types
    }
    with Runtime("stats", options) as runtime:
        found, covered = _run(runtime, placements, types, quantiles)
        report: StatsReport = {
            "status": status_of(remaining=len(placements) - covered),
            "version": selection.index.snapshot.version,
            "episodes": covered,
            "steps": Numbering(placements.selection.take(slice(0, covered))).steps,
            "columns": {name: statistics.to_plain() for name, statistics in found.items()},
            "left_out": left_out,
            **runtime.usage(),
        }
        return runtime.finish(report)


def statistics_of(
    placements: Placements, options: RunOptions, types: Mapping[str, ColumnType], quantiles: Sequence[float]
) -> dict[str, Statistics]:
    is_slow = _seconds(placements, types) > _SECONDS_WORTH_PROGRESS
    with Runtime("stats", replace(options, progress=bool(is_slow))) as runtime:
        found, _ = _run(runtime, placements, types, quantiles)
        runtime.finish({})
    return found


def _run(
    runtime: Runtime, placements: Placements, types: Mapping[str, ColumnType], quantiles: Sequence[float]
) -> tuple[dict[str, Statistics], int]:
    """The statistics by column, and how many episodes, from the first on, they cover."""
    fractions = check_quantiles(quantiles)
    if not types:
        return {}, len(placements)
    pieces = list(_pieces(placements.selection, _step_bytes(types)))
    totals = {name: Summary(type) for name, type in types.items()}
    covered = 0

    def receive(piece: range, summaries: dict[str, Summary]) -> int:
        nonlocal covered
        covered = piece.stop
        for name, summary in summaries.items():
            totals[name].merge(summary)
        return len(piece)

    seconds = _seconds(placements, types)
    runtime.require(reads=[placements.store.root])
    selection = placements.selection
    if runtime.uses_ray(seconds):
        selection = selection.unloaded()
    work = partial(_summarise, selection, types)
    # In order, as sums and sketches depend on it in their last digits.
    runtime.run(work, pieces, receive, total=len(placements), seconds=seconds, ordered=True)
    return {name: summary.result(fractions) for name, summary in totals.items()}, covered


def _step_bytes(types: Mapping[str, ColumnType]) -> float:
    """Decoded."""
    return float(sum(type.row_bytes for type in types.values()))


def _seconds(placements: Placements, types: Mapping[str, ColumnType]) -> float:
    return Numbering(placements.given).steps * _step_bytes(types) / _BYTES_PER_SECOND


def _pieces(selection: Selection, step_bytes: float) -> Iterator[range]:
    """A worker holds the place of each episode of its piece, so short episodes are limited by their number."""
    for first in range(0, len(selection), _PIECE_EPISODES):
        steps = selection.take(slice(first, first + _PIECE_EPISODES)).column("num_steps")
        for run in cut(steps * step_bytes, _PIECE_BYTES, early=True):
            yield range(first + run.start, first + run.stop)


def _summarise(selection: Selection, types: Mapping[str, ColumnType], piece: range) -> dict[str, Summary]:
    return summarise(types, selection.take(slice(piece.start, piece.stop)))
