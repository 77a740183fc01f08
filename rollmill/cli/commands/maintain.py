"""Commands that edit a corpus."""

from collections.abc import Iterator

from ...operators.units import counted
from ...pipelines.options.editing import (
    CapacityOptions,
    CutOptions,
    DeleteOptions,
    RelabelOptions,
    RemoveOptions,
    RenameOptions,
)
from .declaration import Report, add_command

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


add_command("delete", DeleteOptions, render, 'delete my-corpus --where "num_steps < 10"')


add_command(
    "relabel",
    RelabelOptions,
    render,
    'relabel my-corpus --id lift/demo_3 --instruction "lift the cube" --metadata operator=2',
)


add_command("rename", RenameOptions, render, "rename my-corpus low_dim lift")


add_command("remove", RemoveOptions, render, "remove my-corpus CartPole-v1")


add_command("cut", CutOptions, render, "cut my-corpus --start 1200 --stop 1250")


add_command("capacity", CapacityOptions, render, "capacity my-corpus --steps 1000000")
