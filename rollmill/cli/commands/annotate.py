"""The `annotate` command."""

from collections.abc import Iterator

from ...operators.units import counted, format_size
from ...pipelines.options.annotating import AnnotateOptions
from ...pipelines.reports.annotating import AnnotateReport
from .declaration import add_command
from .phrases import STOPPED


def render(report: AnnotateReport) -> Iterator[str]:
    if report["dry_run"]:
        yield f"Would annotate {counted(report['remaining'], 'episode')} as {report['name']!r}. Nothing changed."
    else:
        yield f"Annotated {counted(report['annotated'], 'episode')} as {report['name']!r}."
    if report["columns"]:
        yield f"  columns: {', '.join(report['columns'])} ({format_size(report['bytes_written'])})"
    if report["already_done"]:
        yield f"  {report['already_done']:,} done before. Another --version does those again."
    if report["skipped"]:
        yield f"  {report['skipped']:,} skipped for lack of a column that it reads. --where leaves those out."
    if report["gone"]:
        yield f"  {report['gone']:,} left the corpus meanwhile."
    if report["remaining"] and not report["dry_run"] and report["status"] in ("stopped", "partial"):
        yield STOPPED


add_command("annotate", AnnotateOptions, render, "annotate my-corpus my_model:Embedder --name embedding")
