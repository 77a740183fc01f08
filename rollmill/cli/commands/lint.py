"""The `lint` command."""

from collections.abc import Iterator

from ...operators.units import counted
from ...pipelines.options.checking import LintOptions
from .declaration import Report, add_command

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


add_command("lint", LintOptions, render, "lint my-corpus --skip state-jump --output findings.json")
