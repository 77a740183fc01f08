"""What a notebook shows for a corpus."""

from __future__ import annotations

from .operators.corpus.reading.episode import episode_data
from .operators.corpus.reading.selection import Selection
from .operators.display.notebook import columns_html, heading_html, table_html
from .operators.units import counted, format_size

_DATASETS, _EPISODES = 20, 5


def corpus_html(selection: Selection) -> str:
    index, rows = selection.index, selection.rows()
    sums = [([], "count_all"), ("num_steps", "sum"), ("bytes", "sum"), ("total_reward", "mean"), ("success", "mean")]
    groups = rows.group_by("dataset", use_threads=False).aggregate(sums).to_pylist()
    datasets = [
        (
            index.datasets[group["dataset"]].name,
            group["count_all"],
            group["num_steps_sum"],
            format_size(group["bytes_sum"]),
            group["total_reward_mean"],
            None if group["success_mean"] is None else f"{group['success_mean']:.0%}",
        )
        for group in groups[:_DATASETS]
    ]
    first = list(selection.take(slice(_EPISODES)))
    episodes = [(e.id, e.num_steps, e.total_reward, e.success, e.instruction) for e in first]
    steps = sum(group["num_steps_sum"] for group in groups)
    totals = [counted(len(selection), "episode"), counted(steps, "step"), counted(len(groups), "dataset")]
    parts = [
        heading_html(f"{index.store.root}@{index.snapshot.version}", totals),
        table_html(("dataset", "episodes", "steps", "size", "mean return", "success"), datasets, len(groups)),
        table_html(("episode", "steps", "return", "success", "instruction"), episodes, len(selection)),
    ]
    if first:
        parts.append(columns_html(episode_data(first[0]), f"columns of {first[0].id}"))
    return "".join(parts)
