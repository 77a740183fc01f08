"""The report of `report` as a table, for a terminal or as Markdown."""

from collections.abc import Mapping
from typing import Any

from ...operators import markdown
from ...operators.strict_json import to_strict_json
from .looking import EvaluationReport


def cells_of(report: EvaluationReport) -> tuple[list[str], list[list[str]]]:
    """The header and the rows. Several groups are followed by their total."""
    by = report["by"]
    rows = [[*(_label(row[name]) for name in by), *_figures(row)] for row in report["rows"]]
    if len(rows) > 1:
        rows.append(["(all)", *[""] * (len(by) - 1), *_figures(report["total"])])
    return [*by, "episodes", "successes", "success", "95% interval", "return", "95% interval"], rows


def markdown_of(report: EvaluationReport) -> str:
    blocks = ["\n".join(markdown.table(*cells_of(report))), *report["warnings"]]
    return "\n\n".join(blocks) + "\n"


def _label(value: object) -> str:
    if value is None:
        return "(none)"
    if isinstance(value, str):
        return value
    return to_strict_json(value)


def _figures(scores: Mapping[str, Any]) -> list[str]:
    success, earned = ["", "", ""], ["", ""]
    if scores["labelled"]:
        success = [
            f"{scores['successes']:,}/{scores['labelled']:,}",
            f"{scores['success_rate']:.1%}",
            "{:.1%} to {:.1%}".format(*scores["success_interval"]),
        ]
    if scores["mean_return"] is not None:
        earned[0] = f"{scores['mean_return']:,.5g}"
    if scores["return_interval"]:
        earned[1] = "{:,.5g} to {:,.5g}".format(*scores["return_interval"])
    return [f"{scores['episodes']:,}", *success, *earned]
