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
from ...pipelines.reports.editing import EditReport
from .declaration import add_command


def render(report: EditReport) -> Iterator[str]:
    effects = [
        (report.get("relabelled"), "Would relabel", "Relabelled", "episode"),
        (report.get("steps_removed"), "Would remove", "Removed", "step"),
        (report["deleted"], "Would delete", "Deleted", "episode"),
        (report.get("pieces"), "Would keep", "Kept", "piece"),
        (report.get("removed"), "Would remove", "Removed", "episode"),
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
