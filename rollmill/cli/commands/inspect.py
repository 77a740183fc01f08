"""Commands that look at a corpus: `info`, `log`, `diff` and `verify`."""

from collections.abc import Iterator

from ...operators.units import counted, format_size
from ...pipelines.options.checking import DiffOptions, VerifyOptions
from ...pipelines.options.looking import InfoOptions
from ...pipelines.options.maintaining import LogOptions
from .declaration import Report, add_command
from .output import table, type_text


def _totals(counts: Report) -> str:
    numbers = (counted(counts[f"{noun}s"], noun) for noun in ("episode", "step", "shard"))
    return f"{', '.join(numbers)}, {format_size(counts['bytes'])}"


def _listed(values: Report) -> str:
    texts = {name: " ".join(value) if isinstance(value, list) else value for name, value in values.items()}
    return ", ".join(f"{name.replace('_', ' ')} {text}" for name, text in texts.items())


def _unfinished(episodes: int) -> str:
    return f"An overwrite has yet to replace {counted(episodes, 'episode')}. Run that convert again."


def render_info(report: Report) -> Iterator[str]:
    pairs = f", {counted(report['pairs'], 'preference pair')}" if report["pairs"] else ""
    yield f"{report['corpus']}@{report['version']}: {_totals(report)}{pairs}"
    for title in ("layout", "capacity"):
        if report[title]:
            yield f"{title}: {_listed(report[title])}"
    for dataset in report["datasets"]:
        others = ", ".join(f"{count:,} {state}" for state, count in dataset["not_live"].items())
        yield ""
        yield f"{dataset['name']}: {_totals(dataset)}{f' (and {others})' if others else ''}"
        if dataset["outdated"]:
            yield f"  {_unfinished(dataset['outdated'])}"
        rows = ((c["name"], type_text(c), c["codec"], format_size(c["bytes"])) for c in dataset["columns"])
        yield from table(("column", "type", "stored as", "size"), rows, "  ")


add_command("info", InfoOptions, render_info, "info s3://lab/corpus")


def render_log(report: Report) -> Iterator[str]:
    def marks(commit: Report) -> str:
        return "(expired)" if commit["expired"] else " ".join(commit["tags"])

    rows = (
        (c["version"], c["time"], c["operation"], c["episodes"], marks(c), _listed(c["summary"]))
        for c in report["commits"]
    )
    yield from table(("version", "time", "operation", "episodes", "tags", "changes"), rows)
    shown = {commit["version"] for commit in report["commits"]}
    if others := [f"{tag} ({version})" for tag, version in report["tags"].items() if version not in shown]:
        yield f"other tags: {', '.join(others)}"
    if earlier := report["version"] + 1 - len(report["commits"]):
        yield f"and {earlier:,} earlier; raise --limit to see them"


add_command("log", LogOptions, render_log, "log my-corpus --limit 10")


def render_diff(report: Report) -> Iterator[str]:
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


def render_verify(report: Report) -> Iterator[str]:
    for problem in report["problems"]:
        yield problem["message"] + (
            f" It affects {counted(problem['episodes'], 'episode')}." * bool(problem["episodes"])
        )
    yield from _render_sources(report["sources"]) if report.get("sources") else ()
    yield from (f"{name}: {_unfinished(episodes)}" for name, episodes in report["outdated"].items())
    checked = f"{counted(report['episodes'], 'episode')} in {counted(report['shards'], 'shard')}"
    verdict = counted(len(report["problems"]), "problem") if report["problems"] else "no problems"
    yield f"Checked {checked} ({format_size(report['bytes'])}) of version {report['version']}: {verdict}."
    if repaired := report.get("repaired"):
        pairs = f" and {counted(repaired['pairs_dropped'], 'preference pair')}" if repaired["pairs_dropped"] else ""
        yield (
            f"Dropped {counted(repaired['lost'], 'episode')}{pairs} in version {repaired['version']}. "
            "Run the convert or collect that made them again, to restore them."
        )
    if report["status"] == "stopped":
        yield "Stopped at the time limit, before the end."


def _render_sources(sources: Report) -> Iterator[str]:
    notes = {
        "differing": "differing",
        "edited": "edited since, and so not compared",
        "left_out": "filtered or deleted",
        "not_converted": "not converted",
    }
    for dataset in sources["datasets"]:
        others = "".join(f"; {dataset[name]:,} {text}" for name, text in notes.items() if dataset[name])
        yield f"{dataset['name']}: {counted(dataset['compared'], 'episode')} compared with {dataset['source']}{others}"
        for name, psnr in dataset["lowest_psnr"].items():
            yield f"  {name}: lossy, with {psnr:.1f} dB in its worst frame"
    yield from (f"{name}: not converted from a source, so not compared" for name in sources["without_source"])


add_command("verify", VerifyOptions, render_verify, "verify s3://lab/corpus")
