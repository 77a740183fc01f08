"""The `lint` command."""

from collections.abc import Iterator
from typing import Annotated

from typer import Option

import rollmill

from ..operators.units import counted
from . import options as opt
from .app import Report, command

_LISTED = 10


def render(report: Report) -> Iterator[str]:
    for rule, count in report["counts"].items():
        yield f"{rule}: {counted(count, 'finding')}"
        for finding in [finding for finding in report["findings"] if finding["rule"] == rule][:_LISTED]:
            yield f"  {finding['episode'] or 'dataset ' + finding['dataset']}: {finding['message']}"
        if count > _LISTED:
            yield f"  and {count - _LISTED:,} more"
        yield ""
    verdict = counted(len(report["findings"]), "finding") if report["findings"] else "no findings"
    flagged = f", naming {counted(report['flagged'], 'episode')}" if report["flagged"] else ""
    yield f"Scanned {counted(report['episodes'], 'episode')} of version {report['version']}: {verdict}{flagged}."
    if report["remaining"]:
        yield f"Stopped early, with {counted(report['remaining'], 'episode')} left."
    if report["findings"]:
        yield "A report saved with --output FILE can be passed to `view` and `delete` as --findings FILE."


def _rule_names(incomplete: str) -> list[str]:
    from ..operators.lint.finding import RULES

    return [rule for rule in RULES if rule.startswith(incomplete)]


@command(render, "lint my-corpus --skip state-jump --output findings.json")
def lint(
    corpus: opt.Snapshot,
    where: opt.Where = None,
    rule: Annotated[
        list[str] | None, Option(metavar="NAME", help="Apply only this rule.", autocompletion=_rule_names)
    ] = None,
    skip: Annotated[
        list[str] | None, Option(metavar="NAME", help="Leave this rule out.", autocompletion=_rule_names)
    ] = None,
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="Save the report as JSON.")] = None,
    storage_option: opt.StorageOption = None,
    time_limit: opt.TimeLimit = None,
    address: opt.Address = None,
    workers: opt.Workers = None,
) -> Report:
    """Find what would ruin training, and name the episodes and steps. Exits 1 on a finding.

    The rules are non-finite, action-range, constant-column, duplicate-column, frozen-camera, black-camera,
    duplicate-episode, timestamp-gap, extreme-length, state-jump and early-end-flag.
    """
    return rollmill.lint(
        corpus,
        where=where,
        rules=rule,
        skip=skip,
        output=output,
        storage_options=opt.key_values(storage_option),
        time_limit=time_limit,
        address=address,
        workers=workers,
    )
