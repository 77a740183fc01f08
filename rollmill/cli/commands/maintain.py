"""Commands that edit a corpus."""

from collections.abc import Iterator

from ...operators.units import counted, format_size
from ...pipelines.options.annotating import AnnotateOptions, DropOptions
from ...pipelines.options.editing import (
    AmendOptions,
    CapacityOptions,
    CutOptions,
    DeleteOptions,
    RelabelOptions,
    RemoveOptions,
    RenameOptions,
    TrimOptions,
)
from ...pipelines.reports.annotating import AnnotateReport
from ...pipelines.reports.editing import EditReport, RelabelReport, TrimReport
from .declaration import add_command
from .phrases import MOST_LISTED, STOPPED


def render(report: EditReport) -> Iterator[str]:
    effects = [
        (report.get("relabelled"), "Would relabel", "Relabelled", "episode"),
        (report.get("trimmed"), "Would trim", "Trimmed", "episode"),
        (report.get("split"), "Would split", "Split", "episode"),
        (report.get("steps_removed"), "Would remove", "Removed", "step"),
        (report["deleted"], "Would delete", "Deleted", "episode"),
        (report.get("pieces"), "Would keep", "Kept", "piece"),
        (report.get("removed"), "Would remove", "Removed", "episode"),
        (report.get("columns_dropped"), "Would drop", "Dropped", "column"),
        (report["evicted"], "Would evict", "Evicted", "episode"),
        (report["pairs_dropped"], "Would drop", "Dropped", "preference pair"),
    ]
    sentences = []
    for count, would, did, noun in effects:
        if count and report["dry_run"]:
            sentences.append(f"{would} {counted(count, noun)}.")
        elif count:
            sentences.append(f"{did} {counted(count, noun)}.")
    if not report["changed"]:
        sentences.append("Nothing to change.")
    elif report["dry_run"]:
        sentences.append("Nothing changed.")
    yield " ".join([*sentences, f"Version {report['version']} has {counted(report['episodes'], 'episode')}."])


def render_relabel(report: RelabelReport) -> Iterator[str]:
    yield from render(report)
    if report.get("ignored_columns"):
        yield f"These columns cannot be set, and were ignored: {', '.join(report['ignored_columns'])}."
    if report.get("missing"):
        listed = ", ".join(map(repr, report["missing_ids"][:MOST_LISTED]))
        yield f"Skipped {counted(report['missing'], 'id')} that the corpus lacks: {listed}."


def render_trim(report: TrimReport) -> Iterator[str]:
    for each in report["trims"][:MOST_LISTED]:
        edges = [0, *(edge for span in each["kept"] for edge in span), each["steps"]]
        gone = [f"{start}:{stop}" for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]
        if len(gone) > MOST_LISTED:
            gone[MOST_LISTED - 1 : -1] = ["…"]
        yield f"{each['id']}: of {counted(each['steps'], 'step')}, without {', '.join(gone)}"
    others = report.get("trimmed", 0) + report.get("split", 0) - MOST_LISTED
    if others > 0:
        yield f"And {counted(others, 'other')}. --json lists the first 100."
    if report["all_idle"]:
        episodes = counted(report["all_idle"], "episode")
        yield f"Left alone, since no step would stay: {episodes}, such as {report['all_idle_ids'][0]}."
    yield from render(report)


def render_annotate(report: AnnotateReport) -> Iterator[str]:
    if report["dry_run"]:
        yield f"Would annotate {counted(report['remaining'], 'episode')} as {report['name']!r}. Nothing changed."
    else:
        yield f"Annotated {counted(report['annotated'], 'episode')} as {report['name']!r}."
    if report["columns"]:
        yield f"  columns: {', '.join(report['columns'])} ({format_size(report['bytes_written'])})"
    if report["already_done"]:
        yield f"  {report['already_done']:,} done before. Another --version does those again."
    if report["stale"]:
        yield f"  {report['stale']:,} of those had their steps edited since, so their columns may be out of date."
    if report["skipped"]:
        yield f"  {report['skipped']:,} skipped for lack of a column that it reads. --where leaves those out."
    if report["gone"]:
        yield f"  {report['gone']:,} left the corpus meanwhile."
    if report["remaining"] and not report["dry_run"] and report["status"] in ("stopped", "partial"):
        yield STOPPED


add_command("delete", DeleteOptions, render, 'delete my-corpus --where "num_steps < 10"')
add_command(
    "relabel",
    RelabelOptions,
    render_relabel,
    'relabel my-corpus --id lift/demo_3 --instruction "lift the cube" --metadata operator=2',
)
add_command("trim", TrimOptions, render_trim, "trim my-corpus --idle --dry-run")
add_command("amend", AmendOptions, render, "amend my-corpus lift --metadata fps=30")
add_command("annotate", AnnotateOptions, render_annotate, "annotate my-corpus my_model:Embedder --name embedding")
add_command("drop", DropOptions, render, 'drop my-corpus lift value "embedding/*"')
add_command("rename", RenameOptions, render, "rename my-corpus low_dim lift")
add_command("remove", RemoveOptions, render, "remove my-corpus CartPole-v1")
add_command("cut", CutOptions, render, "cut my-corpus --start 1200 --stop 1250")
add_command("capacity", CapacityOptions, render, "capacity my-corpus --steps 1000000")
