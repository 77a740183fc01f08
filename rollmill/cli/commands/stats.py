"""The `stats` command."""

from collections.abc import Iterator
from typing import Any

from ...operators.units import counted
from ...pipelines.options.looking import StatsOptions
from .declaration import Report, add_command
from .output import table

_ELEMENTS_SHOWN = 32


def _elements(nested: Any, index: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(nested, list):
        for number, item in enumerate(nested):
            yield from _elements(item, (*index, number))
    else:
        yield index, nested


def _rows(name: str, column: Report) -> Iterator[list[Any]]:
    figures = [column[key] for key in ("min", "max", "mean", "std")] + list(column["quantiles"].values())
    elements = list(zip(_elements(column["missing"]), *map(_elements, figures), strict=True))
    for (index, missing), *values in elements[:_ELEMENTS_SHOWN]:
        yield [f"{name}{list(index) or ''}", column["count"], missing, *(f"{value:.5g}" for _, value in values)]
    if more := len(elements[_ELEMENTS_SHOWN:]):
        yield [f"and {more:,} more, in --json", *[""] * (len(figures) + 2)]


def render_stats(report: Report) -> Iterator[str]:
    columns = report["columns"]
    yield f"{counted(report['episodes'], 'episode')}, {counted(report['steps'], 'step')}, version {report['version']}"
    if columns:
        quantiles = (f"{100 * float(fraction):g}%" for fraction in next(iter(columns.values()))["quantiles"])
        header = ("column", "rows", "missing", "min", "max", "mean", "std", *quantiles)
        yield from table(header, (row for name, column in columns.items() for row in _rows(name, column)))
        error = max(column["quantile_error"] for column in columns.values())
        yield (
            f"Quantiles are within {100 * error:.2g} percentage points of their rank."
            if error
            else "Quantiles are exact."
        )
    for name, why in report["left_out"].items():
        yield f"Left out {name}: {why}."
    if report["status"] == "stopped":
        yield "Stopped at the time limit, so these figures cover only the first episodes."


add_command("stats", StatsOptions, render_stats, 'stats my-corpus --column action --where "success"')
