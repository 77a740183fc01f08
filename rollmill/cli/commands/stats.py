"""The `stats` command."""

from collections.abc import Iterator

from ...operators.records import ColumnFigures, Figures
from ...operators.units import counted
from ...pipelines.options.looking import StatsOptions
from ...pipelines.reports.looking import StatsReport
from .declaration import add_command
from .output import table

_ELEMENTS_SHOWN = 32


def _elements(nested: Figures, index: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], float]]:
    """Each number, with its place in the row."""
    if isinstance(nested, list):
        for number, item in enumerate(nested):
            yield from _elements(item, (*index, number))
    else:
        yield index, nested


def _rows(name: str, column: ColumnFigures) -> Iterator[list[object]]:
    figures = [column["min"], column["max"], column["mean"], column["std"], *column["quantiles"].values()]
    elements = list(zip(_elements(column["missing"]), *map(_elements, figures), strict=True))
    for (index, missing), *values in elements[:_ELEMENTS_SHOWN]:
        yield [f"{name}{list(index) or ''}", column["count"], missing, *(f"{value:.5g}" for _, value in values)]
    more = len(elements) - _ELEMENTS_SHOWN
    if more > 0:
        yield [f"and {more:,} more, in --json", *[""] * (len(figures) + 2)]


def render_stats(report: StatsReport) -> Iterator[str]:
    columns = report["columns"]
    yield f"{counted(report['episodes'], 'episode')}, {counted(report['steps'], 'step')}, version {report['version']}"
    if columns:
        quantiles = (f"{100 * float(fraction):g}%" for fraction in next(iter(columns.values()))["quantiles"])
        header = ("column", "rows", "missing", "min", "max", "mean", "std", *quantiles)
        yield from table(header, (row for name, column in columns.items() for row in _rows(name, column)))
        error = max(column["quantile_error"] for column in columns.values())
        if error:
            yield f"Quantiles are within {100 * error:.2g} percentage points of their rank."
        else:
            yield "Quantiles are exact."
    for name, why in report["left_out"].items():
        yield f"Left out {name}: {why}."
    if report["status"] == "stopped":
        yield "Stopped at the time limit, so these figures cover only the first episodes."


add_command("stats", StatsOptions, render_stats, 'stats my-corpus --column action --where "success"')
