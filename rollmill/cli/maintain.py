"""Commands that edit a corpus."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import rollmill

from ..operators.errors import UsageError
from ..operators.units import counted
from . import options as opt
from .app import Report, command

if TYPE_CHECKING:
    from ..pipelines.edit import Edit

Where = Annotated[str | None, Option(metavar="SQL", help="The episodes that meet this condition on the index columns.")]
Ids = Annotated[list[str] | None, Option("--id", metavar="ID", help="An episode, as DATASET/KEY. Repeat it for more.")]
Dataset = Annotated[str, Argument(metavar="DATASET", help="A dataset's name.", show_default=False)]

_EFFECTS = {
    "relabelled": ("relabel", "Relabelled", "episode"),
    "steps_removed": ("remove", "Removed", "step"),
    "deleted": ("delete", "Deleted", "episode"),
    "pieces": ("keep", "Kept", "piece"),
    "removed": ("remove", "Removed", "episode"),
    "evicted": ("evict", "Evicted", "episode"),
    "pairs_dropped": ("drop", "Dropped", "preference pair"),
}


def render(report: Report) -> Iterator[str]:
    sentences = [
        f"{f'Would {verb}' if report['dry_run'] else done} {counted(report[name], noun)}."
        for name, (verb, done, noun) in _EFFECTS.items()
        if report.get(name)
    ]
    if not report["changed"]:
        sentences.append("Nothing to change.")
    elif report["dry_run"]:
        sentences.append("Nothing changed.")
    yield " ".join([*sentences, f"Version {report['version']} has {counted(report['episodes'], 'episode')}."])


def _edit(corpus: str, dry_run: bool, storage_option: list[str] | None, change: Callable[[Edit], object]) -> Report:
    edit = rollmill.edit(corpus, dry_run=dry_run, storage_options=opt.key_values(storage_option))
    change(edit)
    return edit.commit()


def _check_one_choice(ids: list[str] | None, where: str | None) -> None:
    if (not ids) == (where is None):
        raise UsageError("Expected either --where SQL or --id ID, to say which episodes.")


@command(render, 'delete my-corpus --where "num_steps < 10"')
def delete(
    corpus: opt.Corpus,
    where: Where = None,
    ids: Ids = None,
    findings: Annotated[
        str | None, Option(metavar="FILE", help="The episodes named in a report saved by lint --output.")
    ] = None,
    dry_run: opt.DryRun = False,
    storage_option: opt.StorageOption = None,
) -> Report:
    """Delete episodes. Earlier snapshots keep them, and no job adds them again."""
    if findings is None:
        _check_one_choice(ids, where)
    options = opt.key_values(storage_option)
    return rollmill.delete(corpus, where, ids=ids or None, findings=findings, dry_run=dry_run, storage_options=options)


@command(render, 'relabel my-corpus --id lift/demo_3 --instruction "lift the cube" --metadata operator=2')
def relabel(
    corpus: opt.Corpus,
    where: Where = None,
    ids: Ids = None,
    instruction: Annotated[str | None, Option(metavar="TEXT", help="The new instruction.")] = None,
    success: Annotated[bool | None, Option("--success/--failure", help="The new success label.")] = None,
    metadata: Annotated[list[str] | None, Option(metavar="K=V", help="A value to set; null removes the key.")] = None,
    dry_run: opt.DryRun = False,
    storage_option: opt.StorageOption = None,
) -> Report:
    """Change the instruction, success label or metadata of episodes, without rewriting shards."""
    _check_one_choice(ids, where)
    given = {"instruction": instruction, "success": success, "metadata": opt.key_values(metadata)}
    labels: Report = {name: value for name, value in given.items() if value is not None}
    return _edit(corpus, dry_run, storage_option, lambda edit: edit.relabel(ids or None, where=where, **labels))


@command(render, "rename my-corpus low_dim lift")
def rename(
    corpus: opt.Corpus,
    dataset: Dataset,
    name: Annotated[str, Argument(metavar="NAME", help="Its new name.", show_default=False)],
    dry_run: opt.DryRun = False,
    storage_option: opt.StorageOption = None,
) -> Report:
    """Rename a dataset."""
    return _edit(corpus, dry_run, storage_option, lambda edit: edit.rename_dataset(dataset, name))


@command(render, "remove my-corpus CartPole-v1")
def remove(
    corpus: opt.Corpus, dataset: Dataset, dry_run: opt.DryRun = False, storage_option: opt.StorageOption = None
) -> Report:
    """Remove a dataset and forget it, so that a job can make it afresh. Earlier snapshots keep it."""
    return _edit(corpus, dry_run, storage_option, lambda edit: edit.remove_dataset(dataset))


@command(render, "cut my-corpus --start 1200 --stop 1250")
def cut(
    corpus: opt.Corpus,
    start: Annotated[int, Option(metavar="STEP", help="The first step to remove, counted across all episodes.")],
    stop: Annotated[int | None, Option(metavar="STEP", help="The first step to keep again. By default, none.")] = None,
    dry_run: opt.DryRun = False,
    storage_option: opt.StorageOption = None,
) -> Report:
    """Remove a range of steps. An episode that is cut in the middle becomes two."""
    return _edit(corpus, dry_run, storage_option, lambda edit: edit.remove_steps(start, stop))


@command(render, "capacity my-corpus --steps 1000000")
def capacity(
    corpus: opt.Corpus,
    episodes: Annotated[int | None, Option(metavar="N", help="The most episodes.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="The most steps.")] = None,
    size: Annotated[str | None, Option("--bytes", metavar="SIZE", help="The most stored bytes, such as 50GB.")] = None,
    unlimited: Annotated[bool, Option("--unlimited", help="Lift the capacity.")] = False,
    dry_run: opt.DryRun = False,
    storage_option: opt.StorageOption = None,
) -> Report:
    """Make the corpus a ring buffer. From now on, each commit drops the oldest episodes that do not fit."""
    if unlimited == any(limit is not None for limit in (episodes, steps, size)):
        raise UsageError("Expected --episodes, --steps or --bytes; or else --unlimited. `info` shows the capacity.")
    return _edit(corpus, dry_run, storage_option, lambda e: e.set_capacity(episodes=episodes, steps=steps, bytes=size))
