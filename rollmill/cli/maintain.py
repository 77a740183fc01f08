"""Commands that edit a corpus."""

from collections.abc import Iterator
from typing import Annotated

from typer import Option

import rollmill

from ..operators.units import counted
from . import options as opt
from .app import Report, command


def render_delete(report: Report) -> Iterator[str]:
    episodes = counted(report["deleted"], "episode")
    if report["dry_run"]:
        yield f"Would delete {episodes} of {report['episodes']:,}."
        return
    pairs = f" and {counted(report['pairs_dropped'], 'preference pair')}" if report["pairs_dropped"] else ""
    yield f"Deleted {episodes}{pairs}. Version {report['version']} has {report['episodes']:,}."


@command(render_delete, 'delete my-corpus --where "num_steps < 10"')
def delete(
    corpus: opt.Corpus,
    where: Annotated[str, Option(metavar="SQL", help="A condition on the index columns.")],
    dry_run: opt.DryRun = False,
    storage_option: opt.StorageOption = None,
) -> Report:
    """Delete episodes. Earlier snapshots keep them, and no job adds them again."""
    return rollmill.delete(corpus, where, dry_run=dry_run, storage_options=opt.key_values(storage_option))
