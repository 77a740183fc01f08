"""Commands that look at a corpus or check it: `info`, `log`, `diff`, `verify`, `lint` and `doctor`."""

from collections.abc import Iterator, Mapping

from ...operators.units import counted, format_size
from ...pipelines.options.checking import DiffOptions, DoctorOptions, LintOptions, VerifyOptions
from ...pipelines.options.looking import InfoOptions
from ...pipelines.options.maintaining import LogOptions
from ...pipelines.reports.checking import ComparedSources, DiffReport, DoctorReport, LintReport, Repaired, VerifyReport
from ...pipelines.reports.looking import DatasetInfo, InfoReport, Totals
from ...pipelines.reports.maintaining import LoggedCommit, LogReport
from .declaration import add_command
from .output import table
from .phrases import MOST_LISTED, nonzero_counts, type_text


def _totals(totals: Totals) -> str:
    return (
        f"{counted(totals['episodes'], 'episode')}, {counted(totals['steps'], 'step')}, "
        f"{counted(totals['shards'], 'shard')}, {format_size(totals['bytes'])}"
    )


def _listed(values: Mapping[str, object]) -> str:
    parts = []
    for name, value in values.items():
        text = " ".join(value) if isinstance(value, list) else value
        parts.append(f"{name.replace('_', ' ')} {text}")
    return ", ".join(parts)


def _unfinished(episodes: int) -> str:
    return f"An overwrite has yet to replace {counted(episodes, 'episode')}. Run that convert again."


def render_info(report: InfoReport) -> Iterator[str]:
    heading = f"{report['corpus']}@{report['version']}: {_totals(report)}"
    if report["pairs"]:
        heading += f", {counted(report['pairs'], 'preference pair')}"
    yield heading
    if report["layout"]:
        yield f"layout: {_listed(report['layout'])}"
    if report["capacity"]:
        yield f"capacity: {_listed(report['capacity'])}"
    for dataset in report["datasets"]:
        yield ""
        yield from _render_dataset(dataset)


def _render_dataset(dataset: DatasetInfo) -> Iterator[str]:
    heading = f"{dataset['name']}: {_totals(dataset)}"
    if dataset["not_live"]:
        others = ", ".join(f"{count:,} {state}" for state, count in dataset["not_live"].items())
        heading += f" (and {others})"
    yield heading
    if dataset["outdated"]:
        yield f"  {_unfinished(dataset['outdated'])}"
    rows = (
        (column["name"], type_text(column["dtype"], column["shape"]), column["codec"], format_size(column["bytes"]))
        for column in dataset["columns"]
    )
    yield from table(("column", "type", "stored as", "size"), rows, "  ")


add_command("info", InfoOptions, render_info, "info s3://lab/corpus")


def _commit_row(commit: LoggedCommit) -> tuple[object, ...]:
    marks = " ".join(commit["tags"])
    if commit["expired"]:
        marks = "(expired)"
    return commit["version"], commit["time"], commit["operation"], commit["episodes"], marks, _listed(commit["summary"])


def render_log(report: LogReport) -> Iterator[str]:
    header = ("version", "time", "operation", "episodes", "tags", "changes")
    yield from table(header, map(_commit_row, report["commits"]))
    shown = {commit["version"] for commit in report["commits"]}
    others = [f"{tag} ({version})" for tag, version in report["tags"].items() if version not in shown]
    if others:
        yield f"other tags: {', '.join(others)}"
    earlier = report["version"] + 1 - len(report["commits"])
    if earlier:
        yield f"and {earlier:,} earlier; raise --limit to see them"


add_command("log", LogOptions, render_log, "log my-corpus --limit 10")


def render_diff(report: DiffReport) -> Iterator[str]:
    for episode in report["differences"]:
        yield f"{episode['id']}: {'; '.join(episode['differences'])}"
    if not report["same_order"]:
        yield "The episodes are in a different order."
    if not report["same_pairs"]:
        yield "The preference pairs differ."
    if report["equal"]:
        yield f"No differences in {counted(report['same'], 'episode')}."
    else:
        yield (
            f"{report['same']:,} same, {report['changed']:,} changed, {report['only_in_a']:,} only in the first, "
            f"{report['only_in_b']:,} only in the second."
        )


add_command("diff", DiffOptions, render_diff, "diff my-corpus@3 my-corpus")


def render_verify(report: VerifyReport) -> Iterator[str]:
    for problem in report["problems"]:
        if problem["episodes"]:
            yield f"{problem['message']} It affects {counted(problem['episodes'], 'episode')}."
        else:
            yield problem["message"]
    sources, repaired = report.get("sources"), report.get("repaired")
    if sources:
        yield from _render_sources(sources)
    yield from (f"{name}: {_unfinished(episodes)}" for name, episodes in report["outdated"].items())
    checked = f"{counted(report['episodes'], 'episode')} in {counted(report['shards'], 'shard')}"
    verdict = "no problems"
    if report["problems"]:
        verdict = counted(len(report["problems"]), "problem")
    yield f"Checked {checked} ({format_size(report['bytes'])}) of version {report['version']}: {verdict}."
    since = report.get("since")
    if since and since["version"] is not None:
        older = f"{since['sampled']:,} of {counted(since['sampled'] + since['skipped'], 'older shard')}"
        yield f"That is what came after version {since['version']}, and {older}."
    if repaired:
        if repaired["lost"] or not repaired["lost_columns"]:
            yield _repair_line(repaired)
        if repaired["lost_columns"]:
            episodes = counted(repaired["lost_columns"], "episode")
            yield f"Dropped damaged columns from {episodes}. Run the annotate that added them again, to restore them."
    if report["status"] == "stopped":
        yield "Stopped at the time limit, before the end."


def _repair_line(repaired: Repaired) -> str:
    lost = counted(repaired["lost"], "episode")
    if repaired["pairs_dropped"]:
        lost += f" and {counted(repaired['pairs_dropped'], 'preference pair')}"
    return (
        f"Dropped {lost} in version {repaired['version']}. "
        "Run the convert or collect that made them again, to restore them."
    )


def _render_sources(sources: ComparedSources) -> Iterator[str]:
    for dataset in sources["datasets"]:
        counts = {
            "differing": dataset["differing"],
            "edited since, and so not compared": dataset["edited"],
            "filtered or deleted": dataset["left_out"],
            "not converted": dataset["not_converted"],
        }
        compared = f"{dataset['name']}: {counted(dataset['compared'], 'episode')} compared with {dataset['source']}"
        yield "; ".join([compared, *nonzero_counts(counts)])
        for name, psnr in dataset["lowest_psnr"].items():
            yield f"  {name}: lossy, with {psnr:.1f} dB in its worst frame"
    yield from (f"{name}: not converted from a source, so not compared" for name in sources["without_source"])


add_command("verify", VerifyOptions, render_verify, "verify s3://lab/corpus")


def render_lint(report: LintReport) -> Iterator[str]:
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


add_command("lint", LintOptions, render_lint, "lint my-corpus --skip state-jump --output findings.json")


def render_doctor(report: DoctorReport) -> Iterator[str]:
    """Beyond the first few machines, only what is wrong."""
    warnings = 0
    for number, machine in enumerate(report["machines"]):
        warnings += sum(check["outcome"] == "warning" for check in machine["checks"])
        shown = [check for check in machine["checks"] if number < MOST_LISTED or check["outcome"] != "ok"]
        if shown:
            yield f"{machine['role']} {machine['name']}"
        for check in shown:
            yield f"  {check['outcome']:<7}  {check['check']:<16}  {check['message']}"
    found = f"{counted(report['faults'], 'fault')}, {counted(warnings, 'warning')}"
    yield f"Checked {counted(len(report['machines']), 'machine')}: {found}."


add_command("doctor", DoctorOptions, render_doctor, "doctor s3://lab/corpus --address ray-head:6379")
