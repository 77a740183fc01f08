"""The `lint` command."""

from collections.abc import Iterator

from ...operators.units import counted
from ...pipelines.options.checking import LintOptions
from ...pipelines.reports.checking import LintReport
from .declaration import add_command
from .phrases import MOST_LISTED


def render(report: LintReport) -> Iterator[str]:
    for rule, count in report["counts"].items():
        yield f"{rule}: {counted(count, 'finding')}"
        for finding in [finding for finding in report["findings"] if finding["rule"] == rule][:MOST_LISTED]:
            yield f"  {finding['episode'] or 'dataset ' + finding['dataset']}: {finding['message']}"
        if count > MOST_LISTED:
            yield f"  and {count - MOST_LISTED:,} more"
        yield ""
    verdict = "no findings"
    if report["findings"]:
        verdict = counted(len(report["findings"]), "finding")
    if report["flagged"]:
        verdict += f", naming {counted(report['flagged'], 'episode')}"
    yield f"Scanned {counted(report['episodes'], 'episode')} of version {report['version']}: {verdict}."
    if report["remaining"]:
        yield f"Stopped early, with {counted(report['remaining'], 'episode')} left."
    if report["findings"]:
        yield "A report saved with --output FILE can be passed to `view` and `delete` as --findings FILE."


add_command("lint", LintOptions, render, "lint my-corpus --skip state-jump --output findings.json")
